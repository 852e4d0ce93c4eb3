//! Checks, and ways to keep ranks in step, that several topics use.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use nearwire::link::{Event, Link};
use nearwire::{Address, Endpoint, Error, ErrorKind, Match, Result, Rung, Status, from, to};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{PidfdFlags, Signal, pidfd_open};

pub use crate::support::{Cast, Rank, assert_pattern, block_on, pattern, ranks};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// A timeout that is meant to run out.
pub const BRIEF: Duration = Duration::from_millis(30);
/// A timeout that is not.
pub const AMPLE: Duration = Duration::from_secs(60);

/// A length for each way between two processes: in the lane, eagerly staged, staged after the
/// match, and through the kernel.
pub const WAYS: [(usize, Rung); 4] = [
    (200, Rung::Inline),
    (9 * KIB + 1, Rung::Staged),
    (100 * KIB + 3, Rung::Staged),
    (MIB + 5, Rung::KernelCopy),
];

/// Runs two ranks once for each rung that a large host buffer can take.
pub fn on_each_large_rung(body: impl Fn(&Rank, Rung) + Sync) {
    ranks(1, |process| {
        let report = panic::take_hook();
        // The other thread would wait for the one that has failed.
        panic::set_hook(Box::new(move |info| {
            report(info);
            std::process::exit(101)
        }));
        thread::scope(|threads| {
            for rank in 0..2 {
                let (job, board, body) = (process.job.clone(), process.board.clone(), &body);
                threads.spawn(move || body(&Rank { rank, size: 2, job, board }, Rung::Local));
            }
        });
    });
    ranks(2, |me| body(me, Rung::KernelCopy));
    staged_only(2).run(|me| body(me, Rung::Staged));
}

pub fn staged_only(size: usize) -> Cast {
    Cast::new(size).env("NEARWIRE_RUNGS", "-kernel-copy")
}

/// Checks an error's kind, and that its text has each of `words`.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}

/// Sends the pattern that has `tag` as its seed.
#[track_caller]
pub fn give(endpoint: &mut Endpoint, peer: usize, tag: u64, len: usize) -> Status {
    endpoint.send(&pattern(tag, len), to(peer).tag(tag)).unwrap()
}

/// Receives what [`give`] sends, which must have this tag and length and touch no other byte.
#[track_caller]
pub fn expect(endpoint: &mut Endpoint, wanted: Match, tag: u64, len: usize) -> Status {
    let mut bytes = vec![0xee_u8; len + 16];
    let status = endpoint.recv(&mut bytes, wanted).unwrap();
    assert_eq!((status.tag(), status.len()), (tag, len));
    assert_pattern(&bytes[..len], tag);
    assert_eq!(bytes[len..], [0xee; 16]);
    status
}

/// Sends and receives one message at once, and returns the rung of the one received.
#[track_caller]
pub fn swap(endpoint: &mut Endpoint, peer: usize, len: usize) -> Rung {
    let tag = len as u64;
    let mut sent = endpoint.isend(pattern(tag, len), to(peer).tag(tag));
    let rung = expect(endpoint, from(peer).tag(tag), tag, len).rung();
    endpoint.wait(&mut sent).unwrap();
    rung
}

#[track_caller]
pub fn swap_every_way(endpoint: &mut Endpoint, peer: usize) {
    for (len, rung) in WAYS {
        assert_eq!(swap(endpoint, peer, len), rung, "{len} bytes");
    }
}

/// The link's next event.
pub fn event(link: &mut Link) -> Event {
    loop {
        if let Some(event) = link.wait(None).unwrap() {
            return event;
        }
    }
}

/// The link's next event, which must be a record: its sender, label and bytes.
#[track_caller]
pub fn record(link: &mut Link) -> (usize, u64, Vec<u8>) {
    match event(link) {
        Event::Record { peer, label, .. } => (peer, label, link.payload().to_vec()),
        other => panic!("{other:?} is not a record"),
    }
}

pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The lines of this process's memory map that are the library's shared memory.
pub fn shared_mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("memfd:nearwire")).map(str::to_owned).collect()
}

/// The folders in `/proc` of this process's threads that work in the background.
pub fn background_threads() -> Vec<PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let is_ours = |name: String| name.trim() == "nearwire-work";
    tasks.filter(|task| fs::read_to_string(task.join("comm")).is_ok_and(is_ours)).collect()
}

/// Checks that the background thread sleeps through half a second, but for its looks at its peers.
#[track_caller]
pub fn assert_background_sleeps() {
    until(|| background_threads().len() == 1);
    let task = background_threads().remove(0);
    let spent = || {
        let (status, stat) = (task.join("status"), task.join("stat"));
        let (status, stat) =
            (fs::read_to_string(status).unwrap(), fs::read_to_string(stat).unwrap());
        let switches = status.lines().filter_map(|line| line.split_once("ctxt_switches:"));
        let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        let number = |text: &str| text.trim().parse::<u64>().unwrap();
        (switches.map(|(_, it)| number(it)).sum::<u64>(), ticks.map(number).sum::<u64>())
    };
    thread::sleep(BRIEF);
    let (before, started) = (spent(), Instant::now());
    thread::sleep(Duration::from_millis(500));
    let (after, hundredths) = (spent(), started.elapsed().as_millis() as u64 / 10);
    let (switches, ticks) = (after.0 - before.0, after.1 - before.1);
    assert!(switches <= 2 * hundredths && ticks <= 5, "{switches} switches, {ticks} ticks of CPU");
}

pub fn until(mut done: impl FnMut() -> bool) {
    while !done() {
        thread::sleep(Duration::from_micros(200));
    }
}

impl Rank {
    /// The other rank of two.
    pub fn other(&self) -> usize {
        1 - self.rank
    }

    pub fn link(&self) -> Link {
        self.builder().open_link().unwrap()
    }

    pub fn tell(&self, news: &str) {
        self.post(news, &[]);
    }

    /// Waits, outside the library, until every rank has come here.
    pub fn meet(&self, place: &str) {
        self.tell(&format!("{place}-{}", self.rank));
        (0..self.size).for_each(|rank| drop(self.take(&format!("{place}-{rank}"))));
    }

    /// Keeps an endpoint moving until `news` is told.
    pub fn serve_until(&self, endpoint: &mut Endpoint, news: &str) {
        until(|| {
            endpoint.progress().unwrap();
            self.is_posted(news)
        });
    }

    pub fn publish(&self, address: Address) {
        self.post(&format!("address-{}", self.rank), address.as_bytes());
    }

    pub fn address_of(&self, rank: usize) -> Address {
        Address::from_bytes(&self.take(&format!("address-{rank}"))).unwrap()
    }

    /// Stops a rank, and returns once all of its threads stand still.
    pub fn stop(&self, rank: usize) {
        self.signal(rank, Signal::STOP);
        let tasks = format!("/proc/{}/task", self.pid_of(rank).as_raw_nonzero());
        until(|| {
            fs::read_dir(&tasks).unwrap().all(|task| {
                let stat = fs::read_to_string(task.unwrap().path().join("stat"));
                stat.is_ok_and(|stat| stat.contains(") T "))
            })
        });
    }

    pub fn resume(&self, rank: usize) {
        self.signal(rank, Signal::CONT);
    }

    pub fn await_exit(&self, rank: usize) {
        match pidfd_open(self.pid_of(rank), PidfdFlags::empty()) {
            Ok(fd) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], None)).unwrap();
            }
            Err(error) => assert!(matches!(error, Errno::SRCH | Errno::NOENT), "{error}"),
        }
    }

    pub fn kill(&self, rank: usize) {
        self.signal(rank, Signal::KILL);
        self.await_exit(rank);
    }

    /// Stays outside the library until another rank kills this one.
    pub fn await_death(&self) -> ! {
        loop {
            thread::park();
        }
    }
}
