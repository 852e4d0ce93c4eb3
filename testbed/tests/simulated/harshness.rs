//! The simulator must punish what a real driver punishes, or tests on it prove nothing.

use std::thread;
use std::time::{Duration, Instant};

use nearwire_ipc::driver::CaptureMode;
use nearwire_ipc::{Driver, Kind, Stream};
use nearwire_testbed::sim::Call;

use super::*;

#[test]
fn the_kernel_and_the_cpu_cannot_touch_device_memory() {
    let process = start(SimDriver::builder());
    for &allocator in Allocator::ALL {
        let address = process.filled(allocator, 1, 100).address() as *mut libc::c_void;
        let on_host = matches!(allocator, Allocator::Pinned | Allocator::Managed);
        let mut byte = 0u8;
        let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        let remote = libc::iovec { iov_base: address, iov_len: 1 };
        // SAFETY: the local byte is ours, and the kernel checks the other.
        let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
        assert_eq!(read == 1, on_host, "{allocator}");
        assert!(on_host || io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT));

        let mut status = 0;
        // SAFETY: the child makes only system calls and the read that is meant to kill it.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                libc::_exit(address.cast::<u8>().read_volatile().into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(libc::WIFSIGNALED(status), !on_host, "{allocator}");
    }
}

#[test]
fn a_stale_mapping_reads_old_bytes_until_it_is_closed() {
    let [exporter, importer] = two();
    let (place, empty) = (importer.gpus.place(0).unwrap(), exporter.sim.free_memory().unwrap());
    let old = exporter.filled(Allocator::Device, 1, MIB);
    let stale = importer.import(&exporter, &old, place).unwrap().address();
    App::free(&*exporter.sim, old.address()).unwrap();
    let new = exporter.filled(Allocator::Device, 2, MIB);
    assert_eq!(new.address(), old.address());
    assert!(importer.holds(stale, 1, MIB));
    assert_eq!(exporter.sim.free_memory().unwrap(), empty - 2 * MIB);

    let fresh = importer.import(&exporter, &new, place).unwrap();
    assert!(importer.holds(fresh.address(), 2, MIB));
    assert_eq!(importer.sim.live().opens, 2);
    importer.gpus.close_retired();
    assert_eq!(exporter.sim.free_memory().unwrap(), empty - MIB);
}

#[test]
fn copies_finish_late_and_dropping_the_copier_waits_for_them() {
    let process = start(SimDriver::builder().lateness(50));
    let [to, from] = [1, 2].map(|byte| process.filled(Allocator::Device, byte, 100));
    let mut copier = Copier::new(process.gpus.clone());
    push(&mut copier, to.place().unwrap(), device(to.address()), device(from.address()), 100, 1);
    copier.flush();
    assert!((0..40).all(|_| copier.poll().is_none()) && process.holds(to.address(), 1, 100));
    drop(copier);
    assert!(process.holds(to.address(), 2, 100));
    assert_eq!(process.sim.live(), Default::default());
}

#[test]
fn a_blocking_write_lands_late_until_the_library_asks_otherwise() {
    let process = start(SimDriver::builder());
    let mut readiness = Readiness::new(process.gpus.clone());
    for (allocator, takes_mark) in [(Allocator::Device, true), (Allocator::Pool, false)] {
        let address = process.filled(allocator, 1, 100).address();
        for byte in 2..5 {
            process.sim.write_plain(address, &[byte; 100]).unwrap();
            let is_late = byte == 2 || !takes_mark;
            assert_eq!(process.holds(address, byte - 1, 100), is_late);
            let buffer = process.gpus.classify(address, 100).unwrap();
            let asked = process.sim.calls(Call::QueryStream);
            assert_eq!(wait_until_ready(&mut readiness, &buffer), Ok(is_late));
            assert_eq!(process.sim.calls(Call::QueryStream) > asked, is_late);
            assert!(process.holds(address, byte, 100));
        }
    }
}

#[test]
fn careless_calls_spoil_a_capture() {
    let sim = SimDriver::builder().build();
    let [plain, other] = [(); 2].map(|()| App::create_stream(&*sim).unwrap());
    let blocking = App::create_blocking_stream(&*sim).unwrap();
    for (captured, asked, mode, spoils) in [
        (plain, other, CaptureMode(0), true),
        (plain, other, CaptureMode::RELAXED, false),
        (plain, plain, CaptureMode::RELAXED, true),
        (plain, Stream::DEFAULT, CaptureMode::RELAXED, false),
        (blocking, Stream::DEFAULT, CaptureMode::RELAXED, true),
    ] {
        sim.begin_capture(captured).unwrap();
        sim.exchange_capture_mode(mode);
        assert_eq!(sim.is_idle(asked).is_err(), spoils);
        assert_eq!(sim.end_capture(captured).is_err(), spoils);
    }
}

#[test]
fn a_close_waits_for_running_kernels_and_holds_up_copies() {
    const KERNEL: Duration = Duration::from_millis(500);
    let [exporter, importer] = two();
    let [to, from] = [1, 2].map(|byte| importer.filled(Allocator::Device, byte, 100));
    let place = to.place().unwrap();
    importer.import(&exporter, &exporter.filled(Allocator::Device, 1, 100), place).unwrap();
    let (mut copier, start) = (Copier::new(importer.gpus.clone()), Instant::now());
    importer.sim.keep_busy(App::create_stream(&*importer.sim).unwrap(), KERNEL).unwrap();
    thread::scope(|threads| {
        threads.spawn(|| importer.gpus.close_imports());
        let mut longest = Duration::ZERO;
        while importer.sim.live().opens > 0 {
            let began = Instant::now();
            push(&mut copier, place, device(to.address()), device(from.address()), 100, 1);
            copier.flush();
            while copier.poll().is_none() {}
            longest = longest.max(began.elapsed());
            thread::sleep(Duration::from_millis(20));
        }
        assert!(start.elapsed() >= KERNEL && longest > KERNEL / 10, "{longest:?}");
    });
}

#[test]
fn a_query_that_meets_a_free_is_a_misuse() {
    let process = start(SimDriver::builder().free_time(Duration::from_millis(300)));
    let address = process.filled(Allocator::Device, 1, 100).address();
    thread::scope(|threads| {
        threads.spawn(|| App::free(&*process.sim, address).unwrap());
        while process.gpus.classify_device(address, 1).is_ok() {}
    });
    assert_eq!(process.sim.live().misuses, 1);
}

#[test]
fn a_driver_that_starts_later_is_served() {
    let process = start(SimDriver::builder().uninitialised());
    assert_eq!(process.gpus.classify(4096, 8).unwrap().kind(), Kind::Host);
    assert_eq!(process.gpus.place(0).unwrap_err().code(), Some(3));
    assert_eq!(process.filled(Allocator::Device, 1, 8).kind(), Kind::Device);

    let calls = process.sim.total_calls();
    let managed = process.filled(Allocator::Managed, 1, 8);
    process.gpus.classify(managed.address(), 0).unwrap();
    assert!(process.gpus.export(&managed).is_err());
    assert_eq!((process.sim.total_calls(), process.sim.calls(Call::ExportLegacy)), (calls + 1, 0));
}
