//! Drives the provider through the real libfabric. The cases are in `c/`, and run as two processes.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

/// Cargo puts the library beside this test.
fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libnearwire_fi.so")
}

/// Holds the library under the name that libfabric looks for, and the program of the cases.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libfabric");
    fs::create_dir_all(&folder).unwrap();
    // Both are made aside and then renamed, since another run may be using the folder.
    let aside = tempfile::tempdir_in(&folder).unwrap();
    std::os::unix::fs::symlink(library(), aside.path().join("libnearwire-fi.so")).unwrap();
    let sources = [
        "rig.c",
        "messages.c",
        "matching.c",
        "leaving.c",
        "rma.c",
        "vectors.c",
        "failures.c",
        "gpu.c",
    ];
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c")).args(sources);
    cc.args(["-O1", "-Wall", "-pthread", "-lfabric", "-o"]).arg(aside.path().join("cases"));
    assert!(cc.status().unwrap().success(), "the cases need libfabric's headers and library");
    for name in ["libnearwire-fi.so", "cases"] {
        fs::rename(aside.path().join(name), folder.join(name)).unwrap();
    }
    folder
});

fn on_provider(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("NEARWIRE_")) {
        command.env_remove(name);
    }
    command.env("FI_PROVIDER_PATH", &*FOLDER).env("FI_PROVIDER", "nearwire");
    command.env("NEARWIRE_STATS", "1").stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// What the ranks of a case wrote to standard error.
struct Said(String);

/// `ends` is the two ranks' wait statuses.
fn run_to(ends: &str, case: &str, settings: &[(&str, &str)]) -> Said {
    let mut command = on_provider(FOLDER.join("cases"));
    let output = command.arg(case).envs(settings.iter().copied()).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), ends, "{case} {settings:?}: {said}");
    Said(said)
}

fn run(case: &str, settings: &[(&str, &str)]) -> Said {
    run_to("0 0", case, settings)
}

impl Said {
    /// How many messages the second rank, which its launcher calls 11, received by these rungs.
    fn received(&self, rungs: &[&str]) -> u64 {
        let line = self.0.lines().find(|line| line.starts_with("nearwire: rank 11 sent"));
        let part = line.and_then(|line| line.split(';').nth(1)).expect(&self.0);
        let counts = part.split(' ').filter_map(|word| word.split_once('='));
        counts.filter(|(rung, _)| rungs.contains(rung)).map(|it| it.1.parse::<u64>().unwrap()).sum()
    }

    fn complaints(&self) -> Vec<&str> {
        self.0.lines().filter(|line| !line.starts_with("nearwire: rank ")).collect()
    }
}

const STAGED: (&str, &str) = ("NEARWIRE_RUNGS", "-kernel-copy");
const NEVER_EAGER: (&str, &str) = ("NEARWIRE_EAGER_LIMIT", "0");
const FLOODED: (&str, &str) = ("NEARWIRE_UNEXPECTED_LIMIT", "0");
/// Which of these carries a long message depends on what the machine allows.
const HOST: [&str; 3] = ["inline", "staged", "kernel-copy"];

/// Each case runs under each list of settings, and the second rank must receive so many messages.
macro_rules! cases {
    ($($case:ident: $messages:expr, $($settings:expr),+;)*) => {$(
        #[test]
        fn $case() {
            for settings in [$(&$settings[..]),+] {
                let said = run(stringify!($case), settings);
                assert_eq!((said.received(&HOST), said.complaints()), ($messages, vec![]));
            }
        }
    )*};
}

cases! {
    remote_data: 4, [];
    iovecs: 4, [], [STAGED];
    short_vectors: 7, [], [STAGED], [NEVER_EAGER];
    injected_vectors: 3, [], [NEVER_EAGER];
    injects: 3000, [], [NEVER_EAGER], [FLOODED];
    sends_outlast_close: 202, [], [STAGED], [NEVER_EAGER];
    selective_completion_and_counters: 3, [];
    delivery_complete: 2, [];
    match_complete: 1, [];
    capabilities: 0, [];
    threads: 800, [];
    sources_and_masks: 4, [];
    undirected: 1, [];
    truncation: 4, [], [STAGED];
    peek_claim_and_discard: 6, [], [STAGED];
    cancel: 1, [];
    cancel_too_late: 6, [], [STAGED];
    after_many_tagged: 903, [];
    untagged_are_not_overtaken: 612, [];
    multi_receive: 500, [], [FLOODED];
    rma_by_offset: 20, [], [STAGED], [NEVER_EAGER];
    rma_by_address: 20, [];
    rma_counted: 20000, [];
    rma_refused: 24, [];
    rma_closed_midway: 5, [STAGED];
}

#[test]
fn every_size() {
    assert_eq!(run("every_size", &[]).received(&HOST), 40);
    let said = run("every_size", &[STAGED]);
    assert!(said.received(&["inline"]) == 16 && said.received(&["staged"]) == 24, "{}", said.0);
}

#[test]
fn long_vectors_are_copied_once_where_a_contiguous_message_is() {
    let once = [("NEARWIRE_KERNEL_COPY_MIN", "64k")];
    let is_allowed = run("every_size", &once).received(&["kernel-copy"]) != 0;
    let rung = if is_allowed { "kernel-copy" } else { "staged" };
    assert_eq!(run("long_vectors", &once).received(&[rung]), 6);
    assert_eq!(run("long_vectors", &[]).received(&[rung]), 6);
    assert_eq!(run("long_vectors", &[STAGED]).received(&["staged"]), 6);
}

#[test]
fn senseless_vectors_are_errors() {
    assert!(run("wrong_vectors", &[]).0.contains("overflows"));
}

#[test]
fn injects_are_kept_up_to_a_limit() {
    assert!(run("injects_without_end", &[]).received(&["inline"]) > 250_000);
}

#[test]
fn a_close_holds_up_no_other_endpoint_of_its_domain() {
    assert!(run("neighbour_sends_during_close", &[]).received(&HOST) > 500);
}

#[test]
fn a_close_waits_for_no_peer_that_cannot_receive() {
    for settings in [&[][..], &[NEVER_EAGER]] {
        assert_eq!(run("both_close_with_sends", settings).complaints(), [""; 0]);
    }
    assert_eq!(run_to("0 9", "peer_dies_during_close", &[]).complaints(), [""; 0]);
}

#[test]
fn a_second_endpoint_has_queues_of_other_formats() {
    assert!(run("other_formats", &[]).0.contains("rank 11 sent 2 messages inline=2"));
}

#[test]
fn a_dead_peer_is_an_error_completion() {
    for case in ["dead_peer", "dead_before_first_use"] {
        assert_eq!(run_to("0 9", case, &[]).complaints(), [""; 0]);
    }
}

#[test]
fn each_rank_refuses_another_machine_once_and_points_to_the_btl() {
    let said = run("other_machine", &[]);
    let is_clear = |line: &&str| line.contains("another machine") && line.contains("--via btl");
    assert_eq!(said.complaints().iter().map(is_clear).collect::<Vec<_>>(), [true; 2], "{}", said.0);
    assert!(run("other_network", &[]).0.contains("network namespace cannot be reached"));
}

#[test]
fn wrong_calls_are_errors() {
    assert!(run("wrong_calls", &[]).0.contains("no buffer of 8 bytes at 0x0"));
}

#[cfg(feature = "sim")]
#[test]
fn device_buffers_take_the_ladder_untouched() {
    assert_eq!(run("gpu_device", &[]).received(&["gpu-ipc"]), 4);
    assert_eq!(run("gpu_device", &[("NEARWIRE_RUNGS", "staged")]).received(&["staged"]), 4);
    assert_eq!(run("gpu_rma", &[]).received(&["gpu-ipc"]), 1);
    assert_eq!(run("gpu_iovecs_in_one_allocation", &[]).received(&["gpu-ipc"]), 1);
    assert_eq!(run("gpu_inject", &[]).received(&["inline"]), 199);
    for case in ["gpu_every_kind", "gpu_iovecs", "gpu_injected_iovecs"] {
        assert_eq!(run(case, &[]).complaints(), [""; 0]);
    }
}

#[test]
fn only_the_entry_point_is_exported() {
    let symbols = Command::new("nm").args(["-Dj", "--defined-only"]).arg(library()).output();
    assert_eq!(String::from_utf8_lossy(&symbols.unwrap().stdout), "fi_prov_ini\n");
}

#[test]
fn fi_pingpong_checks_every_byte() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let rank = |role: &[&str]| {
        let mut command = on_provider("timeout");
        command.args("120 fi_pingpong -p nearwire -e rdm -m tagged -c -I 3".split(' '));
        command.args(role).spawn().unwrap()
    };
    let (mut server, deadline) = (rank(&["-B", &port]), Instant::now() + Duration::from_secs(100));
    let listening = format!(":{:04X} 00000000:0000 0A", port.parse::<u16>().unwrap());
    while !fs::read_to_string("/proc/net/tcp").unwrap().contains(&listening) {
        assert!(server.try_wait().unwrap().is_none() && Instant::now() < deadline, "no server");
        thread::sleep(Duration::from_millis(10));
    }
    for process in [rank(&["-P", &port, "127.0.0.1"]), server] {
        let output = process.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{said}");
        assert!(said.contains(" inline=") && said.contains(" staged="), "{said}");
    }
}
