//! ROCm's own library, on a machine that may have no device.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use nearwire_ipc::{Gpus, Kind};

use crate::rig::{Hip, host_buffer, major, set_var};
use crate::starting::use_host_memory;

/// What `work` writes to standard error.
fn errors_of(work: impl FnOnce()) -> String {
    let log = rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::empty()).unwrap();
    let before = File::from(std::io::stderr().as_fd().try_clone_to_owned().unwrap());
    // SAFETY: both descriptors are open, and standard error stays so.
    let redirect = |to: i32| assert_eq!(unsafe { libc::dup2(to, 2) }, 2);
    redirect(log.as_raw_fd());
    work();
    redirect(before.as_raw_fd());
    fs::read_to_string(format!("/proc/self/fd/{}", log.as_raw_fd())).unwrap()
}

/// HIP reads its log level along with `HIP_VISIBLE_DEVICES`, and that shows without a device.
fn its_settings_are_still_unread_after_host_traffic() {
    let hip = Hip::load();
    use_host_memory();
    set_var("AMD_LOG_LEVEL", "4");
    let log = errors_of(|| _ = hip.call("hipInit", 0));
    assert!(log.contains("Initializing HSA stack"), "HIP had been started: {log:?}");
}

fn it_is_harmless_once_started() {
    let (hip, gpus) = (Hip::load(), Gpus::system());
    let has_device = hip.call("hipInit", 0) == 0;
    assert_eq!(host_buffer().kind(), Kind::Host);
    let state = if has_device { format!("HIP {}.", major()) } else { "HIP, not in use".into() };
    assert!(gpus.describe().contains(&state), "{}", gpus.describe());
    assert_eq!(gpus.place(0).is_ok(), Path::new("/dev/kfd").exists());
}

cases!(its_settings_are_still_unread_after_host_traffic, it_is_harmless_once_started);
