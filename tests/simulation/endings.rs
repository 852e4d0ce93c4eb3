//! Device copies that are in flight when a connection or a context ends.
#![allow(unsafe_code, reason = "GPU memory is given by its address")]

use std::time::Duration;

use nearwire::sim::{Allocator, Fault, GpuRuntime, Rank, SimDriver, Simulation};
use nearwire::{ErrorKind, RawBuffer, from, to};

const LEN: usize = 64;

fn buffer(rank: &Rank, allocator: Allocator) -> (u64, RawBuffer) {
    let address = rank.gpu().alloc(allocator, LEN as u64).unwrap();
    // SAFETY: it is never freed, and is touched only once its operation has ended.
    (address, unsafe { RawBuffer::new(address as _, LEN) })
}

#[test]
fn a_receiver_that_disconnects_keeps_its_buffer_until_a_push_has_landed() {
    let simulation = Simulation::new(2).gpus(|_| SimDriver::builder().lateness(40));
    let run = simulation.check(0..100, |rank| {
        let mut endpoint = rank.join().unwrap();
        if rank.index() == 1 {
            // Managed memory cannot be exported, so its owner pushes.
            return drop(endpoint.send(&buffer(rank, Allocator::Managed).1, to(0)));
        }
        let (address, raw) = buffer(rank, Allocator::Device);
        let mut request = endpoint.irecv(raw, from(1));
        endpoint.wait_for(&mut request, Duration::from_micros(rank.random(0..100)));
        endpoint.disconnect(1).unwrap();
        drop(endpoint.wait(&mut request));
        rank.gpu().write(address, &[7; LEN]).unwrap();
        rank.sleep(Duration::from_secs(1));
        assert_eq!(rank.gpu().read_vec(address, LEN).unwrap(), [7; LEN]);
    });
    run.unwrap();
}

#[test]
fn a_sleeping_rank_soon_learns_that_its_copy_kernel_has_failed() {
    let mut failures = 0;
    for after in 0..80 {
        let fault = Fault::FailDriverCall { after, code: 700 };
        let outcome = Simulation::new(1).fault(0, fault, 0..0).run(0, |rank| {
            let pairs = [(); 8].map(|()| [(); 2].map(|()| buffer(rank, Allocator::Device).1));
            let mut endpoint = rank.join().unwrap();
            let mut requests = Vec::new();
            for [source, target] in pairs {
                requests.extend([endpoint.isend(source, to(0)), endpoint.irecv(target, from(0))]);
            }
            // One more call, for the fault to strike while the kernel runs.
            endpoint.progress().unwrap();
            requests.push(endpoint.irecv(pairs[0][1].slice(0..0).unwrap(), from(0).tag(1)));
            requests.push(endpoint.isend(pairs[0][0], to(0).tag(1)));
            let results: Vec<_> = requests.iter_mut().map(|it| endpoint.wait(it)).collect();
            results.iter().any(|it| it.as_ref().is_err_and(|it| it.kind() == ErrorKind::Driver))
        });
        let outcome = outcome.unwrap();
        assert!(outcome.elapsed < Duration::from_millis(100), "{after}: {outcome:?}");
        failures += usize::from(outcome.results[0] == Some(true));
    }
    assert!(failures > 0);
}
