//! The GPU kinds on the simulated driver, and drivers that do not start.

use std::fs;
use std::process::Command;

use rustix::process::Pid;
use tempfile::TempDir;

use crate::host::{NOT_PERMITTED, filter};
use crate::support::{Running, is_gone, until};
use crate::{Report, doctor, simulated};

/// A folder with the stand-in for `libcuda`.
struct Driver(TempDir);

impl Driver {
    fn build() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doctor/driver.c");
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", source, "-o"]).arg(folder.path().join("libcuda.so.1"));
        assert!(cc.status().unwrap().success());
        std::os::unix::fs::symlink("libcuda.so.1", folder.path().join("libcuda.so")).unwrap();
        Self(folder)
    }

    fn doctor(&self, how: &str) -> Command {
        let mut command = doctor(&[]);
        command.env("LD_LIBRARY_PATH", self.0.path()).env("DRIVER", how);
        command.env("PIDS", self.0.path().join("pids"));
        command
    }

    /// The processes that it has hung.
    fn hung(&self) -> Vec<Pid> {
        let pids = fs::read_to_string(self.0.path().join("pids")).unwrap_or_default();
        pids.lines().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
    }
}

#[test]
fn each_gpu_kind_takes_the_rungs_that_it_can_and_is_said_to_be_simulated() {
    let report = Report::of(&mut simulated());
    for kind in ["device", "exportable-pool", "vmm"] {
        assert_eq!(report.trial(kind, "gpu-ipc"), ("ok", "gpu-ipc"));
        assert_eq!(report.trial(kind, "gpu-bounce"), ("unneeded", "gpu-ipc"));
        assert_eq!(report.trial(kind, "staged"), ("ok", "staged"));
    }
    for (kind, cause, cure) in [
        ("pool", "pool has no descriptor handles", "make_pool_exportable"),
        ("private-vmm", "VMM memory has no descriptor handles", "POSIX_FILE_DESCRIPTOR"),
        ("managed", "managed memory has no handle", "cudaMalloc"),
    ] {
        assert_eq!(report.trial(kind, "gpu-ipc"), ("unexportable", "gpu-bounce"));
        assert_eq!(report.trial(kind, "gpu-bounce"), ("ok", "gpu-bounce"));
        assert_eq!(report.trial(kind, "staged"), ("ok", "staged"));
        let finding = report.finding("unexportable", &[cause, cure]);
        assert!(finding["level"] == "note" && finding["affects"][0]["kind"] == kind, "{finding}");
    }
    assert_eq!(report.json["gpu"]["simulated"], true);
    for trial in report.list("trials") {
        assert_eq!(trial["simulated"], trial["kind"] != "host" && trial["kind"] != "heap");
    }
    let text = String::from_utf8(Running::start(&mut simulated()).finish().stdout).unwrap();
    assert!(text.contains("GPU: simulated") && text.contains("\ndevice (simulated) "), "{text}");
}

#[test]
fn a_handle_that_does_not_open_is_reported_with_the_drivers_call() {
    // The simulated driver asks for the size of a segment only when it opens a handle.
    let report = Report::of(filter(&mut simulated(), libc::SYS_shmctl, 1, NOT_PERMITTED));
    assert_eq!((report.status, report.trial("device", "gpu-ipc")), (3, ("refused", "staged")));
    assert_eq!(report.trial("pool", "gpu-bounce"), ("refused", "staged"));
    let finding = report.finding("refused", &["cuIpcOpenMemHandle failed"]);
    assert!(finding["call"] == "cuIpcOpenMemHandle" && finding["code"].is_u64(), "{finding}");
}

#[test]
fn a_driver_that_does_not_start_is_explained_and_never_replaced_by_the_simulated_one() {
    let driver = Driver::build();
    let examine = |command: &mut Command| {
        let report = Report::of(command);
        assert!(report.json["gpu"].is_null());
        assert!(
            report.list("trials").iter().all(|it| it["kind"] == "host" || it["kind"] == "heap")
        );
        assert_eq!(report.trial("heap", "shared-heap"), ("ok", "shared-heap"));
        report
    };
    // The variable is set, but there is no GPU for it to hide.
    let none = examine(driver.doctor("100").env("CUDA_VISIBLE_DEVICES", "3"));
    let finding = none.finding("no-device", &["no device"]);
    assert!(finding["call"] == "cuInit" && finding["code"] == 100 && !none.has("gpu-hidden"));

    let hidden =
        examine(driver.doctor("0").env("CUDA_VISIBLE_DEVICES", "").env("HIP_VISIBLE_DEVICES", "0"));
    hidden.finding(
        "gpu-hidden",
        &["CUDA_VISIBLE_DEVICES=\"\" hides the Stand-in", "unset CUDA_VISIBLE_DEVICES,"],
    );

    let mismatched = examine(&mut driver.doctor("803"));
    assert_eq!(mismatched.finding("driver-failed", &["does not fit"])["code"], 803);
    assert!(
        examine(&mut driver.doctor("999")).finding("driver-failed", &["999"])["cure"].is_null()
    );

    let crashed = examine(&mut driver.doctor("crash"));
    crashed.finding("crashed", &["starting the GPU", "SIGABRT", "the driver gives up"]);
    assert_eq!((hidden.status, mismatched.status, crashed.status), (3, 3, 1));

    for name in ["libcuda.so.1", "libcuda.so"] {
        fs::remove_file(driver.0.path().join(name)).unwrap();
    }
    fs::write(driver.0.path().join("libcuda.so.1"), "no library").unwrap();
    let missing = Report::of(&mut driver.doctor("0"));
    // Unless this machine has ROCm.
    if missing.json["gpu"].is_null() && !missing.has("no-device") {
        missing.finding("no-driver", &["libcuda.so.1 cannot be loaded"]);
    }
}

#[test]
fn a_driver_that_hangs_is_reported_and_its_processes_are_ended() {
    let driver = Driver::build();
    let report = Report::of(driver.doctor("hang").args(["--timeout", "3"]));
    report.finding("hung", &["starting the GPU", "no answer within 3s"]);
    assert_eq!(report.status, 1);
    assert!(driver.hung().into_iter().map(is_gone).eq([true, true]));
}

#[test]
fn killing_the_doctor_ends_its_probes() {
    let driver = Driver::build();
    let running = Running::start(driver.doctor("hang").args(["--timeout", "3600"]));
    until("both probes hang", || driver.hung().len() == 2);
    drop(running);
    until("both probes have gone", || driver.hung().into_iter().all(is_gone));
}
