//! Ordering after the application's own work.

use std::time::Duration;

use nearwire_ipc::{After, Buffer, Readiness, Side, Stream};
use nearwire_testbed::app::Allocator;

use crate::peer::PEER;
use crate::rig::{MIB, Rig, pattern};

fn last_byte(rig: &mut Rig, buffer: &Buffer) -> u8 {
    let mut byte = [0];
    rig.copy(&[(Side::Host(byte.as_mut_ptr() as u64), Side::of(buffer, buffer.len() - 1), 1)]);
    byte[0]
}

pub fn a_named_stream_is_waited_for(rig: &mut Rig) {
    let own = rig.app.create_stream().unwrap();
    for allocator in rig.allocators() {
        let buffer = rig.filled(allocator, 1, MIB);
        for (byte, stream) in [(7, own), (8, Stream::DEFAULT)] {
            rig.app.slow_fill(stream, buffer.address(), MIB, byte).unwrap();
            rig.wait_until_ready(&buffer, After::Stream(stream));
            assert_eq!(last_byte(rig, &buffer), byte, "{allocator}");
            assert!(!rig.wait_until_ready(&buffer, After::Stream(stream)));
        }
    }
}

pub fn a_blocking_copy_that_returned_counts_as_ready(rig: &mut Rig) {
    let [source, other] = [1, 2].map(|seed| rig.filled(Allocator::Device, seed, MIB));
    last_byte(rig, &source);
    let mut byte = 0;
    for allocator in rig.allocators().into_iter().rev() {
        let buffer = rig.filled(allocator, 3, MIB);
        // Round 0 finds the buffer new, and round 4 finds that its mark has been taken off.
        rig.readiness = Readiness::new(rig.gpus.clone());
        for round in 0..5 {
            if round == 2 {
                // Enough for the context to be marked.
                (0..100).for_each(|_| _ = rig.wait_until_ready(&buffer, After::BlockingCopies));
            }
            if round == 4 && rig.is_cuda() {
                rig.app.unmark(buffer.address()).unwrap();
            }
            byte += 1;
            rig.app.write(source.address() + MIB - 1, &[byte]).unwrap();
            // This keeps the copy waiting, if the driver lets the call return.
            rig.app.slow_fill(Stream::DEFAULT, other.address(), 1, 0).unwrap();
            match round {
                2 => rig.app.write_plain(buffer.address() + MIB - 1, &[byte]),
                3 => rig.app.write_plain(buffer.address(), &vec![byte; MIB as usize]),
                _ => rig.app.copy_plain(buffer.address(), source.address(), MIB),
            }
            .unwrap();
            let buffer = rig.gpus.classify(buffer.address(), MIB).unwrap();
            rig.wait_until_ready(&buffer, After::BlockingCopies);
            assert_eq!(last_byte(rig, &buffer), byte, "{allocator}, round {round}");
        }
    }
}

/// Whether `deliver` changes the sink's first byte while a kernel spins on it.
fn arrives_in_time(rig: &mut Rig, sink: &Buffer, deliver: impl FnOnce(&mut Rig)) -> bool {
    let old = !pattern(1, 1)[0];
    rig.app.write(sink.address(), &[old]).unwrap();
    rig.app.spin_while(Stream::DEFAULT, sink.address(), old, Duration::from_secs(4)).unwrap();
    assert!(!rig.wait_until_ready(sink, After::Nothing));
    deliver(rig);
    rig.app.finish_spin(Stream::DEFAULT).unwrap()
}

pub fn a_spinning_kernel_gets_its_message(rig: &mut Rig) {
    if rig.name.starts_with("hip") {
        return assert!(rig.app.spin_while(Stream::DEFAULT, 0, 0, Duration::ZERO).is_err());
    }
    let (peer, message) = (rig.peer(), pattern(1, 1000));
    let sink = rig.filled(Allocator::Device, 2, 1000);
    let upload = [(Side::of(&sink, 0), Side::Host(message.as_ptr() as u64), 1000)];
    let mut late = Vec::new();
    for state in ["new", "set up"] {
        if !arrives_in_time(rig, &sink, |rig| rig.copy(&upload)) {
            late.push(format!("host memory, copier {state}"));
        }
        for allocator in rig.exportable() {
            let (address, mut import) = (peer.filled(allocator, 1, 1000), None);
            if !arrives_in_time(rig, &sink, |rig| {
                let from = import.insert(peer.import(rig, address, 1000)).address();
                rig.copy(&[(Side::of(&sink, 0), Side::Device(from), 1000)]);
            }) {
                late.push(format!("opening {allocator}, copier {state}"));
            }
            if state == "set up"
                && !arrives_in_time(rig, &sink, |rig| {
                    drop(import);
                    rig.gpus.forget_all(PEER);
                    rig.tend(2.0);
                    rig.copy(&upload);
                })
            {
                late.push(format!("closing {allocator}"));
            }
        }
        rig.copier.warm_up();
    }
    assert!(late.is_empty(), "the kernel timed out: {late:?}");
    rig.gpus.close_imports();
    assert_eq!(rig.gpus.counts().imports, 0);
}

pub fn setting_up_does_not_wait_for_other_streams(rig: &mut Rig) {
    let [to, from, busy] = [1, 2, 3].map(|seed| rig.filled(Allocator::Device, seed, 1000));
    let stream = rig.app.create_stream().unwrap();
    (0..30).for_each(|_| rig.app.slow_fill(stream, busy.address(), 1, 0).unwrap());
    rig.wait_until_ready(&to, After::BlockingCopies);
    rig.copy(&[(Side::of(&to, 0), Side::of(&from, 0), 1000)]);
    assert!(rig.wait_until_ready(&busy, After::Stream(stream)), "the copy waited for the stream");
    assert_eq!(rig.read(&to), pattern(2, 1000));
}

pub fn the_default_stream_is_waited_for_while_a_blocking_stream_is_captured(rig: &mut Rig) {
    let (buffer, stream) =
        (rig.filled(Allocator::Pool, 1, MIB), rig.app.create_blocking_stream().unwrap());
    for (byte, after) in [(7, After::BlockingCopies), (8, After::Stream(Stream::DEFAULT))] {
        rig.app.slow_fill(Stream::DEFAULT, buffer.address(), MIB, byte).unwrap();
        rig.app.begin_capture(stream).unwrap();
        assert!(rig.wait_until_ready(&buffer, after));
        assert_eq!(last_byte(rig, &buffer), byte);
        rig.app.end_capture(stream).unwrap();
    }
    // Otherwise the default stream stands for the blocking streams too.
    rig.app.slow_fill(stream, buffer.address(), MIB, 9).unwrap();
    assert!(rig.wait_until_ready(&buffer, After::Stream(Stream::DEFAULT)));
    assert_eq!(last_byte(rig, &buffer), 9);
}

pub fn a_context_is_marked_only_in_a_process_that_has_made_no_graph(rig: &mut Rig) {
    if !rig.is_cuda() {
        return assert!(rig.app.alloc(Allocator::Vmm, 1).is_err());
    }
    let (buffer, stream) = (rig.filled(Allocator::Pool, 1, 100), rig.app.create_stream().unwrap());
    let waits_for_kernels_in_the_end = |rig: &mut Rig| {
        (0..300).for_each(|_| _ = rig.wait_until_ready(&buffer, After::BlockingCopies));
        rig.app.keep_busy(Stream::DEFAULT, Duration::from_millis(300)).unwrap();
        rig.wait_until_ready(&buffer, After::BlockingCopies)
    };
    assert!(!waits_for_kernels_in_the_end(rig));
    rig.app.synchronize(Stream::DEFAULT).unwrap();
    rig.app.unmark(buffer.address()).unwrap();
    rig.app.begin_capture(stream).unwrap();
    assert!(waits_for_kernels_in_the_end(rig));
    rig.app.end_capture(stream).unwrap();
}
