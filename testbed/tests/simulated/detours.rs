//! Copies within a GPU that other processes keep taking.

use super::*;

#[test]
fn slow_copies_come_to_go_through_the_host_and_keep_their_bytes() {
    let process = start(SimDriver::builder().lateness(100));
    let (mut copier, place) = (Copier::new(process.gpus.clone()), process.gpus.place(0).unwrap());
    let [to, from] = [(); 2].map(|()| process.filled(Allocator::Device, 0, 3 * MIB).address());
    let mut detours_of = |len: u64| {
        let (before, bytes) =
            (copier.routes().detours, Vec::from_iter((0..len).map(|at| (at % 251 + 1) as u8)));
        process.sim.write(from, &bytes).unwrap();
        process.sim.write(to, &vec![0; len as usize + 1]).unwrap();
        push(&mut copier, place, device(to), device(from), len, 1);
        finish(&mut copier, 1).unwrap();
        assert!(
            process.sim.read_vec(to, len as usize).unwrap() == bytes
                && process.holds(to + len, 0, 1)
        );
        copier.routes().detours - before
    };
    assert_eq!(detours_of(8), 0);
    assert!((0..10).any(|_| detours_of(8) == 1));
    let lens = [2, 7, 4098, 32 << 10, 256 << 10, (256 << 10) + 1, MIB + 3, 2 * MIB, 2 * MIB + 1];
    assert_eq!(lens.map(detours_of), [1, 0, 1, 1, 1, 1, 1, 1, 0]);
}
