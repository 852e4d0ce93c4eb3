//! The host's rungs, under real restrictions and bad settings.
#![allow(unsafe_code, reason = "restricts the doctor between fork and exec")]

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::support::{NEARWIRE, Running};
use crate::{Report, doctor_at, simulated};

const READ: i64 = libc::SYS_process_vm_readv;
pub const NOT_PERMITTED: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;

/// Has a system call meet `action`, if its third argument is at least `third`.
pub fn filter(command: &mut Command, call: i64, third: u32, action: u32) -> &mut Command {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let program = [
        (BPF_LD | BPF_W | BPF_ABS, 0, 0),
        (BPF_JMP | BPF_JEQ, call as u32, 3),
        (BPF_LD | BPF_W | BPF_ABS, 32, 0),
        (BPF_JMP | BPF_JGE, third, 1),
        (BPF_RET, action, 0),
        (BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let mut program =
        program.map(|(code, k, jf)| libc::sock_filter { code: code as _, jt: 0, jf, k });
    let install = move || {
        rustix::thread::set_no_new_privs(true)?;
        let whole = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        // SAFETY: the kernel copies the program during the call.
        match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &whole) }
        {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    };
    // SAFETY: `install` makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(install) }
}

/// Whether this machine lets two ranks copy from each other. Where not, the doctor must know why.
fn has_kernel_copy() -> bool {
    let report = Report::of(&mut simulated());
    let works = report.trial("host", "kernel-copy") == ("ok", "kernel-copy");
    assert!(works || report.has("ptrace-scope") || report.has("seccomp"), "{:#}", report.json);
    works
}

#[test]
fn each_host_rung_carries_its_own_trial() {
    let report = Report::of(simulated().env("NEARWIRE_RANK", "7").env("NEARWIRE_TRACE", "on"));
    let mut rungs = vec!["inline", "staged"];
    let healthy = has_kernel_copy();
    rungs.extend(healthy.then_some("kernel-copy"));
    for kind in ["host", "heap", "pinned"] {
        rungs.iter().for_each(|rung| assert_eq!(report.trial(kind, rung), ("ok", *rung)));
    }
    assert_eq!(report.trial("heap", "shared-heap"), ("ok", "shared-heap"));
    let verdict = (report.status, report.json["verdict"].as_str().unwrap());
    assert_eq!(verdict, if healthy { (0, "ok") } else { (3, "warning") }, "{:#}", report.json);
    assert!(!report.has("unknown-setting"));
}

#[test]
fn a_seccomp_refusal_is_named_with_its_call_and_is_no_error() {
    let mut command = simulated();
    filter(
        filter(&mut command, READ, 0, NOT_PERMITTED),
        libc::SYS_process_vm_writev,
        0,
        NOT_PERMITTED,
    );
    let ended = Running::start(&mut command).finish();
    let text = String::from_utf8(ended.stdout).unwrap();
    let has_row = |row| text.lines().any(|it| it.split_whitespace().eq(str::split(row, ' ')));
    assert!(ended.status == 0 && has_row("heap ok ok REFUSED - - ok"), "{text}");
    assert!(text.contains("warning: kernel-copy for host, heap, pinned: process_vm_readv failed"));
    assert_eq!(text.matches("process_vm_readv failed").count(), 1, "{text}");

    let report = Report::of(&mut command);
    assert_eq!((report.status, report.trial("host", "kernel-copy")), (3, ("refused", "staged")));
    let finding = report.finding("seccomp", &["seccomp filter", "--cap-add SYS_PTRACE"]);
    assert_eq!((&finding["call"], &finding["code"]), (&"process_vm_readv".into(), &1.into()));
    assert!(!report.has("ptrace-scope") && !report.has("not-dumpable"));
}

#[test]
fn a_filter_against_writing_alone_is_found_although_the_rung_works() {
    if has_kernel_copy() {
        let report =
            Report::of(filter(&mut simulated(), libc::SYS_process_vm_writev, 0, NOT_PERMITTED));
        assert_eq!(report.trial("host", "kernel-copy"), ("ok", "kernel-copy"));
        assert_eq!(report.finding("seccomp", &[])["call"], "process_vm_writev");
    }
}

#[test]
fn a_refusal_without_evidence_is_given_no_cause() {
    // The library reads two ranges at once, and the doctor one of its own memory.
    let report =
        Report::of(filter(&mut simulated(), READ, 2, libc::SECCOMP_RET_ERRNO | libc::EIO as u32));
    let finding = report.finding("refused", &["process_vm_readv", "found no cause"]);
    assert!(finding["cure"].is_null() && finding["code"] == libc::EIO && !report.has("seccomp"));
}

#[test]
fn a_filter_that_kills_crashes_one_trial_and_the_others_still_run() {
    let report = Report::of(filter(&mut simulated(), READ, 0, libc::SECCOMP_RET_KILL_PROCESS));
    assert_eq!((report.status, report.trial("host", "kernel-copy")), (1, ("crashed", "")));
    report.finding("crashed", &["SIGSYS", "seccomp", "NEARWIRE_RUNGS"]);
    assert_eq!(report.trial("host", "staged"), ("ok", "staged"));
    assert_eq!(report.trial("device", "gpu-ipc"), ("ok", "gpu-ipc"));
}

#[test]
fn a_program_that_cannot_be_read_is_not_dumpable() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let copy = folder.path().join("nearwire");
    // Another process writes it, or a child that a test forks meanwhile would keep it busy.
    assert!(Command::new("cp").arg(NEARWIRE).arg(&copy).status().unwrap().success());
    fs::set_permissions(&copy, Permissions::from_mode(0o111)).unwrap();
    let mut command = doctor_at(copy.to_str().unwrap(), &["--simulate"]);
    let as_any_user = || {
        for right in
            [CapabilitySet::DAC_OVERRIDE, CapabilitySet::DAC_READ_SEARCH, CapabilitySet::SYS_PTRACE]
        {
            // Only root has them to lose.
            let _ = remove_capability_from_bounding_set(right);
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls.
    let report = Report::of(unsafe { command.pre_exec(as_any_user) });
    assert_eq!(report.trial("host", "kernel-copy"), ("refused", "staged"));
    assert_eq!(report.trial("heap", "shared-heap"), ("ok", "shared-heap"));
    if !report.has("seccomp") {
        assert_eq!(report.finding("not-dumpable", &["PR_SET_DUMPABLE"])["code"], libc::EPERM);
    }
}

#[test]
fn a_rung_that_a_variable_rules_out_names_that_variable() {
    let mut command = simulated();
    command.env("NEARWIRE_RUNGS", "-kernel-copy").env("NEARWIRE_GPU_IPC_LIMIT", "4k");
    let report = Report::of(command.env("NEARWIRE_EAGER_LIMIT", "0"));
    assert_eq!(report.status, 3);
    for (kind, rung, variable) in [
        ("host", "kernel-copy", "NEARWIRE_RUNGS"),
        ("device", "gpu-ipc", "NEARWIRE_GPU_IPC_LIMIT"),
        ("host", "inline", "NEARWIRE_EAGER_LIMIT"),
    ] {
        assert_eq!(report.trial(kind, rung), ("off", "staged"));
        let affects = &report.finding("switched-off", &[&format!("unset {variable}")])["affects"];
        assert!(
            affects.as_array().unwrap().contains(&serde_json::json!({"kind": kind, "rung": rung}))
        );
    }
}

#[test]
fn every_bad_variable_is_named_and_the_trials_run_without_them() {
    let mut command = simulated();
    command.env("NEARWIRE_EAGER_LIMIT", "4 kilo").env("NEARWIRE_RUNGS", "-cma");
    command
        .env("NEARWIRE_DIR", "/nowhere/\x1b[2J")
        .env("NEARWIRE_SPIN", "0")
        .env("NEARWIRE_SPINN", "0");
    let text = Running::start(&mut command).finish();
    assert!(text.status == 1 && !text.stdout.contains(&0x1b));

    let report = Report::of(&mut command);
    report.finding("bad-setting", &["NEARWIRE_EAGER_LIMIT=\"4 kilo\" is not a size"]);
    report.finding("bad-setting", &["NEARWIRE_RUNGS", "names no rung"]);
    report.finding("bad-setting", &["NEARWIRE_DIR", "No such file"]);
    report.finding("unknown-setting", &["NEARWIRE_SPINN"]);
    assert_eq!(report.list("findings").iter().filter(|it| it["level"] == "error").count(), 3);
    assert_eq!((report.status, report.trial("heap", "shared-heap")), (1, ("ok", "shared-heap")));
}

#[test]
fn a_low_limit_on_descriptors_is_a_warning_and_then_an_error() {
    for (limit, status, outcome) in [(100, 3, "ok"), (17, 1, "failed")] {
        let mut command = simulated();
        let limits = Rlimit { current: Some(limit), maximum: Some(512) };
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limits)?)) };
        let report = Report::of(&mut command);
        report.finding("open-files", &[&format!("only {limit} files"), "ulimit -n 512"]);
        assert_eq!((report.status, report.trial("host", "staged").0), (status, outcome));
    }
}
