//! What the models share.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nearwire_shm::model::loom::model::Builder;
use nearwire_shm::model::{self, Message, Rank, Region};
use nearwire_shm::{Layout, Memory};

pub use nearwire_shm::model::loom::thread::spawn;

/// No bound on preemptions.
pub const ALL: Option<usize> = None;

/// Bodies that take one slot, two slots, and a staging buffer of the tiny layout.
pub const SHORT: usize = 8;
pub const LONG: usize = 64;
pub const STAGED: usize = 72;

/// Checks a model with at most `bound` preemptions, unless `LOOM_MAX_PREEMPTIONS` says otherwise.
pub fn explore(bound: Option<usize>, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(bound);
    builder.max_branches = 4000;
    let started = Instant::now();
    let count = model::check_with(&builder, model);
    let bound = builder.preemption_bound.map_or("any".into(), |bound| bound.to_string());
    println!(
        "{count} interleavings, {bound} preemptions, {:.2} s",
        started.elapsed().as_secs_f64()
    );
}

/// [`explore`] for a model that says how it ended. Exactly the `expected` ends must come about,
/// so that it cannot pass by never reaching the race that it is about.
pub fn explore_ends<T: Ord + Debug + Send + 'static>(
    bound: Option<usize>,
    expected: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    let ends = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = Arc::clone(&ends);
    explore(bound, move || {
        let end = model();
        seen.lock().unwrap().insert(end);
    });
    assert_eq!(*ends.lock().unwrap(), expected.into_iter().collect());
}

/// The body of record number `kind`.
pub fn body(kind: u8, len: usize) -> Vec<u8> {
    (0..len).map(|at| (kind + 1).wrapping_mul(37) ^ at as u8).collect()
}

pub fn record(lane: usize, kind: u8, len: usize) -> Message {
    Message { lane, kind, head: Vec::new(), body: body(kind, len) }
}

/// Sends to rank 0.
pub fn send(sender: &mut Rank, kind: u8, len: usize) {
    sender.send(0, kind, &body(kind, len)).unwrap();
}

/// Passes one record to rank 0 before any thread has been spawned.
pub fn pass(sender: &mut Rank, receiver: &mut Rank, len: usize) {
    send(sender, 99, len);
    assert_eq!(receiver.receive().body, body(99, len));
}

/// Polls until nothing more is found, and takes what has been received.
pub fn drain(rank: &mut Rank) -> Vec<Message> {
    while rank.poll() {}
    rank.received.drain(..).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Off,
    Warm,
    Hot,
}

/// A receiver, rank 0, and a sender whose lane is watched in the given way.
pub fn pair(lane: Lane) -> [Rank; 2] {
    let [mut receiver, mut sender] = [(); 2].map(|()| Rank::new(Layout::tiny(2).unwrap()));
    let (inbox, waker) = (sender.inbox.clone(), sender.futex.clone());
    receiver.mailbox.attach(1, 0, inbox, waker, lane != Lane::Warm);
    sender.attach(0, &receiver, 1);
    if lane != Lane::Off {
        pass(&mut sender, &mut receiver, SHORT);
    }
    // A new lane is visited once without a ring, which would hide a lost one.
    assert_eq!([drain(&mut receiver), drain(&mut sender)], [[], []]);
    [receiver, sender]
}

/// Ranks whose new lanes have had their one visit.
pub fn quiet_ranks<const N: usize>() -> [Rank; N] {
    let mut ranks = model::ranks();
    ranks.iter_mut().for_each(|rank| assert_eq!(drain(rank), []));
    ranks
}

/// A caller's buffer, with one line for each chunk.
#[derive(Clone, Debug)]
pub struct Buffer(Region);

impl Buffer {
    pub fn new(chunks: u8) -> Self {
        Self(Region::sparse(64 * usize::from(chunks), 0, chunks.into()))
    }

    pub fn get(&self, chunk: u8) -> u8 {
        let mut byte = [0];
        self.0.read(64 * usize::from(chunk) + 8, &mut byte);
        byte[0]
    }

    pub fn set(&self, chunk: u8, byte: u8) {
        self.0.write(64 * usize::from(chunk) + 8, &[byte]);
    }
}
