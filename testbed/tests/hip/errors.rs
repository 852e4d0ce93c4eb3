//! The thread's last error, which is the application's.

use nearwire_ipc::{After, Copier, Side};
use nearwire_testbed::app::Allocator;

use crate::rig::{Hip, classify, copy, fence, host_buffer, major, wait};

const INVALID_DEVICE: u32 = 101;

fn a_transfer_keeps_a_pending_error_if_hip_does() {
    let hip = Hip::load();
    let app = hip.start();
    let (address, stream) =
        (app.alloc(Allocator::Device, 8).unwrap(), app.create_stream().unwrap());
    app.slow_fill(stream, address, 8, 7).unwrap();
    assert_eq!(hip.call("hipSetDevice", 9), INVALID_DEVICE);

    let buffer = classify(address, 8);
    wait(&fence(&buffer, After::Stream(stream)).unwrap());
    app.gpus().export(&buffer).unwrap();
    let copier = &mut Copier::new(app.gpus());
    copy(copier, Side::of(&buffer, 0), Side::of(&host_buffer(), 0), 8).unwrap();
    // Before ROCm 7, each call replaces it.
    assert_eq!(hip.call("hipGetLastError", 0), if major() < 7 { 0 } else { INVALID_DEVICE });
}

fn a_failure_of_ours_is_left_only_in_place_of_the_applications() {
    let hip = Hip::load();
    let app = hip.start();
    let place = app.gpus().place(0).unwrap();
    let fail = || assert!(app.gpus().alloc(place, 1 << 44).is_err());
    fail();
    assert_eq!(hip.call("hipGetLastError", 0), 0);
    assert_eq!(hip.call("hipSetDevice", 9), INVALID_DEVICE);
    fail();
    assert_eq!(hip.call("hipGetLastError", 0) != 0, major() >= 7);
}

cases!(
    a_transfer_keeps_a_pending_error_if_hip_does,
    a_failure_of_ours_is_left_only_in_place_of_the_applications,
);
