//! A random job: its settings, its GPUs, its messages and its faults.

use std::fmt::Debug;
use std::time::Duration;

use nearwire::sim::{Allocator, Fault, Outcome, PeerAccess, Rank, SimDriver, Simulation};
use nearwire::{Builder, ErrorKind};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

pub const LONGEST: usize = 5 << 20;

#[derive(Clone, Debug)]
pub struct Plan<M = Message> {
    pub seed: u64,
    pub ranks: Vec<RankPlan>,
    pub peer_access: PeerAccess,
    pub messages: Vec<M>,
    /// A rank, and the step at which the fault strikes.
    pub faults: Vec<(usize, Fault, u64)>,
}

#[derive(Clone, Debug)]
pub struct RankPlan {
    pub settings: Vec<(&'static str, String)>,
    pub gpu: u8,
    pub lateness: u32,
    /// The receives that it keeps posted for each source and tag.
    pub window: usize,
    /// How long it stays away before it receives, in microseconds.
    pub delay: u64,
    /// Whether its endpoint is a `SharedEndpoint`.
    pub shared: bool,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub source: usize,
    pub target: usize,
    pub tag: u64,
    pub len: usize,
    pub synchronous: bool,
    /// Whether its receive has only half the room.
    pub cramped: bool,
    /// Of the send, then of the receive. `None` is plain host memory.
    pub memory: [Option<Allocator>; 2],
    /// Likewise, whether host memory is from the shared heap.
    pub in_heap: [bool; 2],
    /// Likewise, in microseconds.
    pub timeouts: [Option<u64>; 2],
}

impl<M> Plan<M> {
    pub fn simulation(&self) -> Simulation {
        let simulation = Simulation::new(self.ranks.len()).patience(Duration::from_secs(2));
        let simulation = simulation.set("join_timeout", "1s").gpus(|rank| {
            let RankPlan { gpu, lateness, .. } = self.ranks[rank];
            let driver = SimDriver::builder().visible(&[gpu, 1 - gpu]);
            driver.lateness(lateness).peer_access(self.peer_access)
        });
        self.faults
            .iter()
            .fold(simulation, |it, &(rank, fault, step)| it.fault(rank, fault, step..step))
    }

    pub fn builder(&self, rank: &Rank) -> Builder {
        let builder = rank.builder().job("plan", rank.index(), rank.size());
        let settings = self.ranks[rank.index()].settings.iter();
        settings.fold(builder, |it, (name, value)| it.set(name, value))
    }

    /// Whether one of these ranks is to suffer such a fault.
    fn has_fault(&self, ranks: &[usize], such: impl Fn(Fault) -> bool) -> bool {
        self.faults.iter().any(|(rank, fault, _)| ranks.contains(rank) && such(*fault))
    }

    /// What a process sees or sends after its own death has been noticed counts for nothing.
    pub fn is_dying(&self, rank: usize) -> bool {
        self.has_fault(&[rank], |it| matches!(it, Fault::Die(_)))
    }

    /// Whether a fault of one of these ranks can cause such an error.
    pub fn explains(&self, ranks: &[usize], kind: ErrorKind) -> bool {
        self.has_fault(ranks, |fault| match fault {
            Fault::Kill | Fault::Die(_) => kind == ErrorKind::PeerLost,
            Fault::FailDriverCall { .. } => kind == ErrorKind::Driver,
            Fault::ExhaustMemoryAfter(_) => kind == ErrorKind::System,
            _ => false,
        })
    }

    pub fn has_death(&self) -> bool {
        self.faults.iter().any(|(_, fault, _)| matches!(fault, Fault::Kill | Fault::Die(_)))
    }

    /// A sleeper looks around every 50 ms, which would hide a lost wake-up.
    pub fn check_wake_ups(&self, outcome: &Outcome<()>) {
        if !self.has_death() && !self.faults.iter().any(|it| matches!(it.1, Fault::Stop(_))) {
            assert!(outcome.longest_lull < Duration::from_millis(40), "a wake-up was lost");
        }
    }
}

fn settings() -> impl Strategy<Value = Vec<(&'static str, String)>> {
    let one = |name, values: &'static [&str]| {
        weighted(0.4, select(values).prop_map(move |value| (name, value.to_owned()))).boxed()
    };
    let rungs =
        vec!["-inline", "-local", "-shared-heap", "-kernel-copy", "-gpu-ipc", "-gpu-bounce"];
    let all = vec![
        weighted(0.3, subsequence(rungs, 1..=6).prop_map(|off| ("rungs", off.join(",")))).boxed(),
        one("eager_limit", &["0", "1", "100", "5000", "64k", "1g"]),
        one("unexpected_limit", &["0", "1", "1k", "100k"]),
        one("kernel_copy_min", &["0", "1", "5000", "1g"]),
        one("kernel_copy_push", &["off"]),
        one("gpu_ipc_limit", &["0", "100", "64k"]),
        one("gpu_bounce_min", &["0", "1", "10k"]),
        one("gpu_cache", &["off"]),
        one("gpu_cache_entries", &["0", "1", "2"]),
        one("gpu_cache_bytes", &["0", "1", "3m"]),
        one("spin", &["0", "200us"]),
    ];
    all.prop_map(|all| all.into_iter().flatten().collect())
}

fn rank() -> impl Strategy<Value = RankPlan> {
    let (gpu, delay) = (select(&[0_u8, 0, 0, 1][..]), select(&[0, 0, 300, 5000][..]));
    (settings(), gpu, 0..5_u32, 1..7_usize, delay, any::<bool>()).prop_map(
        |(settings, gpu, lateness, window, delay, shared)| RankPlan {
            settings,
            gpu,
            lateness,
            window,
            delay,
            shared,
        },
    )
}

pub fn message(size: usize, on_gpu: f64, hasty: f64) -> impl Strategy<Value = Message> {
    let edge = (select(&[64, 1024, 4096, 16 << 10, 64 << 10, 256 << 10][..]), 0..3_usize);
    let len = prop_oneof![
        5 => 0..3_usize,
        20 => 0..2000_usize,
        10 => edge.prop_map(|(edge, past)| edge + past - 1),
        15 => 0..70_000_usize,
        8 => 0..600_000_usize,
        1 => 0..LONGEST,
    ];
    let memory = || weighted(on_gpu, select(Allocator::ALL));
    let timeout = || weighted(hasty, prop_oneof![0..40_u64, 0..1000_u64]);
    let flags = (
        prop::bool::weighted(0.2),
        prop::bool::weighted(0.05),
        [prop::bool::weighted(0.25), prop::bool::weighted(0.25)],
    );
    (0..size, 0..size, 0..2_u64, len, flags, [memory(), memory()], [timeout(), timeout()]).prop_map(
        |(source, target, tag, len, (synchronous, cramped, in_heap), memory, timeouts)| Message {
            in_heap,
            source,
            target,
            tag,
            len,
            synchronous,
            cramped,
            memory,
            timeouts,
        },
    )
}

fn fault() -> impl Strategy<Value = Fault> {
    let code = select(&[1, 2, 801, 999, 700][..]);
    prop_oneof![
        2 => Just(Fault::Kill),
        2 => (0..40_u64).prop_map(Fault::Die),
        2 => select(&[200, 3000, 120_000][..]).prop_map(|us| Fault::Stop(Duration::from_micros(us))),
        1 => (0..4_u64).prop_map(Fault::DenyKernelCopyAfter),
        1 => (0..3_u64).prop_map(|it| Fault::ExhaustMemoryAfter(it / 2)),
        5 => (0..60_u64, code).prop_map(|(after, code)| Fault::FailDriverCall { after, code }),
    ]
}

/// Plans with up to this many faults.
pub fn plans<M: Debug, S: Strategy<Value = M>>(
    most_faults: usize,
    message: fn(usize, f64, f64) -> S,
) -> impl Strategy<Value = Plan<M>> {
    let access = [PeerAccess::Works, PeerAccess::Works, PeerAccess::Absent, PeerAccess::Broken];
    (2..4_usize, select(&[0.001, 0.6, 0.95][..]), select(&[0.001, 0.3][..])).prop_flat_map(
        move |(size, on_gpu, hasty)| {
            let step = prop_oneof![1 => Just(0), 2 => 0..40_u64, 2 => 0..300_u64];
            let faults = vec((0..size, fault(), step), 0..=most_faults);
            let messages = vec(message(size, on_gpu, hasty), 1..30);
            (any::<u64>().no_shrink(), vec(rank(), size), select(access.to_vec()), messages, faults)
                .prop_map(|(seed, ranks, peer_access, messages, faults)| Plan {
                    seed,
                    ranks,
                    peer_access,
                    messages,
                    faults,
                })
        },
    )
}
