//! What the kit promises its users.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use nearwire::sim::{Allocator, FailureKind, Fault, GpuRuntime, Rank, Simulation};
use nearwire::{ErrorKind, RawBuffer, Rung, from, from_any, to};

const LARGE: usize = 1 << 20;

/// Rank 0 returns who was first to reach it.
fn race(rank: &Rank) -> usize {
    let mut endpoint = rank.join().unwrap();
    endpoint.barrier().unwrap();
    if rank.index() != 0 {
        return endpoint.send(b"here", to(0)).unwrap().peer();
    }
    [(); 2].map(|()| endpoint.recv(&mut [0_u8; 4], from_any()).unwrap().peer())[0]
}

#[test]
fn seeds_differ_and_each_replays() {
    let run = |seed| Simulation::new(3).run(seed, race).unwrap();
    let outcomes: Vec<_> = (0..40).map(run).collect();
    let winners: HashSet<_> = outcomes.iter().map(|it| it.results[0]).collect();
    assert_eq!(winners, [Some(1), Some(2)].into());
    assert_eq!(outcomes, (0..40).map(run).collect::<Vec<_>>());
}

#[test]
fn the_launch_is_the_simulated_job() {
    let place = |rank: &Rank| {
        let link = rank.builder().launch().open_link().unwrap();
        (link.rank(), link.size())
    };
    assert_eq!(Simulation::new(2).run(0, place).unwrap().results, [Some((0, 2)), Some((1, 2))]);
}

#[test]
fn a_panic_is_reported_with_a_seed_that_replays_it() {
    let code = |rank: &Rank| assert_ne!(race(rank), 2, "the wrong order");
    let failure = Simulation::new(3).check(0..100, code).unwrap_err();
    assert_eq!(failure.kind(), FailureKind::Panic);
    assert!(failure.to_string().contains("rank 0 panicked"), "{failure}");
    assert_eq!(Simulation::new(3).run(failure.seed(), code), Err(failure));
}

#[test]
fn a_panic_beside_pending_transfers_keeps_its_text() {
    let failure = Simulation::new(2).run(0, |rank| {
        let (data, mut room) = (vec![1_u8; LARGE], vec![0_u8; LARGE]);
        rank.join().unwrap().scope(|scope| {
            scope.isend(&data, to(1 - rank.index()));
            let receive = scope.irecv(&mut room, from(1 - rank.index()));
            scope.test(receive);
            assert_eq!(rank.index(), 0, "out of luck");
            Ok(())
        })
    });
    assert!(failure.unwrap_err().to_string().contains("out of luck"));
}

#[test]
fn a_deadlock_is_reported() {
    let failure = Simulation::new(2).check(7..8, |rank| {
        rank.join().unwrap().send(&vec![0_u8; LARGE], to(1 - rank.index())).unwrap();
    });
    let text = "the simulation failed with seed 7: deadlock: nothing woke ranks 0, 1 for 100s; \
                rank 0 is in a send to rank 1 (tag 0); rank 1 is in a send to rank 0 (tag 0)";
    assert_eq!(failure.unwrap_err().to_string(), text);
}

#[test]
fn a_deadlock_names_the_calls_that_are_pending_and_no_others() {
    let failure = Simulation::new(3).check(0..1, |rank| {
        let mut link = rank.builder().launch().open_link().unwrap();
        link.wait((rank.index() == 1).then_some(Duration::from_millis(1))).unwrap();
        rank.sleep(Duration::MAX);
    });
    let (text, end) =
        (failure.unwrap_err().to_string(), "rank 0 is in Link::wait; rank 2 is in Link::wait");
    assert!(text.ends_with(&format!("nothing woke ranks 0, 1, 2 for 100s; {end}")), "{text}");
}

#[test]
fn endless_polling_is_reported() {
    let failure = Simulation::new(1).step_limit(1000).check(0..1, |rank| {
        let mut endpoint = rank.join().unwrap();
        while endpoint.try_peek(from(0)).unwrap().is_none() {}
    });
    assert_eq!(failure.unwrap_err().kind(), FailureKind::Livelock);
}

#[test]
fn a_fault_that_no_seed_reaches_fails_the_check() {
    let code = |rank: &Rank| rank.sleep(Duration::from_millis(1));
    let steps = Simulation::new(2).run(0, code).unwrap().steps[1];
    let check = |late| {
        let stop = Fault::Stop(Duration::from_millis(1));
        Simulation::new(2).fault(1, stop, 0..1).fault(1, stop, late).check(0..50, code)
    };
    assert_eq!(check(steps - 1..steps + 3), Ok(()), "one seed in four reaches it");
    let failure = check(1000..2000).unwrap_err();
    assert_eq!(failure.kind(), FailureKind::Untested);
    let text = format!(
        "Stop(1ms) strike rank 1 in its steps 1000..2000, for it took at most {steps} steps"
    );
    assert!(failure.to_string().contains(&text), "{failure}");
}

#[test]
fn a_timeout_takes_simulated_time() {
    let outcome = Simulation::new(1).run(0, |rank| {
        let wanted = from_any().timeout(Duration::from_secs(30));
        rank.join().unwrap().recv(&mut [0_u8], wanted).unwrap_err().kind()
    });
    let outcome = outcome.unwrap();
    assert_eq!((outcome.results[0], outcome.elapsed.as_secs()), (Some(ErrorKind::TimedOut), 30));
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    for (size, seed) in (1..8).flat_map(|size| (0..10).map(move |seed| (size, seed))) {
        let entered = Cell::new(0);
        let stop = Fault::Stop(Duration::from_millis(70));
        let outcome = Simulation::new(size).fault(size / 2, stop, 0..30).run(seed, |rank| {
            let mut endpoint = rank.join().unwrap();
            for round in 1..=3 {
                rank.sleep(Duration::from_micros(rank.random(0..100)));
                entered.set(entered.get() + 1);
                endpoint.barrier().unwrap();
                assert!(entered.get() >= round * size);
            }
        });
        assert_eq!(outcome.unwrap().results, vec![Some(()); size]);
    }
}

#[test]
fn a_lost_rank_fails_every_barrier_that_it_missed() {
    for seed in 0..200 {
        let outcome = Simulation::new(5).fault(3, Fault::Kill, 0..100).run(seed, |rank| {
            let mut endpoint = rank.join().ok()?;
            std::iter::repeat_with(|| endpoint.barrier()).find_map(Result::err).map(|it| it.kind())
        });
        let kinds: Vec<_> = outcome.unwrap().results.into_iter().flatten().collect();
        assert_eq!(kinds.len(), 4);
        assert!(kinds.iter().flatten().all(|kind| *kind == ErrorKind::PeerLost), "{kinds:?}");
    }
}

#[test]
fn a_rank_killed_at_any_step_runs_no_further_and_is_freed() {
    let mut losses = 0;
    for (victim, step) in (0..2).flat_map(|victim| (0..60).map(move |step| (victim, step))) {
        let (token, finished) = (Rc::new(()), RefCell::new([None; 2]));
        let outcome = Simulation::new(2).fault(victim, Fault::Kill, step..step).run(step, |rank| {
            let (_held, mut data) = (Rc::clone(&token), vec![0_u8; LARGE]);
            let Ok(mut endpoint) = rank.join() else { return };
            let result = match rank.index() {
                0 => endpoint.send(&data, to(1)),
                _ => endpoint.scope(|scope| scope.recv(&mut data, from(0))),
            };
            finished.borrow_mut()[rank.index()] = Some((result.is_ok(), rank.now()));
        });
        let (elapsed, finished) = (outcome.unwrap().elapsed, finished.into_inner());
        assert!(finished.iter().flatten().all(|(_, at)| *at <= elapsed));
        assert_eq!(Rc::strong_count(&token), 1);
        losses += usize::from(matches!(finished[1 - victim], Some((false, _))));
    }
    assert!(losses > 0);
}

#[test]
fn faults_take_effect() {
    let send = |fault| {
        let simulation = Simulation::new(2).fault(0, fault, 0..0).fault(1, fault, 0..0);
        let outcome = simulation.run(0, |rank| {
            let (mut endpoint, mut data) = (rank.join().unwrap(), vec![0_u8; LARGE]);
            let result = match rank.index() {
                0 => endpoint.send(&data, to(1)),
                _ => endpoint.recv(&mut data, from(0)),
            };
            (result.map(|it| it.rung()).map_err(|it| it.kind()), rank.now().as_secs())
        });
        outcome.unwrap().results[1].unwrap()
    };
    assert_eq!(send(Fault::Stop(Duration::from_secs(9))), (Ok(Rung::KernelCopy), 9));
    assert_eq!(send(Fault::DenyKernelCopyAfter(0)), (Ok(Rung::Staged), 0));
    assert_eq!(send(Fault::ExhaustMemoryAfter(0)), (Err(ErrorKind::System), 0));
}

#[test]
#[allow(unsafe_code, reason = "GPU memory is given by its address")]
fn a_program_uses_the_simulated_gpu_as_it_would_the_runtime() {
    let run = Simulation::new(1).check(0..5, |rank| {
        let (gpu, mut endpoint) = (rank.gpu(), rank.join().unwrap());
        assert!(gpu.select(0).is_ok() && gpu.select(9).is_err());
        let (address, host) = (gpu.alloc(Allocator::Device, 64).unwrap(), [0_u8; 64]);
        let stream = gpu.fill_later(address, 64, 7).unwrap();
        // SAFETY: the allocation and the stream outlive the send, and `host` is only asked about.
        let (device, host) = unsafe {
            let device = RawBuffer::new(address as _, 64).after_stream(stream);
            (device, RawBuffer::new(host.as_ptr().cast(), 64))
        };
        assert_eq!([device, host].map(|it| endpoint.is_host_memory(it).unwrap()), [false, true]);
        let mut send = endpoint.isend(device, to(0));
        assert_eq!(endpoint.recv_vec::<u8>(from(0)).unwrap().0, [7; 64]);
        endpoint.wait(&mut send).unwrap();
        gpu.free(address).unwrap();
        assert_eq!(gpu.read_vec(address, 64).unwrap_err().kind(), ErrorKind::BadBuffer);
    });
    run.unwrap();
}
