//! The simulator must punish what a real driver punishes, or tests on it prove nothing.

use nearwire_ipc::Kind;
use nearwire_ipc::sim::Call;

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
fn a_stale_mapping_reads_old_bytes_until_its_successor_closes_it() {
    let [exporter, importer] = two();
    let (place, empty) = (importer.gpus.place(0).unwrap(), exporter.sim.free_memory().unwrap());
    let old = exporter.filled(Allocator::Device, 1, MIB);
    let stale = importer.import(&exporter, &old, place).unwrap().address();
    exporter.sim.free(old.address()).unwrap();
    let new = exporter.filled(Allocator::Device, 2, MIB);
    assert_eq!(new.address(), old.address());
    assert!(importer.holds(stale, 1, MIB));
    assert_eq!(exporter.sim.free_memory().unwrap(), empty - 2 * MIB);

    let fresh = importer.import(&exporter, &new, place).unwrap();
    assert!(importer.holds(fresh.address(), 2, MIB));
    assert_eq!((fresh.address(), importer.sim.live().opens), (stale, 1));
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
    let buffer = process.filled(Allocator::Pool, 1, 100);
    let mut copier = Copier::new(process.gpus.clone());
    process.sim.write_plain(buffer.address(), &[2; 100]).unwrap();
    assert!(process.holds(buffer.address(), 1, 100));
    assert_eq!(copier.prepare(&buffer, None, 0), Ok(false));
    finish(&mut copier, 1).unwrap();
    assert!(process.holds(buffer.address(), 2, 100));

    assert_eq!(copier.prepare(&buffer, None, 0), Ok(true));
    let calls = process.sim.total_calls();
    process.sim.write_plain(buffer.address(), &[3; 100]).unwrap();
    assert_eq!(copier.prepare(&buffer, None, 0), Ok(true));
    assert!(process.holds(buffer.address(), 3, 100) && process.sim.total_calls() == calls);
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
