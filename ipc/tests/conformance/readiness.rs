//! Ordering after the application's own work.

use std::time::Duration;

use nearwire_ipc::app::Allocator;
use nearwire_ipc::{Buffer, Copier, Side, Stream};

use crate::rig::{MIB, Rig, pattern};

/// Returns whether there was anything to wait for.
fn wait_until_ready(rig: &mut Rig, buffer: &Buffer, stream: Option<Stream>) -> bool {
    let ready = rig.copier.prepare(buffer, stream, 99).unwrap();
    if !ready {
        assert_eq!(rig.next(), (99, Ok(())));
    }
    !ready
}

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
            wait_until_ready(rig, &buffer, Some(stream));
            assert_eq!(last_byte(rig, &buffer), byte, "{allocator}");
            assert!(!wait_until_ready(rig, &buffer, Some(stream)));
        }
    }
}

pub fn a_blocking_copy_that_returned_counts_as_ready(rig: &mut Rig) {
    let [source, other] = [1, 2].map(|seed| rig.filled(Allocator::Device, seed, MIB));
    last_byte(rig, &source);
    let mut byte = 0;
    for allocator in rig.allocators().into_iter().rev() {
        let buffer = rig.filled(allocator, 3, MIB);
        // Round 0 finds the copier new, and the others find it settled.
        rig.copier = Copier::new(rig.gpus.clone());
        for round in 0..4 {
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
            wait_until_ready(rig, &buffer, None);
            assert_eq!(last_byte(rig, &buffer), byte, "{allocator}, round {round}");
        }
    }
}

pub fn a_spinning_kernel_gets_its_message(rig: &mut Rig) {
    if rig.name.starts_with("hip") {
        return assert!(rig.app.spin_while(0, 0, Duration::ZERO).is_err());
    }
    let peer = rig.peer();
    let (message, sink) = (pattern(1, 1000), rig.filled(Allocator::Device, 2, 1000));
    let mut sources = vec![None];
    sources.extend(
        rig.exportable().into_iter().map(|allocator| Some(peer.filled(allocator, 1, 1000))),
    );
    // First with nothing set up, then with the copy kernel loaded.
    for _ in 0..2 {
        for source in &sources {
            rig.app.write(sink.address(), &[!message[0]]).unwrap();
            rig.app.spin_while(sink.address(), !message[0], Duration::from_secs(5)).unwrap();
            wait_until_ready(rig, &sink, None);
            let import = source.map(|address| peer.import(rig, address, 1000));
            let from = import.as_ref().map_or(Side::Host(message.as_ptr() as u64), |import| {
                Side::Device(import.address())
            });
            rig.copy(&[(Side::of(&sink, 0), from, 1000)]);
            assert!(
                rig.app.finish_spin().unwrap(),
                "the kernel timed out on {source:x?} of {sources:x?}"
            );
        }
        rig.copy(&[(Side::of(&sink, 500), Side::of(&sink, 0), 100)]);
    }
}
