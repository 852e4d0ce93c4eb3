//! `nearwire demo` and `nearwire bench`, run as a user would.

#[allow(dead_code, reason = "the launcher's tests use the rest")]
mod support;

use support::{NEARWIRE, Running, command};

/// The status, standard output and standard error.
fn nearwire(line: &str) -> (i32, String, String) {
    let ended = Running::start(command(NEARWIRE).args(line.split(' '))).finish();
    (ended.status, String::from_utf8(ended.stdout).unwrap(), ended.stderr)
}

#[test]
fn the_demo_shows_each_kind_on_its_rung_and_says_what_is_simulated() {
    let (status, out, err) = nearwire("demo --simulate");
    assert_eq!((status, err.as_str()), (0, ""));
    let rows: Vec<_> =
        out.lines().map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for (start, reason) in [
        ("host 8 B inline", "the highest rung"),
        ("host 4 KiB staged", "inline: too large"),
        ("heap 1 MiB shared-heap", "too large"),
        ("device (simulated) 8 B gpu-ipc", "the highest rung"),
        ("vmm (simulated) 16 MiB gpu-ipc", "the highest rung"),
        ("managed (simulated) 4 KiB staged", "gpu-ipc: not exportable"),
        ("pool (simulated) 1 MiB staged", "gpu-bounce: too small"),
        ("pool (simulated) 16 MiB gpu-bounce", "gpu-ipc: not exportable"),
    ] {
        assert!(
            rows.iter().any(|row| row.starts_with(start) && row.contains(reason)),
            "{start}\n{out}"
        );
    }
}

#[test]
fn every_mode_prints_the_line_of_the_yardstick() {
    for (arguments, start) in [
        ("host lat", "host lat (us):"),
        ("host work", "host work (us):"),
        ("heap work", "heap work (us):"),
        ("host bw", "host bw (MB/s):"),
        ("-n 3 host halo", "host halo (us):"),
        ("--simulate -n 3 device stream-halo", "device stream-halo (us):"),
        ("--simulate device stream-allreduce", "device stream-allreduce (us):"),
        ("--simulate device allreduce", "device allreduce (us):"),
        ("-n 3 host bcast", "host bcast (us):"),
        ("-n 3 heap alltoall", "heap alltoall (us):"),
        ("host allgather", "host allgather (us):"),
        ("host barrier", "host barrier (us):"),
        ("--simulate pool graph-halo", "pool graph-halo (us):"),
        ("host column", "host column (us):"),
        ("heap column", "heap column (us):"),
        ("--simulate device column", "device column (us):"),
        ("--simulate pool column", "pool column (us):"),
        ("--simulate device bw", "device bw (MB/s):"),
        ("--simulate --stage-by-hand pool halo", "pool halo (us):"),
    ] {
        let (status, out, err) = nearwire(&format!("bench {arguments} 4k 70000"));
        assert_eq!((status, err.as_str()), (0, ""), "{arguments}");
        let cells = out.strip_prefix(start).unwrap_or_else(|| panic!("{out}")).split_whitespace();
        let cells: Vec<_> = cells.map(|cell| cell.split_once('=').unwrap()).collect();
        assert_eq!(cells.iter().map(|cell| cell.0).collect::<Vec<_>>(), ["4096", "70000"]);
        assert!(cells.iter().all(|cell| cell.1.parse::<f64>().unwrap().is_finite()), "{out}");
    }
}

#[test]
fn json_has_the_samples_and_the_rung() {
    let (status, out, _) = nearwire("bench --json --simulate device lat 8");
    let json: serde_json::Value = serde_json::from_str(&out).unwrap();
    let size = &json["sizes"][0];
    assert_eq!((status, &size["bytes"], &size["rung"]), (0, &8.into(), &"gpu-ipc".into()));
    assert_eq!(size["median"], size["samples"][2]);
    assert_eq!(json["simulated"], true);
}

#[test]
fn bad_arguments_are_named() {
    for (line, named) in [
        ("bench ram lat 8", "the kinds are host"),
        ("bench host fast 8", "lat, work, bw, halo"),
        ("bench host lat 0", "above zero"),
        ("bench host lat 1.5g", "33554432 bytes at most"),
        ("bench host lat 64m", "33554432 bytes at most"),
        ("bench host column 9m", "8388608 bytes at most"),
        ("bench host column 12", "a multiple of 8 bytes, not 12"),
        ("bench -n 3 host lat 8", "not 3"),
        ("bench --stage-by-hand host lat 8", "GPU kinds"),
    ] {
        let (status, out, err) = nearwire(line);
        assert!(status != 0 && out.is_empty() && err.contains(named), "{line}: {err}");
    }
}

#[test]
fn a_bad_setting_is_named_and_stats_come_only_when_asked_for() {
    let run = |name, value| {
        Running::start(command(NEARWIRE).args(["bench", "host", "lat", "8"]).env(name, value))
            .finish()
    };
    let bad = run("NEARWIRE_EAGER_LIMIT", "4 kilo");
    assert_eq!(bad.status, 1);
    assert!(bad.stderr.contains("NEARWIRE_EAGER_LIMIT=\"4 kilo\" is not a size"), "{}", bad.stderr);
    let stats = run("NEARWIRE_STATS", "Yes").stderr;
    assert_eq!(
        stats.lines().filter(|line| line.contains(" messages inline=")).count(),
        2,
        "{stats}"
    );
}
