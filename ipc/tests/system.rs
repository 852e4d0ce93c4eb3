//! The process-wide tables. This is a binary of its own because it forks.
#![allow(unsafe_code, reason = "forks")]

use std::sync::Arc;

use nearwire_ipc::Gpus;

#[test]
fn nothing_is_initialised_and_a_forked_child_gets_fresh_tables() {
    let gpus = Gpus::system();
    assert!(Arc::ptr_eq(&gpus, &Gpus::system()));
    assert!(gpus.describe().contains("CUDA") && gpus.describe().contains("HIP"));
    assert!(gpus.place(0).is_err());

    let mut status = -1;
    // SAFETY: the only other thread is the idle harness, and the child never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            libc::_exit(Arc::ptr_eq(&gpus, &Gpus::system()).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}
