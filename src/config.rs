//! Settings: one table that feeds the parser, `selvedge info` and the manual.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};
pub use crate::route::Route;

/// A century stands in for "inf", and keeps deadlines from overflowing.
pub(crate) const NEVER: Duration = Duration::from_secs(3_000_000_000);

/// Which build of the copy kernel plans use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KernelChoice {
    /// Specialised where NVRTC allows it, else portable.
    #[default]
    Auto,
    /// Always the embedded, table-driven kernel.
    Portable,
    /// Specialised, and an error where that cannot be had.
    Specialised,
}

/// What orders the streams of two endpoints that share device slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SignalChoice {
    /// Stamps between GPUs, and events between endpoints that share one.
    #[default]
    Auto,
    /// Words that kernels post and wait for.
    Stamps,
    /// CUDA events.
    Events,
}

/// One of MPI's thread levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are MPI's")]
pub enum ThreadLevel {
    Single,
    Funneled,
    Serialized,
    #[default]
    Multiple,
}

/// The value of every setting. [`TABLE`] explains each.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the table documents each field")]
pub struct Settings {
    pub routes: Vec<Route>,
    pub timeout: Duration,
    pub report_after: Duration,
    pub device: Option<usize>,
    pub kernel: KernelChoice,
    pub cache_dir: Option<PathBuf>,
    pub cuda_mpi: Option<bool>,
    pub signals: SignalChoice,
    pub mpi_thread_level: ThreadLevel,
    pub direct_limit: usize,
    pub chunk: usize,
    pub pinned_limit: usize,
    pub pool_limit: usize,
    pub single_copy: bool,
}

/// One environment variable.
pub struct Setting {
    /// The variable's name.
    pub name: &'static str,
    /// Its value when unset or empty.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    apply: fn(&mut Settings, &str) -> Result<(), String>,
}

/// Every setting.
pub const TABLE: &[Setting] = &[
    Setting {
        name: "SELVEDGE_ROUTES",
        default: "ipc,shm,cuda-mpi,mpi",
        help: "The routes allowed between processes. The first of ipc, shm, cuda-mpi and mpi that works is used.",
        apply: |s, text| routes(text).map(|v| s.routes = v),
    },
    Setting {
        name: "SELVEDGE_TIMEOUT",
        default: "inf",
        help: "Seconds after which a wait fails. Time for which the process was stopped does not count.",
        apply: |s, text| seconds(text).map(|v| s.timeout = v),
    },
    Setting {
        name: "SELVEDGE_REPORT_AFTER",
        default: "60",
        help: "Seconds after which a wait prints what it is waiting for. It does so again at intervals that double.",
        apply: |s, text| seconds(text).map(|v| s.report_after = v),
    },
    Setting {
        name: "SELVEDGE_DEVICE",
        default: "auto",
        help: "The number of the GPU that World::device picks. With auto, the processes of a machine take its GPUs in turn.",
        apply: |s, text| {
            auto(text, |t| t.parse().map_err(|_| "expected a number or auto".into())).map(|v| s.device = v)
        },
    },
    Setting {
        name: "SELVEDGE_KERNEL",
        default: "auto",
        help: "The copy kernel of plans: portable, specialised (needs NVRTC), or auto for specialised where possible.",
        apply: |s, text| kernel(text).map(|v| s.kernel = v),
    },
    Setting {
        name: "SELVEDGE_CACHE_DIR",
        default: "auto",
        help: "The folder for compiled kernels, or off. With auto, selvedge/kernels in the user's cache folder.",
        apply: |s, text| {
            s.cache_dir = cache_dir(text);
            Ok(())
        },
    },
    Setting {
        name: "SELVEDGE_CUDA_MPI",
        default: "auto",
        help: "Whether MPI takes device pointers. With auto, MPI is asked; on is for an MPI that cannot say.",
        apply: |s, text| auto(text, switch).map(|v| s.cuda_mpi = v),
    },
    Setting {
        name: "SELVEDGE_SIGNALS",
        default: "auto",
        help: "What orders the streams of local and ipc: stamps, events, or auto for stamps between GPUs and events on a \
               shared one.",
        apply: |s, text| signals(text).map(|v| s.signals = v),
    },
    Setting {
        name: "SELVEDGE_MPI_THREAD_LEVEL",
        default: "multiple",
        help: "The thread level at which MPI is started, and the highest that is relied on: single, funneled, \
               serialized or multiple.",
        apply: |s, text| thread_level(text).map(|v| s.mpi_thread_level = v),
    },
    Setting {
        name: "SELVEDGE_DIRECT_LIMIT",
        default: "256K",
        help: "The largest message of a round that a kernel packs straight into host memory or another GPU. \
               Larger ones are packed locally and copied on the library's streams.",
        apply: |s, text| bytes(text, 0).map(|v| s.direct_limit = v),
    },
    Setting {
        name: "SELVEDGE_CHUNK",
        default: "1M",
        help: "The size of the pieces in which large device messages are staged.",
        apply: |s, text| bytes(text, 4096).map(|v| s.chunk = v),
    },
    Setting {
        name: "SELVEDGE_PINNED_LIMIT",
        default: "256M",
        help: "The most pinned memory that a process uses to stage device messages. Past it, staging is pageable and slower.",
        apply: |s, text| bytes(text, 0).map(|v| s.pinned_limit = v),
    },
    Setting {
        name: "SELVEDGE_POOL_LIMIT",
        default: "64M",
        help: "How much dropped memory each GPU context keeps for reuse: so much each of device memory, of mappings \
               of peers' and of pinned memory. The rest is freed in the background.",
        apply: |s, text| bytes(text, 0).map(|v| s.pool_limit = v),
    },
    Setting {
        name: "SELVEDGE_SINGLE_COPY",
        default: "on",
        help: "Whether the kernel is asked to copy long host messages straight between the processes of a node. \
               Where it refuses, or with off, they go through shared memory.",
        apply: |s, text| switch(text).map(|v| s.single_copy = v),
    },
];

impl Setting {
    /// The text that is in force: the environment's, or else the default.
    pub fn value(&self) -> String {
        let given = std::env::var_os(self.name).unwrap_or_default();
        match given.to_string_lossy().trim() {
            "" => self.default.to_owned(),
            text => text.to_owned(),
        }
    }
}

/// This process's settings, read from the environment once.
pub fn settings() -> Result<&'static Settings> {
    static SETTINGS: OnceLock<Result<Settings>> = OnceLock::new();
    let read = || {
        let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        names.filter_map(|name| misspelt(&name)).for_each(|warning| eprintln!("selvedge: {warning}"));
        parse(Setting::value)
    };
    SETTINGS.get_or_init(read).as_ref().map_err(Error::clone)
}

/// For a process whose own settings cannot be used, until it has told the others.
pub(crate) fn defaults() -> &'static Settings {
    static DEFAULTS: OnceLock<Settings> = OnceLock::new();
    DEFAULTS.get_or_init(|| parse(|row| row.default.into()).expect("the defaults are valid"))
}

fn parse(value_of: impl Fn(&Setting) -> String) -> Result<Settings> {
    let mut settings = Settings::default();
    for row in TABLE {
        let value = value_of(row);
        (row.apply)(&mut settings, &value).map_err(|cause| ErrorKind::Setting {
            name: row.name.into(),
            value,
            cause,
        })?;
    }
    Ok(settings)
}

fn misspelt(name: &str) -> Option<String> {
    if !name.starts_with("SELVEDGE_") || TABLE.iter().any(|row| row.name == name) {
        return None;
    }
    let nearest = TABLE.iter().min_by_key(|row| strsim::levenshtein(row.name, name))?;
    Some(format!("{name} is not a setting and has no effect; did you mean {}?", nearest.name))
}

fn routes(text: &str) -> Result<Vec<Route>, String> {
    let route = |word: &str| {
        let found = Route::ALL.into_iter().find(|route| route.name().eq_ignore_ascii_case(&word.replace('_', "-")));
        found.ok_or_else(|| format!("{word:?} is not a route; expected a list of ipc, shm, cuda-mpi and mpi"))
    };
    let mut routes =
        text.split([',', ' ']).filter(|word| !word.is_empty()).map(route).collect::<Result<Vec<_>, _>>()?;
    // It is always allowed, so naming it must not make two processes' settings differ.
    routes.retain(|&route| route != Route::Local);
    routes.sort();
    routes.dedup();
    Ok(routes)
}

fn seconds(text: &str) -> Result<Duration, String> {
    if ["off", "none", "never"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(NEVER);
    }
    let number = text.trim_end_matches(['s', 'S']).trim_end().parse::<f64>().ok().filter(|&n| n > 0.0);
    number
        .map(|n| Duration::from_secs_f64(n.min(NEVER.as_secs_f64())))
        .ok_or_else(|| "expected a number of seconds above 0, or inf for never".into())
}

fn bytes(text: &str, least: u64) -> Result<usize, String> {
    const MOST: u64 = 1 << 40;
    let size = parse_size::Config::new().with_binary().parse_size(text).ok();
    let size = size.filter(|size| (least..=MOST).contains(size));
    size.map(|n| n as usize).ok_or_else(|| format!("expected a size such as 512K or 64M, from {least} bytes to 1T"))
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("expected on or off".into()),
    }
}

fn auto<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { parse(text).map(Some) }
}

fn kernel(text: &str) -> Result<KernelChoice, String> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(KernelChoice::Auto),
        "portable" => Ok(KernelChoice::Portable),
        "specialised" | "specialized" => Ok(KernelChoice::Specialised),
        _ => Err("expected auto, portable or specialised".into()),
    }
}

fn signals(text: &str) -> Result<SignalChoice, String> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(SignalChoice::Auto),
        "stamps" | "stamp" => Ok(SignalChoice::Stamps),
        "events" | "event" => Ok(SignalChoice::Events),
        _ => Err("expected auto, stamps or events".into()),
    }
}

fn thread_level(text: &str) -> Result<ThreadLevel, String> {
    match text.to_lowercase().trim_start_matches("mpi_").trim_start_matches("thread_") {
        "single" => Ok(ThreadLevel::Single),
        "funneled" | "funnelled" => Ok(ThreadLevel::Funneled),
        "serialized" | "serialised" => Ok(ThreadLevel::Serialized),
        "multiple" => Ok(ThreadLevel::Multiple),
        _ => Err("expected single, funneled, serialized or multiple".into()),
    }
}

fn cache_dir(text: &str) -> Option<PathBuf> {
    match if text.eq_ignore_ascii_case("auto") { Ok(true) } else { switch(text) } {
        Ok(is_on) => dirs::cache_dir().filter(|_| is_on).map(|dir| dir.join("selvedge/kernels")),
        // No shell expands the value in a Dockerfile or a job's manifest.
        Err(_) => match Path::new(text).strip_prefix("~") {
            Ok(within) => dirs::home_dir().map(|home| home.join(within)),
            Err(_) => Some(text.into()),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        parse(|row| if row.name == name { value } else { row.default }.to_owned())
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        for text in ["64M", "64m", "64 MiB", "64MB", "67108864"] {
            assert_eq!(with("SELVEDGE_CHUNK", text).unwrap().chunk, 64 << 20, "{text}");
        }
        assert_eq!(with("SELVEDGE_CUDA_MPI", "ON").unwrap().cuda_mpi, Some(true));
        assert_eq!(with("SELVEDGE_TIMEOUT", "2.5 s").unwrap().timeout, Duration::from_millis(2500));
        assert!(["inf", "Off", "NEVER"].iter().all(|text| with("SELVEDGE_TIMEOUT", text).unwrap().timeout == NEVER));
        assert_eq!(with("SELVEDGE_ROUTES", "MPI, shm,local,").unwrap().routes, [Route::Shm, Route::Mpi]);
        let folder = |text| with("SELVEDGE_CACHE_DIR", text).unwrap().cache_dir;
        assert_eq!((folder("Off"), folder("ON")), (None, folder("auto")));
        assert_eq!(folder("~/kernels"), dirs::home_dir().map(|home| home.join("kernels")));
    }

    #[test]
    fn a_bad_value_names_its_setting_and_cause() {
        let message = with("SELVEDGE_ROUTES", "shm,tcp").unwrap_err().to_string();
        assert!(message.starts_with("SELVEDGE_ROUTES=\"shm,tcp\": \"tcp\" is not a route"), "{message}");
        for (name, value) in [("SELVEDGE_TIMEOUT", "-1"), ("SELVEDGE_TIMEOUT", "nan"), ("SELVEDGE_CHUNK", "12")] {
            assert!(
                matches!(with(name, value).as_ref().map_err(Error::kind), Err(ErrorKind::Setting { .. })),
                "{name}={value}"
            );
        }
    }

    #[test]
    fn a_misspelt_name_gets_a_suggestion() {
        assert!(misspelt("SELVEDGE_TIMOUT").unwrap().ends_with("did you mean SELVEDGE_TIMEOUT?"));
        assert_eq!(misspelt("SELVEDGE_TIMEOUT"), None);
    }
}
