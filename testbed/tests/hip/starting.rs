//! The application starts HIP and picks its GPUs, and we do neither.

use nearwire_ipc::{After, Gpus, Kind, Stream};
use nearwire_testbed::app::Allocator;

use crate::rig::{Hip, classify, fence, host_buffer, on_new_thread, set_var, wait};

/// What opening an endpoint and sending host buffers ask of the drivers.
pub fn use_host_memory() {
    let gpus = Gpus::system();
    assert!(gpus.describe().contains("has not started it"), "{}", gpus.describe());
    assert_eq!(host_buffer().kind(), Kind::Host);
    for after in [After::BlockingCopies, After::Stream(Stream::DEFAULT)] {
        assert!(fence(&host_buffer(), after).is_none());
    }
    gpus.tend(std::time::Duration::from_secs(10));
}

fn pick_a_gpu(hip: &Hip) {
    set_var("HIP_VISIBLE_DEVICES", "3");
    let app = hip.start();
    assert_eq!(app.name(), "stand-in 3");
    assert!(app.gpus().describe().contains("with 1 GPU"), "{}", app.gpus().describe());
    assert_eq!(classify(app.alloc(Allocator::Device, 8).unwrap(), 8).kind(), Kind::Device);
}

fn a_gpu_can_be_picked_after_host_traffic() {
    let hip = Hip::load();
    use_host_memory();
    on_new_thread(use_host_memory);
    assert!(Gpus::system().place(0).is_err());
    assert!(Gpus::system().classify_device(host_buffer().address(), 8).is_err());
    pick_a_gpu(&hip);
}

fn a_gpu_can_be_picked_after_another_library_has_opened_rocr() {
    let hip = Hip::load();
    hip.call("hsa_init", 0);
    use_host_memory();
    pick_a_gpu(&hip);
}

/// The first question of the process comes from the main thread, which has never called HIP.
fn known_to_the_main_thread(allocator: Allocator) {
    let hip = Hip::load();
    let address = on_new_thread(|| hip.start().alloc(allocator, 4096).unwrap());
    assert_eq!(classify(address + 100, 8).kind(), allocator.kind());
}

fn another_threads_device_memory_is_known() {
    known_to_the_main_thread(Allocator::Device);
}

fn another_threads_pinned_memory_is_known() {
    known_to_the_main_thread(Allocator::Pinned);
}

fn the_main_threads_managed_memory_is_known_to_others() {
    let address = Hip::load().start().alloc(Allocator::Managed, 8).unwrap();
    assert_eq!(on_new_thread(|| classify(address, 8).kind()), Kind::Managed);
}

fn a_thread_that_chose_no_gpu_leaves_the_unused_one_alone() {
    set_var("HIP_VISIBLE_DEVICES", "0,1");
    let hip = Hip::load();
    let app = hip.start();
    app.select(1).unwrap();
    let (address, stream) =
        (app.alloc(Allocator::Device, 8).unwrap(), app.create_stream().unwrap());
    assert_eq!(classify(address, 8).kind(), Kind::Device);
    app.slow_fill(stream, address, 8, 7).unwrap();
    on_new_thread(|| {
        assert!(fence(&host_buffer(), After::Stream(Stream::DEFAULT)).is_none());
        let fence = fence(&host_buffer(), After::Stream(stream)).unwrap();
        assert!(fence.to_string().ends_with("of GPU 1"), "{fence}");
        wait(&fence);
    });
    assert_eq!(app.read_vec(address, 1).unwrap(), [7]);
    app.select(0).unwrap();
    assert_eq!(app.free_memory().unwrap(), 4 << 30, "something was allocated on GPU 0");
}

fn host_memory_passes_for_gpu_memory_only_with_pageable_access() {
    let gpus = Hip::load().start().gpus();
    let stated = || gpus.classify_device(host_buffer().address(), 8).map(|it| it.kind());
    assert!(stated().unwrap_err().is_bad_buffer());
    set_var("HSA_XNACK", "1");
    assert_eq!(stated(), Ok(Kind::Host));
}

cases!(
    a_gpu_can_be_picked_after_host_traffic,
    a_gpu_can_be_picked_after_another_library_has_opened_rocr,
    another_threads_device_memory_is_known,
    another_threads_pinned_memory_is_known,
    the_main_threads_managed_memory_is_known_to_others,
    a_thread_that_chose_no_gpu_leaves_the_unused_one_alone,
    host_memory_passes_for_gpu_memory_only_with_pageable_access,
);
