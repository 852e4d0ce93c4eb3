//! Checksummed records from several senders, between threads and between processes.
//!
//! It needs only shared memory and futexes, so it also runs under qemu-user.
#![allow(unsafe_code, reason = "views a mapping, sleeps on a futex in it, and forks")]

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{panic, thread};

use nearwire_shm::{Armed, Layout, Mailbox, Mapped, Memory, Polled, Sleep, Wake};

const RECORDS: u64 = 20_000;
/// A sleeper that has not been woken by now has been forgotten.
const PATIENCE: libc::timespec = libc::timespec { tv_sec: 60, tv_nsec: 0 };
/// A child must not be forked while another test's thread holds a lock.
static ALONE: Mutex<()> = Mutex::new(());

/// Counts the times that a party has been woken.
struct Bell(Mapped);

impl Wake for Bell {
    fn wake(&self, _: Sleep) {
        let mut count = 0;
        while let Err(found) = self.0.compare_exchange(0, count, count + 1, SeqCst, SeqCst) {
            count = found;
        }
        // SAFETY: the word is mapped, and waking reads nothing else.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAKE, 1) };
    }
}

/// The inboxes of the receiver, which is party 0, and of its senders. They are never unmapped.
#[derive(Clone, Copy)]
struct Shared {
    memory: Mapped,
    layout: Layout,
}

impl Shared {
    fn new(senders: usize) -> Self {
        let layout = Layout::mailbox(senders + 1).unwrap();
        let (len, flags) =
            (layout.lanes * (layout.bytes() + 128), libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks an unused address.
        let base = unsafe {
            libc::mmap(ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        assert_ne!(base, libc::MAP_FAILED);
        // SAFETY: it is mapped for good, and reached only through this view.
        Self { memory: unsafe { Mapped::new(NonNull::new(base.cast()).unwrap(), len) }, layout }
    }

    fn inbox(&self, party: usize) -> Mapped {
        self.memory.slice(party * self.layout.bytes(), self.layout.bytes())
    }

    fn bell(&self, party: usize) -> Mapped {
        self.memory.slice(self.layout.lanes * self.layout.bytes() + party * 128, 8)
    }

    fn mailbox(&self, party: usize, peers: impl IntoIterator<Item = usize>) -> Mailbox<Mapped> {
        let mut mailbox = Mailbox::new(self.inbox(party), self.layout);
        for peer in peers {
            mailbox.attach(peer, party, self.inbox(peer), Arc::new(Bell(self.bell(peer))), false);
        }
        mailbox
    }

    fn sleep(&self, party: usize, mailbox: &mut Mailbox<Mapped>) {
        let (bell, limit) = (self.bell(party), PATIENCE);
        let count = bell.load(0, SeqCst) as u32;
        if mailbox.arm(Sleep::Futex) == Armed::Sleep {
            // SAFETY: the word is mapped, and the limit outlives the call.
            let slept = unsafe {
                libc::syscall(libc::SYS_futex, bell.as_ptr(), libc::FUTEX_WAIT, count, &limit)
            };
            let timed_out = std::io::Error::last_os_error().raw_os_error() == Some(libc::ETIMEDOUT);
            assert!(slept == 0 || !timed_out, "party {party} was never woken");
        }
    }

    fn send(&self, party: usize) {
        let mut mailbox = self.mailbox(party, [0]);
        for number in 0..RECORDS {
            // A pause lets the receiver fall asleep.
            if number.is_multiple_of(1000) {
                thread::sleep(Duration::from_millis(2));
            }
            let body = body(party, number);
            let head = [number, checksum(&body)].map(u64::to_le_bytes).concat();
            while mailbox.send(0, number as u8, &head, &body).is_err() {
                self.sleep(party, &mut mailbox);
                assert!(matches!(mailbox.poll(), Polled::Empty));
            }
        }
    }

    fn receive(&self) {
        let mut mailbox = self.mailbox(0, 1..self.layout.lanes);
        let (mut next, mut staged) = (vec![0; self.layout.lanes], 0);
        while next[1..].iter().any(|number| *number < RECORDS) {
            let record = match mailbox.poll() {
                Polled::Record(record) => record,
                Polled::Empty => {
                    self.sleep(0, &mut mailbox);
                    continue;
                }
                other => panic!("{other:?}"),
            };
            let (number, mut head, mut bytes) =
                (next[record.lane], [0; 16], vec![0; record.body.len()]);
            record.head.read(0, &mut head);
            record.body.read(0, &mut bytes);
            mailbox.release(&record);
            assert_eq!(head[..], [number, checksum(&bytes)].map(u64::to_le_bytes).concat());
            assert_eq!((record.kind, bytes.len()), (number as u8, length(number)));
            next[record.lane] += 1;
            staged += u64::from(record.staged);
        }
        assert!(
            staged != 0 && self.bell(0).load(0, SeqCst) != 0,
            "nothing was staged, or nobody slept"
        );
    }
}

/// One slot, several, and staging buffers.
fn length(number: u64) -> usize {
    (number * 7919 % [41, 41, 41, 900, 41, 41, 9000][number as usize % 7]) as usize
}

fn body(party: usize, number: u64) -> Vec<u8> {
    (0..length(number)).map(|at| (at * 31 + number as usize * 7 + party) as u8).collect()
}

fn checksum(bytes: &[u8]) -> u64 {
    bytes.iter().fold(1, |sum: u64, byte| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

#[test]
fn three_threads_send_to_one_that_sleeps() {
    let (_alone, shared) = (ALONE.lock(), Shared::new(3));
    thread::scope(|threads| {
        for party in 1..=3 {
            threads.spawn(move || shared.send(party));
        }
        shared.receive();
    });
}

#[test]
fn two_processes_send_to_one_that_sleeps() {
    let (_alone, shared) = (ALONE.lock(), Shared::new(2));
    // SAFETY: the C library's allocator works after a fork, and the child needs no other lock.
    let children = [1, 2].map(|party| match unsafe { libc::fork() } {
        0 => {
            let failed = panic::catch_unwind(|| shared.send(party)).is_err();
            // SAFETY: it ends the child without running the test harness's exit code.
            unsafe { libc::_exit(failed.into()) }
        }
        pid => pid,
    });
    assert!(children.iter().all(|pid| *pid > 0));
    shared.receive();
    for pid in children {
        let mut status = -1;
        // SAFETY: `status` is a place for the answer.
        assert_eq!((unsafe { libc::waitpid(pid, &mut status, 0) }, status), (pid, 0));
    }
}
