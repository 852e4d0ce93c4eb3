//! Fences and copies beside what the application does with its streams.

use std::sync::Arc;

use nearwire_ipc::{After, Buffer, Stream};
use nearwire_testbed::app::{Allocator, App};

use crate::rig::{Hip, classify, fence, set_var, wait};

fn buffer(app: &Arc<dyn App>) -> Buffer {
    classify(app.alloc(Allocator::Device, 8).unwrap(), 8)
}

fn following_the_default_stream_does_not_block() {
    let app = Hip::load().start();
    let (buffer, captured) = (buffer(&app), app.create_blocking_stream().unwrap());
    // More rounds than there can be streams.
    for byte in 0..100 {
        app.slow_fill(Stream::DEFAULT, buffer.address(), 8, byte).unwrap();
        app.begin_capture(captured).unwrap();
        let fence = fence(&buffer, After::BlockingCopies).unwrap();
        assert!(fence.poll().is_pending(), "making the fence waited for the work");
        wait(&fence);
        app.end_capture(captured).unwrap();
        assert_eq!(app.read_vec(buffer.address(), 1).unwrap(), [byte]);
    }
}

fn a_stream_can_be_captured_while_a_fence_stands_behind_it() {
    let app = Hip::load().start();
    let (buffer, stream) = (buffer(&app), app.create_stream().unwrap());
    app.slow_fill(stream, buffer.address(), 8, 7).unwrap();
    let fence = fence(&buffer, After::Stream(stream)).unwrap();
    app.begin_capture(stream).unwrap();
    wait(&fence);
    app.end_capture(stream).unwrap();
    assert_eq!(app.read_vec(buffer.address(), 1).unwrap(), [7]);
}

fn a_stream_can_be_destroyed_while_a_fence_stands_behind_it() {
    let hip = Hip::load();
    let app = hip.start();
    let (buffer, stream) = (buffer(&app), app.create_stream().unwrap());
    app.slow_fill(stream, buffer.address(), 8, 7).unwrap();
    let fence = fence(&buffer, After::Stream(stream)).unwrap();
    assert_eq!(hip.call("hipStreamDestroy", stream.as_raw() as u64), 0);
    wait(&fence);
}

fn a_fence_does_not_wait_for_another_fences_stream() {
    let app = Hip::load().start();
    let (buffer, streams) = (buffer(&app), [(); 2].map(|()| app.create_stream().unwrap()));
    let [slow, quick] = [(streams[0], 100), (streams[1], 1)].map(|(stream, fills)| {
        let fill = |_| {
            app.slow_fill(stream, buffer.address(), 8, 7).unwrap();
            fence(&buffer, After::Stream(stream)).unwrap()
        };
        (0..fills).map(fill).collect::<Vec<_>>().pop().unwrap()
    });
    wait(&quick);
    assert!(slow.poll().is_pending());
}

/// The proof waits for streams of its own, which ROCm 5 refuses then.
fn two_gpus_are_proved_during_a_capture() {
    set_var("HIP_VISIBLE_DEVICES", "0,1");
    let app = Hip::load().start();
    let near = buffer(&app).place().unwrap();
    app.select(1).unwrap();
    let (far, captured) = (buffer(&app), app.create_stream().unwrap());
    app.begin_capture(captured).unwrap();
    app.gpus().check_reach(near, &far).unwrap();
    app.end_capture(captured).unwrap();
}

cases!(
    two_gpus_are_proved_during_a_capture,
    following_the_default_stream_does_not_block,
    a_stream_can_be_captured_while_a_fence_stands_behind_it,
    a_stream_can_be_destroyed_while_a_fence_stands_behind_it,
    a_fence_does_not_wait_for_another_fences_stream,
);
