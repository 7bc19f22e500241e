//! The `selvedge` program, run as a user runs it.

use std::process::{Command, Output};

use selvedge_test_support::{Case, Need, launcher, program, run_with_timeout};
use serde_json::{Value, json};

fn main() {
    let cases = [
        Case::new("info_lists_routes_and_settings", info_lists_routes_and_settings).needs(Need::Gpu),
        Case::new("check_can_insist_on_a_gpu", check_can_insist_on_a_gpu).env("CUDA_VISIBLE_DEVICES", ""),
        Case::new("check_fails_on_a_broken_gpu", check_fails_on_a_broken_gpu).needs(Need::Sim),
        Case::new("bench_halo_in_one_process", bench_halo_in_one_process).needs(Need::Gpu),
        Case::new("bench_pack_on_a_device", bench_pack_on_a_device).needs(Need::Gpu),
        Case::new("bench_step_in_one_process", bench_step_in_one_process).needs(Need::Gpu),
        Case::new("bench_collective_of_halves", bench_collective_of_halves),
        Case::new("bench_collective_on_one_gpu", bench_collective_on_one_gpu).needs(Need::Gpu),
        Case::new("bench_on_two_gpus", bench_on_two_gpus).needs(Need::Sim),
        Case::new("the_bundle_judges_targets", the_bundle_judges_targets),
        Case::new("the_bundle_names_the_peer_of_an_allreduce", the_bundle_names_the_peer_of_an_allreduce),
        Case::new("the_manual_lists_every_setting", the_manual_lists_every_setting),
    ];
    let with_mpi = [
        Case::new("check_covers_every_route", check_covers_every_route).needs(Need::CudaMpi),
        Case::new("check_fails_on_a_fault", check_fails_on_a_fault).needs(Need::Mpi).needs(Need::Sim),
        Case::new("check_fails_on_long_messages_alone", check_fails_on_long_messages_alone)
            .needs(Need::Mpi)
            .needs(Need::Sim),
        Case::new("check_has_a_deadline", check_has_a_deadline).needs(Need::Mpi),
        Case::new("check_fails_if_no_route_joins_the_ranks", check_fails_if_no_route_joins_the_ranks).needs(Need::Mpi),
        Case::new("bench_halo_on_the_host", || drop(bench_halo(2, "host", "slow", &["merged"]))).needs(Need::Mpi),
        Case::new("bench_halo_on_two_processes", || drop(bench_halo(2, "device", DEVICE_CASES, &DEVICE_PEERS)))
            .needs(Need::CudaMpi),
        Case::new("bench_halo_on_eight_processes", bench_halo_on_eight_processes).needs(Need::CudaMpi),
        Case::new("bench_step_on_the_host", bench_step_on_the_host).needs(Need::Mpi),
        Case::new("bench_step_on_two_processes", bench_step_on_two_processes).needs(Need::CudaMpi),
        Case::new("bench_stops_at_wrong_ghosts", bench_stops_at_wrong_ghosts).needs(Need::Mpi).needs(Need::Sim),
        Case::new("bench_against_nccl", bench_against_nccl).needs(Need::CudaMpi).needs(Need::Mpicc).needs(Need::Sim),
        Case::new("bench_primitives", bench_primitives).needs(Need::Mpi).needs(Need::Gpu),
    ];
    selvedge_test_support::main(
        cases.into_iter().chain(with_mpi.into_iter().filter(|_| cfg!(feature = "mpi"))).collect(),
    );
}

const DEVICE_CASES: &str = "n8-g3,g1-slow-";
const MESSAGES: &str = "latency-8,rate-64,latency-4096-strided128";
const SEED: &str = "1";
const DEVICE_PEERS: [&str; 4] = ["alltoallw", "events", "fused", "per-region"];

fn selvedge(ranks: Option<usize>, arguments: &[&str]) -> Command {
    let mut command = ranks.map_or_else(|| Command::new("env"), launcher);
    command.arg(program("selvedge")).args(arguments).env("SELVEDGE_KERNEL", "portable");
    command
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

fn json_lines(command: &mut Command) -> Vec<Value> {
    let output = run_with_timeout(command.arg("--json"));
    assert!(output.status.success(), "{}", text(&output));
    String::from_utf8_lossy(&output.stdout).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_fails(command: &mut Command, expected: &str) {
    let output = run_with_timeout(command);
    assert!(!output.status.success() && text(&output).contains(expected), "{}", text(&output));
}

fn info_lists_routes_and_settings() {
    let info = &json_lines(selvedge(None, &["info"]).env("SELVEDGE_CHUNK", " 2M "))[0];
    let (routes, settings) = (info["routes"].as_array().unwrap(), info["settings"].as_array().unwrap());
    assert_eq!((routes.len(), settings.len()), (8, selvedge::config::TABLE.len()));
    for route in routes {
        assert_eq!(route["available"], route["route"] == "local", "{route}");
        assert_eq!(route["reason"].is_string(), route["route"] != "local", "{route}");
    }
    assert!(settings.iter().any(|setting| setting["name"] == "SELVEDGE_CHUNK" && setting["value"] == "2M"));
    assert!(text(&run_with_timeout(selvedge(None, &["info"]))).contains("GPU 0"));
}

fn check_can_insist_on_a_gpu() {
    assert_eq!(json_lines(&mut selvedge(None, &["check"])).len(), 1);
    assert_fails(&mut selvedge(None, &["check", "--require-gpu"]), "no route works on device memory");
}

fn check_covers_every_route() {
    let lines = json_lines(&mut selvedge(Some(2), &["check"]));
    assert!(lines.iter().all(|line| line["ok"] == true));
    let on =
        |memory: &str| Vec::from_iter(lines.iter().filter(|line| line["memory"] == memory).map(|line| &line["route"]));
    assert_eq!(on("host"), ["local", "shm", "mpi"]);
    assert_eq!(on("device"), ["local", "ipc", "shm", "cuda-mpi", "mpi"]);
}

fn check_fails_on_a_fault() {
    assert_fails(selvedge(Some(2), &["check"]).env("CUDA_SIM_FAIL_CALL", "cuLaunchKernel:3"), "cuLaunchKernel failed");
}

fn check_fails_on_a_broken_gpu() {
    assert_fails(selvedge(None, &["check"]).env("CUDA_SIM_FAIL_CALL", "cuStreamCreate"), "FAULT");
}

/// Each process exports twice for the shortest messages.
fn check_fails_on_long_messages_alone() {
    assert_fails(selvedge(Some(2), &["check"]).env("CUDA_SIM_FAIL_CALL", "cuIpcGetMemHandle:3"), "FAULT: no route");
}

fn check_has_a_deadline() {
    let mut command = selvedge(Some(1), &["check", ":", "-n", "1", "sh", "-c", r#"sleep 2; exec "$0" check"#]);
    command.arg(program("selvedge")).env("SELVEDGE_REPORT_AFTER", "0.2").env("CUDA_VISIBLE_DEVICES", "");
    let output = run_with_timeout(command.env_remove("SELVEDGE_TIMEOUT"));
    assert!(output.status.success() && text(&output).contains("; it gives up after 120 s"), "{}", text(&output));
}

fn check_fails_if_no_route_joins_the_ranks() {
    let mut command = selvedge(Some(2), &["check"]);
    assert_fails(
        command.env("SELVEDGE_ROUTES", "cuda-mpi").env("SELVEDGE_CUDA_MPI", "off"),
        "no route joins the 2 processes",
    );
}

/// The rows of a quick run. The program checks every method's bytes before it times them.
fn bench(
    processes: usize,
    suite: &str,
    memory: &str,
    cases: &str,
    peers: &[&str],
    change: impl Fn(&mut Command),
) -> Vec<Value> {
    let mut command = selvedge(
        (processes > 1).then_some(processes),
        &["bench", suite, "--quick", "--memory", memory, &format!("--cases={cases}")],
    );
    change(&mut command);
    let rows = json_lines(&mut command);
    for row in &rows {
        assert!(row["memory"] == memory && row["ours_us"].is_f64(), "{row}");
        assert!(peers.iter().all(|&peer| row["peers"][peer].is_f64()), "{row}");
    }
    rows
}

fn column<'a>(rows: &'a [Value], key: &str) -> Vec<&'a Value> {
    rows.iter().map(|row| &row[key]).collect()
}

fn bench_halo(processes: usize, memory: &str, cases: &str, peers: &[&str]) -> Vec<Value> {
    let plot = std::env::temp_dir().join("halo.svg");
    let rows = bench(processes, "halo", memory, cases, peers, |command| _ = command.arg("--plot").arg(&plot));
    assert!(rows.len() >= 8 && rows.iter().all(|row| row["floor_us"].is_f64()), "{rows:?}");
    assert!(std::fs::read_to_string(plot).unwrap().contains(rows[0]["case"].as_str().unwrap()));
    rows
}

fn bench_halo_in_one_process() {
    let rows = bench_halo(1, "device", &format!("{DEVICE_CASES},ranks"), &["events"]);
    assert_eq!(column(&rows, "neighbors")[rows.len() - 3..], [1, 7, 26]);
    assert!(rows.iter().all(|row| row["peers"]["fused"].is_null() && row["sets"] == 2), "{rows:?}");
}

fn bench_halo_on_eight_processes() {
    let rows = bench(8, "halo", "device", "n8-g1", &DEVICE_PEERS, |_| {});
    assert_eq!(column(&rows, "case"), ["n8-g1-8ranks"]);
    assert_fails(&mut selvedge(Some(3), &["bench", "halo"]), "1, 2, 8 or 27 processes, not 3");
}

/// Data between the two simulated GPUs is lost, which Selvedge's links find out and the hand-written peer does not.
fn bench_stops_at_wrong_ghosts() {
    let mut command = selvedge(Some(2), &["bench", "halo", "--quick", "--memory", "device", "--cases", "n8-g1-slow"]);
    assert_fails(command.env("CUDA_SIM_LOSSY_PEER_ACCESS", "1").env("SELVEDGE_ROUTES", "shm"), "events left cell");
}

fn bench_step_on_the_host() {
    for processes in [1, 2] {
        let rows = bench(processes, "step", "host", "n8-g1-slow,n16-g3-fast", &["merged", "window"], |_| {});
        assert_eq!(column(&rows, "group"), ["exchange", "split", "exchange", "split"]);
    }
}

fn bench_step_in_one_process() {
    for signals in ["auto", "stamps"] {
        let rows =
            bench(1, "step", "device", "n8-", &["events"], |command| _ = command.env("SELVEDGE_SIGNALS", signals));
        assert_eq!(column(&rows, "neighbors"), [1, 1, 7, 7, 26, 26]);
        for row in rows {
            assert!(row["signals"] == signals && row["floor_us"].is_f64(), "{row}");
            assert_eq!(row["peers"]["events-graph"].is_f64(), row["group"] == "replay", "{row}");
        }
    }
}

fn bench_step_on_two_processes() {
    let rows = bench(2, "step", "device", "n8-", &["events", "fused"], |_| {});
    assert_eq!(column(&rows, "case"), ["n8-g1-slow-split", "n8-g1-slow-replay"]);
}

/// Every width of word, several arrays, lists and a transpose; and a larger case that is named in full.
fn bench_pack_on_a_device() {
    let rows = bench(1, "pack", "device", "pack,vector-4096x2-pack,vector-512x16-unpack", &["kernel"], |_| {});
    for family in ["face", "vector-8192x1", "vector-4096x2", "vector-512x16", "wrf", "lammps", "specfem", "fft2"] {
        let row = rows.iter().find(|row| row["case"].as_str().unwrap().starts_with(family)).expect(family);
        assert_eq!(row["peers"]["memcpy3d"].is_null(), ["lammps", "specfem", "fft2"].contains(&family), "{row}");
    }
}

fn bench_primitives() {
    let rows = bench(2, "primitives", "device", "-", &[], |_| {});
    let waits =
        ["event", "ipc-event"].into_iter().flat_map(|kind| [1, 7, 26].map(|peers| format!("{kind}-waits-{peers}")));
    let others = ["launch-256", "launch-4096", "graph-of-8", "copy-8", "stamp-round-trip", "stamp-round-trip-host"];
    for case in waits.chain(others.map(String::from)) {
        assert!(rows.iter().any(|row| row["case"] == case), "{case} is not among {rows:?}");
    }
}

/// The names of a row's peers.
fn peers(row: &Value) -> Vec<&str> {
    row["peers"].as_object().unwrap().keys().map(String::as_str).collect()
}

/// The `f32` cases also cover every collective's check on more than two ranks.
fn bench_collective_of_halves() {
    let rows =
        bench(1, "collective", "host", "f16,-8", &[], |command| _ = command.args(["--ranks", "3", "--seed", "1"]));
    let halves = Vec::from_iter(rows.iter().filter(|row| peers(row) == ["f32"]).cloned());
    assert_eq!(
        column(&halves, "case"),
        ["allreduce-bf16-8", "allreduce-bf16-128K", "allreduce-f16-8", "allreduce-f16-128K"]
    );
    assert_eq!(column(&halves, "bytes"), [8, 128 << 10, 8, 128 << 10]);
    assert!(rows.iter().any(|row| row["case"] == "alltoallv-8") && rows.iter().all(|row| row["ranks"] == 3));
}

/// Three ranks have unequal shares, and the random cases have blocks that are not aligned.
fn bench_collective_on_one_gpu() {
    let arguments = ["--ranks", "3", "--seed", SEED];
    let rows = bench(1, "collective", "device", "-8,random", &["events"], |command| _ = command.args(arguments));
    for call in ["allreduce", "reduce-scatter", "allgather", "broadcast", "reduce", "alltoall"] {
        assert!(
            ["8", "8K"].iter().all(|size| rows.iter().any(|row| row["case"] == format!("{call}-{size}"))),
            "{call}"
        );
    }
    assert!(rows.iter().any(|row| row["bytes"].as_u64().is_some_and(|bytes| bytes > 256 && bytes % 16 > 0)));
    assert!(
        rows.iter().all(|row| peers(row) == ["events"] && row["ranks"] == 3 && row["gpus"] == 1 && row["sets"] == 3)
    );
}

fn bench_on_two_gpus() {
    let two = |command: &mut Command| _ = command.args(["--gpus", "2", "--seed", SEED]);
    for (suite, cases, count) in [("collective", "allreduce-8,256K-s2", 3), ("p2p", MESSAGES, 5)] {
        let rows = bench(1, suite, "device", cases, &["events"], two);
        assert_eq!(column(&rows, "gpus"), vec![2; count]);
    }
    // Selvedge finds out that data between the GPUs is lost, and the hand-written peer does not.
    let mut command = selvedge(None, &["bench", "p2p", "--quick", "--gpus", "2", "--cases", "latency-8"]);
    assert_fails(command.env("CUDA_SIM_LOSSY_PEER_ACCESS", "1"), "events left a word of latency-8 wrong");
    let arguments = ["bench", "collective", "--memory", "device", "--ranks", "4", "--gpus", "3"];
    assert_fails(&mut selvedge(None, &arguments), "--gpus 3 is more than the 2 that are visible");
}

/// Two processes with a GPU each have every peer. NCCL is `common/nccl.c`.
fn bench_against_nccl() {
    let folder = std::env::temp_dir();
    std::fs::write(folder.join("nccl.c"), include_str!("common/nccl.c")).unwrap();
    let mut compile = Command::new(std::env::var_os("MPICC").unwrap());
    let output =
        run_with_timeout(compile.args(["-shared", "-fPIC", "-o", "libnccl.so.2", "nccl.c"]).current_dir(&folder));
    assert!(output.status.success(), "{}", text(&output));
    let path = format!("{}:{}", folder.display(), std::env::var("LD_LIBRARY_PATH").unwrap());
    let install = |command: &mut Command| _ = command.env("LD_LIBRARY_PATH", &path).args(["--seed", SEED]);
    for (suite, cases, count) in [("collective", "-8", 12), ("p2p", MESSAGES, 5)] {
        assert_eq!(bench(2, suite, "device", cases, &["events", "mpi", "nccl"], install).len(), count);
    }

    let with = |key: &str, value: &str| {
        let mut command =
            selvedge(Some(2), &["bench", "collective", "--quick", "--memory", "device", "--cases", "allreduce-1K"]);
        install(command.env(key, value));
        command
    };
    assert_fails(&mut with("TEST_NCCL_FAULT", "sum"), "nccl left a word of allreduce-1K wrong");
    for (key, value, reason) in [
        ("TEST_NCCL_FAULT", "init", "NCCL failed: the stand-in refuses"),
        ("CUDA_SIM_DEVICES", "1", "some ranks share a GPU"),
    ] {
        let output = run_with_timeout(with(key, value));
        let is_skipped = text(&output).contains(&format!("the nccl peer is skipped: {reason}"));
        assert!(output.status.success() && is_skipped && text(&output).contains("against events"), "{}", text(&output));
    }
}

/// What the bundle prints for a suite's rows, with single spaces. The last row has been cut off.
fn verdicts(suite: &str, rows: &[Value]) -> Vec<String> {
    let file = std::env::temp_dir().join(format!("bench-{suite}.json"));
    std::fs::write(&file, String::from_iter(rows.iter().map(|row| format!("{row}\n"))) + "{\"case\": \"cut of")
        .unwrap();
    let script = include_str!("../scripts/bundle/targets.py");
    let printed = text(&run_with_timeout(Command::new("python3").args(["-c", script]).arg(file)));
    printed.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

fn the_bundle_names_the_peer_of_an_allreduce() {
    let row = |case: &str, bytes: u32, [ranks, processes, gpus]: [u32; 3], peers: Value| {
        json!({
            "case": case, "memory": "device", "ours_us": 2.0, "peers": peers, "bytes": bytes, "ranks": ranks,
            "processes": processes, "gpus": gpus, "signals": "auto",
        })
    };
    let lines = verdicts(
        "collective",
        &[
            row("allreduce-8", 8, [2, 1, 1], json!({"events": 2.0})),
            row("allreduce-64K", 64 << 10, [2, 1, 1], json!({"events": 4.5})),
            row("allgather-8", 8, [2, 1, 1], json!({"events": 99.0})),
            row("allreduce-8", 8, [8, 1, 1], json!({"events": 5.0})),
            row("allreduce-1M", 1 << 20, [4, 4, 4], json!({"events": 1.0, "nccl": 3.0})),
            row("allreduce-1M-s8", 1 << 20, [4, 4, 4], json!({"nccl": 99.0})),
            row("allreduce-1M", 1 << 20, [2, 2, 2], json!({"events": 3.0, "mpi": 2.0})),
        ],
    );
    for verdict in [
        "up to 64 KiB events auto 2.00x 1.50x 2 1.00x MISSED (2 ranks, 1 process, 1 GPU; no NCCL)",
        "up to 64 KiB events auto 2.00x 2.50x 1 2.50x met (8 ranks, 1 process, 1 GPU; no NCCL)",
        "of 1 MiB nccl auto 1.30x 1.50x 1 1.50x met (4 ranks, 4 processes, 4 GPUs)",
        "of 1 MiB mpi auto 1.30x 1.00x 1 1.00x MISSED (2 ranks, 2 processes, 2 GPUs; no NCCL)",
        "of 100 MiB nccl 0.70x 0 NOT MEASURED",
    ] {
        assert!(lines.contains(&format!("allreduce {verdict}")), "{verdict} is not in {lines:#?}");
    }
}

fn the_bundle_judges_targets() {
    let row = |case: &str, neighbors: u32, processes: u32, peers: Value| {
        json!({
            "case": case, "memory": "device", "ours_us": 2.0, "floor_us": 1.0, "peers": peers, "cells": 512,
            "neighbors": neighbors, "processes": processes, "gpus": 1, "signals": "auto",
        })
    };
    let rows = [
        row("a", 1, 1, json!({"events": 1.0})),
        row("b", 1, 1, json!({"events": 9.0})),
        row("a", 1, 2, json!({"events": 200.0, "fused": 8.0})),
        row("c", 26, 1, json!({"events": 3.0})),
    ];
    let lines = verdicts("halo", &rows);
    for verdict in [
        "1 peer events auto 1.00x 1.50x 2 0.50x met",
        "1 peer fused auto 2.00x 4.00x 1 4.00x met (time-sliced)",
        "26 peers events auto 2.00x 1.50x 1 1.50x MISSED",
        "7 peers fused 2.00x 0 NOT MEASURED",
    ] {
        assert!(lines.contains(&format!("halo up to 128^3, {verdict}")), "{verdict} is not in {lines:#?}");
    }
}

fn the_manual_lists_every_setting() {
    let row = |setting: &selvedge::config::Setting| {
        format!("| `{}` | `{}` | {} |\n", setting.name, setting.default, setting.help)
    };
    let table = String::from_iter(selvedge::config::TABLE.iter().map(row));
    let page = include_str!("../docs/settings.md");
    assert!(page.contains(&format!("|---|\n{table}\n")), "the table in docs/settings.md should be:\n{table}");
}
