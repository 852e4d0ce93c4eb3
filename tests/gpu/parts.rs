//! Messages whose parts are in GPU memory.

use nearwire::{from, to};

use crate::buf::{Mem, Part};
use crate::rig::{Gpu, KIB};

fn parts_may_be_of_every_kind_and_wait_for_a_busy_stream(gpu: Gpu) {
    const LEN: usize = 300 * KIB;
    gpu.ranks(2, |rig| {
        let (mut endpoint, stream) = (rig.open(&[]), rig.app.create_stream().unwrap());
        let bufs = Mem::ALL.map(|mem| rig.alloc(mem, LEN));
        // Each kind but plain host memory is the late one once, and each meets every other.
        for late in 0..bufs.len() {
            let mut parts = bufs.each_ref().map(|buf| buf.all());
            let is_late = |at| at == late && Mem::ALL[at] != Mem::Host;
            let seed = |at| (late * parts.len() + at) as u64;
            let seeds: Vec<_> = (0..parts.len()).map(seed).collect();
            if rig.rank == 0 {
                parts.iter().zip(seeds).for_each(|(part, seed)| part.fill(seed));
                let mut raws = parts.map(|part| part.raw());
                rig.meet();
                if is_late(late) {
                    rig.app.slow_fill(stream, parts[late].address, LEN as u64, 7).unwrap();
                    raws[late] = parts[late].after(stream);
                }
                let mut send = endpoint.isend_parts(b"first".to_vec(), raws.to_vec(), to(1));
                endpoint.wait(&mut send).unwrap();
                continue;
            }
            parts.rotate_left(late);
            parts.iter().for_each(|part| part.blank());
            rig.meet();
            let message = endpoint.probe(from(0)).unwrap();
            let mut first = endpoint.read_part(&message, 0, vec![0_u8; 5]);
            endpoint.wait(&mut first).unwrap();
            assert_eq!(first.into_buffer().unwrap(), b"first");
            let read =
                |(part, number): (&Part, _)| endpoint.read_part(&message, number, part.raw());
            let mut reads: Vec<_> = parts.iter().zip(1..).map(read).collect();
            assert!(endpoint.wait_all(&mut reads, None).unwrap());
            endpoint.consume(message).unwrap();
            for (at, part) in parts.iter().enumerate() {
                if is_late(at) { part.check_bytes(&vec![7; LEN]) } else { part.check(seeds[at]) }
            }
        }
    });
}

on_both_drivers!(parts_may_be_of_every_kind_and_wait_for_a_busy_stream);
