//! Settings from the environment, read once.

use std::sync::LazyLock;
use std::time::Duration;

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::read);

pub struct Settings {
    pub seed: u64,
    /// The physical index of each visible device.
    pub devices: Vec<u64>,
    pub single_queue: bool,
    pub launch_blocking: bool,
    pub stub: bool,
    pub driver_version: u32,
    pub device_bytes: u64,
    pub pinned_bytes: u64,
    pub multiprocessors: u64,
    /// Such as 80 for `sm_80`.
    pub capability: u32,
    pub peer_access: bool,
    pub lossy_peer_access: bool,
    pub nvlink: bool,
    pub mutation: Option<Mutation>,
    /// How long kernels may spin while nothing changes.
    pub deadlock_limit: Option<Duration>,
    pub ipc: bool,
    pub host_registration: bool,
    pub failure: Option<Failure>,
}

/// The part of every kernel's ordering that is ignored, so that a test can show that it is needed.
#[derive(Clone, Copy, PartialEq)]
pub enum Mutation {
    Fence,
    Acquire,
}

impl Mutation {
    fn parse(text: &str) -> Option<Self> {
        match text.to_lowercase().as_str() {
            "fence" => Some(Self::Fence),
            "acquire" => Some(Self::Acquire),
            _ => None,
        }
    }
}

/// A driver call that is to fail.
#[derive(Clone)]
pub struct Failure {
    /// Only calls of this name count.
    pub name: Option<String>,
    /// 1 for the next call, and 0 for every one.
    pub countdown: u64,
}

impl Failure {
    /// `N`, `NAME` or `NAME:N`.
    pub fn parse(text: &str) -> Option<Self> {
        Some(match (text.parse(), text.split_once(':')) {
            (Ok(0), _) => return None,
            (Ok(countdown), _) => Self { name: None, countdown },
            (_, Some((name, count))) => Self { name: Some(name.into()), countdown: count.parse().ok()? },
            _ => Self { name: Some(text.starts_with("cu").then_some(text)?.into()), countdown: 0 },
        })
    }
}

/// A test that runs with a misread setting proves nothing, so that ends the process.
fn setting<T>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = std::env::var(name).ok().filter(|text| !text.trim().is_empty())?;
    parse(text.trim()).or_else(|| {
        eprintln!("cuda-sim: cannot understand {name}={text}");
        std::process::exit(2)
    })
}

fn flag(name: &str) -> bool {
    let parse = |text: &str| match text.to_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Some(true),
        "0" | "off" | "false" | "no" => Some(false),
        _ => None,
    };
    setting(name, parse).unwrap_or(false)
}

fn number(name: &str, default: u64) -> u64 {
    let parse = |text: &str| {
        let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit = unit.trim().to_uppercase();
        let power = ["", "K", "M", "G"].iter().position(|&known| known == unit.trim_end_matches(['I', 'B']))?;
        digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
    };
    setting(name, parse).unwrap_or(default)
}

impl Settings {
    fn read() -> Self {
        let count = number("CUDA_SIM_DEVICES", 2).min(64);
        let devices = match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => list.split(',').map_while(|index| index.trim().parse().ok().filter(|&i| i < count)).collect(),
            Err(_) => (0..count).collect(),
        };
        Self {
            seed: number("CUDA_SIM_SEED", 0),
            devices,
            single_queue: flag("CUDA_SIM_SINGLE_QUEUE") || number("CUDA_DEVICE_MAX_CONNECTIONS", 8) == 1,
            launch_blocking: flag("CUDA_LAUNCH_BLOCKING"),
            stub: flag("CUDA_SIM_STUB"),
            driver_version: number("CUDA_SIM_DRIVER_VERSION", 13000) as u32,
            device_bytes: number("CUDA_SIM_DEVICE_MEMORY", 16 << 30),
            pinned_bytes: number("CUDA_SIM_PINNED_MEMORY", 16 << 30),
            peer_access: !flag("CUDA_SIM_NO_PEER_ACCESS"),
            lossy_peer_access: flag("CUDA_SIM_LOSSY_PEER_ACCESS"),
            nvlink: flag("CUDA_SIM_NVLINK"),
            multiprocessors: number("CUDA_SIM_MULTIPROCESSORS", 108).clamp(1, 1024),
            capability: number("CUDA_SIM_CAPABILITY", 80) as u32,
            mutation: setting("CUDA_SIM_MUTATE", Mutation::parse),
            deadlock_limit: Some(Duration::from_secs(number("CUDA_SIM_DEADLOCK_SECONDS", 60))).filter(|s| !s.is_zero()),
            ipc: !flag("CUDA_SIM_NO_IPC"),
            host_registration: !flag("CUDA_SIM_NO_HOST_REGISTER"),
            failure: setting("CUDA_SIM_FAIL_CALL", Failure::parse),
        }
    }

    /// The newest PTX that this driver version accepts.
    pub fn ptx_version(&self) -> (u32, u32) {
        let (major, minor) = (self.driver_version / 1000, self.driver_version % 1000 / 10);
        (
            major.saturating_sub(4),
            if (major, minor) == (12, 6) { 5 } else { minor - u32::from(major == 12 && minor > 6) },
        )
    }
}
