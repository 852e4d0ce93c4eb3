//! `nearwire run`, with real processes.

mod support;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, kill_process, kill_process_group};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use support::{NEARWIRE, Running, is_gone, launcher, ranks, shell, state, until};

/// Prints the pids of a rank, of a child, and of a grandchild that left both its parent and its session.
const FAMILY: &str = "sleep 600 & echo $$ $! $(setsid sleep 600 >/dev/null 2>&1 & echo $!)";

#[test]
fn ranks_learn_their_place_and_a_job_name_of_their_own() {
    let launch = || {
        let ended = ranks(3, "echo $NEARWIRE_RANK/$NEARWIRE_SIZE $NEARWIRE_JOB").finish();
        let lines = ended.sorted_lines();
        let name = lines[0].strip_prefix("0/3 ").unwrap().to_owned();
        assert_eq!(lines, [0, 1, 2].map(|rank| format!("{rank}/3 {name}")));
        assert_eq!((ended.status, ended.stderr.as_str()), (0, ""));
        name
    };
    assert_ne!(launch(), launch());
}

#[test]
fn a_bad_count_is_refused() {
    for count in ["0", "4097", "-1", "two", "99999999999999999999"] {
        let ended = Running::start(launcher().args(["-n", count, "true"])).finish();
        assert_eq!(ended.status, 2);
        assert!(ended.stderr.contains("1 to 4096"), "{}", ended.stderr);
    }
}

#[test]
fn a_command_that_cannot_start_is_named_once() {
    let ended = Running::start(launcher().args(["-n", "3", "no-such-program"])).finish();
    assert_eq!(ended.status, 127);
    assert_eq!(
        ended.stderr,
        "nearwire: cannot start \"no-such-program\" as rank 0: command not found\n"
    );
    assert_eq!(Running::start(launcher().args(["-n", "3", "/"])).finish().status, 126);
}

#[test]
fn arguments_reach_the_rank_untouched() {
    let mut command = launcher();
    command.args([
        "-n",
        "1",
        "printf",
        "%s|",
        "$HOME; *",
        "",
        "-n",
        "--keep-going",
        "--",
        "--help",
    ]);
    let ended = Running::start(command.arg(OsStr::from_bytes(b"\xff"))).finish();
    assert_eq!(ended.stdout, b"$HOME; *||-n|--keep-going|--|--help|\xff|");
}

#[test]
fn ranks_are_bound_only_when_they_fit() {
    let cpus = |ranks: u32, flags: &[&str]| -> HashSet<String> {
        let mut command = launcher();
        command.args(["-n", &ranks.to_string()]).args(flags);
        command.args(["grep", "Cpus_allowed_list", "/proc/self/status"]);
        Running::start(&mut command).finish().sorted_lines().into_iter().collect()
    };
    let count = rustix::thread::sched_getaffinity(None).unwrap().count();
    let bound = cpus(count, &[]);
    assert_eq!(bound.len(), count as usize);
    assert!(bound.iter().all(|list| !list.contains([',', '-'])), "{bound:?}");

    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let ours = status.lines().filter(|line| line.starts_with("Cpus_allowed_list"));
    let ours: HashSet<_> = ours.map(str::to_owned).collect();
    assert_eq!(cpus(count, &["--no-bind"]), ours);
    assert_eq!(cpus(count + 1, &[]), ours);
}

#[test]
fn the_ranks_share_out_every_cpu() {
    let counts = |ranks: u32, flags: &[&str]| -> u32 {
        let mut command = launcher();
        command.env_remove("OMP_NUM_THREADS").args(["-n", &ranks.to_string()]).args(flags);
        let lines = Running::start(command.arg("nproc")).finish().sorted_lines();
        lines.iter().map(|line| line.parse::<u32>().unwrap()).sum()
    };
    let count = rustix::thread::sched_getaffinity(None).unwrap().count();
    assert_eq!(counts(1, &[]), count);
    assert_eq!(counts(count.min(2), &[]), count);
    assert_eq!(counts(1, &["--one-cpu"]), 1);
}

#[test]
fn the_descriptor_limit_is_raised_or_explained() {
    let ended = shell("ulimit -Sn 64; exec \"$0\" run -n 200 sh -c 'ulimit -Sn'").finish();
    assert_eq!(ended.sorted_lines(), vec!["328"; 200], "{}", ended.stderr);
    let ended = shell("ulimit -Sn 500; exec \"$0\" run -n 1 sh -c 'ulimit -Sn'").finish();
    assert_eq!(ended.stdout, b"500\n");
    let ended = shell("ulimit -n 100; exec \"$0\" run -n 200 true").finish();
    assert_eq!(ended.status, 1);
    assert!(ended.stderr.contains("hard limit is 100"), "{}", ended.stderr);
}

#[test]
fn lines_written_in_pieces_stay_whole() {
    let script = "r=$NEARWIRE_RANK; for i in $(seq 300); do printf $r; printf $r; echo $r; done";
    let expected = ["000", "111", "222", "333"].map(|line| vec![line; 300]).concat();
    assert_eq!(ranks(4, script).finish().sorted_lines(), expected);
}

#[test]
fn lines_longer_than_any_buffer_stay_whole() {
    let ended = ranks(3, "head -c 500000 /dev/zero | tr '\\0' $NEARWIRE_RANK; echo").finish();
    assert!(ended.sorted_lines() == ["0", "1", "2"].map(|digit| digit.repeat(500_000)));
}

#[test]
fn unfinished_last_lines_survive_apart() {
    assert_eq!(
        ranks(3, "printf end$NEARWIRE_RANK").finish().sorted_lines(),
        ["end0", "end1", "end2"]
    );
}

#[test]
fn binary_input_passes_through_rank_zero_alone() {
    let bytes: Vec<u8> =
        (0..1_000_003u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
    let mut job = ranks(3, "cat; echo done >&2");
    let (mut stdin, input) = (job.stdin(), bytes.clone());
    std::thread::spawn(move || stdin.write_all(&input));
    let ended = job.finish();
    assert!(ended.stdout == bytes);
    assert_eq!(ended.stderr, "done\n".repeat(3));
}

#[test]
fn a_prompt_shows_before_its_answer() {
    let mut job = ranks(1, "printf 'name? '; read name; echo hello $name");
    job.wait_for("name? ", 1);
    job.stdin().write_all(b"you\n").unwrap();
    assert_eq!(job.finish().stdout, b"name? hello you\n");
}

/// A new terminal's master, and the path of its other end.
fn terminal() -> (File, String) {
    let master =
        pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&master).unwrap();
    let name = pty::ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
    (master.into(), name)
}

/// What two ranks of a script show on a terminal of 91 columns.
fn shown_by(script: &str) -> String {
    let (mut master, name) = terminal();
    let size = Winsize { ws_row: 17, ws_col: 91, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(&master, size).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let screen = rustix::fs::open(name, flags, Mode::empty()).unwrap();
    let job = Running::start(
        launcher()
            .args(["-n", "2", "sh", "-c", script])
            .stderr(screen.try_clone().unwrap())
            .stdout(screen),
    );
    let reader = std::thread::spawn(move || {
        let mut shown = Vec::new();
        // A terminal ends with an error.
        let _ = master.read_to_end(&mut shown);
        String::from_utf8(shown).unwrap()
    });
    job.finish();
    until("the terminal closes", || reader.is_finished());
    reader.join().unwrap()
}

#[test]
fn on_a_terminal_what_killed_ranks_printed_is_not_lost() {
    // `sed` writes through the C library, which holds lines back unless they go to a terminal.
    // It has printed the first line once it has read more than a pipe holds.
    let script = "mkfifo $0; sed -n 1p <$0 & exec >$0; rm $0; seq 100000; kill -KILL $!";
    let folder = tempfile::tempdir().unwrap();
    let fifo = format!("'{}'/$NEARWIRE_RANK", folder.path().display());
    assert_eq!(shown_by(&script.replace("$0", &fifo)), "1\r\n1\r\n");
}

#[test]
fn on_a_terminal_a_ranks_error_follows_what_it_printed() {
    // The supervisor is stopped, so it finds both waiting. One read of a terminal gives 4 KiB.
    let script = "[ $NEARWIRE_RANK = 1 ] || exit 0; kill -STOP $PPID
        while grep -qv ') T ' /proc/$PPID/task/*/stat; do :; done
        seq 1200; echo error >&2; kill -CONT $PPID";
    let shown = shown_by(script);
    assert_eq!(shown.lines().position(|line| line == "error"), Some(1200));
}

#[test]
fn a_ranks_terminal_has_our_size_and_passes_every_line_unchanged() {
    assert_eq!(shown_by("stty size <&1"), "17 91\r\n17 91\r\n");
    let shown = shown_by("yes rank$NEARWIRE_RANK | head -n 20000");
    let count = |line| shown.split("\r\n").filter(|it| *it == line).count();
    assert_eq!((count("rank0"), count("rank1"), shown.len()), (20_000, 20_000, 7 * 40_000));
}

#[test]
fn a_terminal_feeds_rank_zero_and_interrupts_all() {
    let (mut master, name) = terminal();
    let script = "trap 'echo interrupted; exit 0' INT; test -t 0 && read word; echo ready $word; while :; do sleep 0.1; done";
    // A session leader that opens a terminal makes it its controlling one.
    let mut command = support::command("setsid");
    command.args([
        "sh",
        "-c",
        "exec \"$0\" run -n 2 sh -c \"$1\" <\"$2\"",
        NEARWIRE,
        script,
        &name,
    ]);
    let job = Running::start(&mut command);
    job.wait_for("ready", 1);
    master.write_all(b"typed\n").unwrap();
    job.wait_for("ready", 2);
    master.write_all(b"\x03").unwrap();
    assert_eq!(job.finish().sorted_lines(), ["interrupted", "interrupted", "ready", "ready typed"]);
}

#[test]
fn a_closed_output_ends_the_job_quietly() {
    let ended = shell("{ \"$0\" run -n 2 yes; echo $? >&2; } | head -n 1").finish();
    assert_eq!((ended.stdout.as_slice(), ended.stderr.as_str()), (&b"y\n"[..], "141\n"));
}

#[test]
fn a_full_disk_is_a_failure() {
    let ended = shell("exec \"$0\" run -n 1 sh -c 'echo x; exec sleep 600' >/dev/full").finish();
    assert_eq!(ended.status, 1);
    assert!(ended.stderr.contains("cannot write"), "{}", ended.stderr);
}

#[test]
fn a_reader_that_stalls_does_not_hold_up_a_signal() {
    let (reader, writer) = std::io::pipe().unwrap();
    let job = Running::start(launcher().args(["-n", "2", "yes"]).stdout(Stdio::from(writer)));
    until("output", || rustix::io::ioctl_fionread(&reader).unwrap() > 0);
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_eq!(job.finish().status, 143);
}

#[test]
fn the_first_failure_ends_even_ranks_that_ignore_sigterm() {
    let mut job =
        ranks(3, "trap '' TERM; echo $$; if read go; then echo why >&2; exit 7; fi; sleep 600");
    let pids = job.pids(3);
    job.stdin().write_all(b"\n").unwrap();
    let ended = job.finish();
    assert_eq!(
        (ended.status, ended.stderr.as_str()),
        (7, "why\nnearwire: rank 0 exited with status 7\n")
    );
    assert!(pids.into_iter().all(is_gone));
}

#[test]
fn a_killed_rank_gives_128_plus_the_signal() {
    let ended = ranks(2, "[ $NEARWIRE_RANK = 1 ] && kill -KILL $$; sleep 600").finish();
    assert_eq!(
        (ended.status, ended.stderr.as_str()),
        (137, "nearwire: rank 1 was killed by SIGKILL\n")
    );
}

#[test]
fn keep_going_lets_the_others_finish() {
    let script = "[ $NEARWIRE_RANK = 0 ] && exit 5; sleep 2; echo finished";
    let ended =
        Running::start(launcher().args(["-n", "2", "--keep-going", "sh", "-c", script])).finish();
    assert_eq!((ended.status, ended.stdout.as_slice()), (5, &b"finished\n"[..]));
}

#[test]
fn signals_reach_every_rank() {
    for (name, signal) in [
        ("INT", Signal::INT),
        ("TERM", Signal::TERM),
        ("HUP", Signal::HUP),
        ("QUIT", Signal::QUIT),
        ("USR1", Signal::USR1),
        ("USR2", Signal::USR2),
    ] {
        let script = format!(
            "ulimit -c 0; trap 'echo caught; exit 0' {name}; echo ready; while :; do sleep 0.1; done"
        );
        // `env` undoes a `nohup` that the tests themselves may run under.
        let mut command = support::command("env");
        command.args(["--default-signal=HUP", NEARWIRE, "run", "-n", "2", "sh", "-c", &script]);
        let job = Running::start(&mut command);
        job.wait_for("ready", 2);
        kill_process(job.pid(), signal).unwrap();
        let ended = job.finish();
        assert_eq!(ended.sorted_lines(), ["caught", "caught", "ready", "ready"], "{name}");
        assert_eq!(ended.status, 0, "{name}");
    }
}

#[test]
fn the_job_stops_and_continues_as_one() {
    let job = ranks(2, "echo $$; exec sleep 600");
    let mut pids = job.pids(2);
    pids.push(job.pid());
    kill_process(job.pid(), Signal::TSTP).unwrap();
    until("all stop", || pids.iter().all(|&pid| state(pid) == Some('T')));
    kill_process(job.pid(), Signal::CONT).unwrap();
    until("all continue", || pids.iter().all(|&pid| state(pid) == Some('S')));
}

#[test]
fn a_finished_job_leaves_nothing() {
    let job = ranks(2, FAMILY);
    let pids = job.pids(2);
    assert_eq!(job.finish().status, 0);
    assert_eq!(pids.into_iter().filter(|&pid| is_gone(pid)).count(), 6);
}

#[test]
fn a_killed_launcher_leaves_nothing() {
    for kill in [kill_process, kill_process_group] {
        let mut command = support::command("setsid");
        command.args([NEARWIRE, "run", "-n", "2", "sh", "-c", &format!("{FAMILY} $PPID; wait")]);
        let job = Running::start(&mut command);
        let pids = job.pids(2);
        until("the supervisor leaves the group", || {
            rustix::process::getpgid(Some(pids[3])) == Ok(pids[3])
        });
        kill(job.pid(), Signal::KILL).unwrap();
        until("all are gone", || pids.iter().all(|&pid| is_gone(pid)));
    }
}

#[test]
fn a_killed_supervisor_leaves_nothing() {
    let job = ranks(2, &format!("{FAMILY} $PPID; wait"));
    let pids = job.pids(2);
    kill_process(pids[3], Signal::KILL).unwrap();
    assert_eq!(job.finish().status, 1);
    assert!(pids.into_iter().all(is_gone));
}
