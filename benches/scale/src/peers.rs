//! What connected peers cost: memory, a pair's latency, an idle poll, and the CPU of waiting.
//!
//! There is one job of each size. This process is rank 0 of them all and one partner is rank 1 of
//! them all, so the same pair on the same cores can take turns between the jobs. Every other rank
//! is a process of its own, which takes part in an all-to-all and then waits in a receive.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nearwire::{Endpoint, from, to};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use crate::{print, race, resident};

/// Tells a child its launch and its rank.
const PLACE: &str = "NEARWIRE_SCALE_PLACE";
/// A size for each way in which host messages use shared memory: in the lane, eager through
/// staging, and piped after a match.
const ALL_TO_ALL: [usize; 3] = [8, 4 << 10, 32 << 10];
/// The peers that a rank exchanges with at once.
const WINDOW: usize = 16;
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const FALL_ASLEEP: Duration = Duration::from_millis(100);
const PING_PONG_SAMPLES: usize = 101;
const POLL_SAMPLES: usize = 25;
/// What ends the partner's turn in a job.
const NEXT_JOB: u64 = 1;
const STOP: u64 = 2;

pub fn main(sizes: &[usize]) -> Result<()> {
    let Ok(place) = std::env::var(PLACE) else { return lead(sizes) };
    let (launch, rank) = place.split_once(' ').context("a child was given no rank")?;
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    match rank.parse()? {
        1 => partner(launch, sizes),
        rank => sleeper(&format!("{launch}-{}", sizes[0]), rank, sizes[0]),
    }
}

fn lead(sizes: &[usize]) -> Result<()> {
    ensure!(sizes.is_sorted_by(|a, b| a < b), "give the numbers of ranks in rising order");
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let (launch, cores) = (format!("scale-{}", std::process::id()), sched_getaffinity(None)?);
    let mut children = Children::default();
    children.start(&launch, 1..2, sizes)?;
    let (mut jobs, mut memory) = (Vec::new(), Vec::new());
    for &size in sizes {
        // Children inherit the mask.
        sched_setaffinity(None, &cores)?;
        children.start(&launch, 2..size, &[size])?;
        bind(&cores, 0)?;
        let (mut job, own) = join(&format!("{launch}-{size}"), 0, size)?;
        memory.push((size, total_bytes(&mut job, own)? as f64 / size as f64 / 1024.0));
        jobs.push(job);
    }
    print("memory", "KiB", memory);

    jobs.iter_mut().try_for_each(tell_sleepers)?;
    let asleep_since = Instant::now();
    std::thread::sleep(FALL_ASLEEP);
    let by_size = |times: Vec<f64>, factor: f64| {
        sizes.iter().zip(times).map(move |(size, time)| (*size, time * factor))
    };
    print("pair", "us", by_size(ping_pong(&mut jobs)?, 1e6 / 2.0));
    print("poll", "ns", by_size(race(&mut jobs, POLL_SAMPLES, |job| Ok(job.progress()?))?, 1e9));
    std::thread::sleep(SHORTEST_WAIT.saturating_sub(asleep_since.elapsed()));

    let crowded = jobs.iter_mut().filter(|job| job.size() > 2);
    let shares = crowded.map(|job| Ok((job.size(), greatest_share(job)? * 100.0)));
    print("waiting", "%", shares.collect::<Result<Vec<_>>>()?);
    // Before the jobs close, which every other rank would wake up for.
    drop(children);
    Ok(())
}

/// The seconds of a round trip in each job.
fn ping_pong(jobs: &mut [Endpoint]) -> Result<Vec<f64>> {
    let (mut current, mut turns) = (0, (0..jobs.len()).collect::<Vec<_>>());
    let times = race(&mut turns, PING_PONG_SAMPLES, |&mut turn| {
        if turn != current {
            jobs[std::mem::replace(&mut current, turn)].send(&[NEXT_JOB], to(1))?;
        }
        jobs[turn].send(&[0_u64], to(1))?;
        jobs[turn].recv(&mut [0_u64], from(1))?;
        Ok(())
    })?;
    jobs[current].send(&[STOP], to(1))?;
    Ok(times)
}

fn partner(launch: &str, sizes: &[usize]) -> Result<()> {
    bind(&sched_getaffinity(None)?, 1)?;
    let mut jobs = Vec::new();
    for &size in sizes {
        let (mut job, own) = join(&format!("{launch}-{size}"), 1, size)?;
        own.report(&mut job)?;
        jobs.push(job);
    }
    let (mut turn, mut word) = (0, [0_u64]);
    loop {
        jobs[turn].recv(&mut word, from(0))?;
        match word {
            [NEXT_JOB] => turn = (turn + 1) % jobs.len(),
            [STOP] => return linger(&mut jobs[0]),
            _ => _ = jobs[turn].send(&word, to(0))?,
        }
    }
}

fn sleeper(name: &str, rank: usize, size: usize) -> Result<()> {
    let (mut job, own) = join(name, rank, size)?;
    own.report(&mut job)?;
    job.recv(&mut [0_u8], from(0))?;
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (started, used) = (Instant::now(), cpu()?);
    job.recv(&mut [0_u8], from(0))?;
    job.send(&[(cpu()? - used).div_duration_f64(started.elapsed())], to(0))?;
    linger(&mut job)
}

/// Waits to be killed, or for rank 0 to end.
fn linger(job: &mut Endpoint) -> Result<()> {
    Ok(job.recv(&mut [0_u8], from(0)).map(drop)?)
}

fn tell_sleepers(job: &mut Endpoint) -> Result<()> {
    (2..job.size()).try_for_each(|rank| Ok(job.send(&[0_u8], to(rank)).map(drop)?))
}

/// Wakes the sleepers, and returns the greatest share of a core that one used while it waited.
fn greatest_share(job: &mut Endpoint) -> Result<f64> {
    tell_sleepers(job)?;
    (2..job.size()).try_fold(0.0, |greatest, rank| {
        let mut share = [0.0_f64];
        job.recv(&mut share, from(rank))?;
        Ok(share[0].max(greatest))
    })
}

/// The shared memory that a rank has gained in one job.
struct Gained {
    /// The inode and the new bytes of each file that it has open.
    held: Vec<[u64; 2]>,
    mapped: Vec<u64>,
}

impl Gained {
    fn report(&self, job: &mut Endpoint) -> Result<()> {
        job.send(&self.held, to(0))?;
        Ok(job.send(&self.mapped, to(0)).map(drop)?)
    }
}

/// Joins a job, and takes part in its all-to-alls.
fn join(name: &str, rank: usize, size: usize) -> Result<(Endpoint, Gained)> {
    let (before, mapped_before) = (resident::held()?, resident::mapped()?);
    let mut job = Endpoint::join_job(name, rank, size)?;
    ALL_TO_ALL.into_iter().try_for_each(|len| all_to_all(&mut job, len))?;
    job.barrier()?;
    let earlier = |inode| before.get(&inode).copied().unwrap_or(0);
    let gain = |(inode, bytes): (u64, u64)| [inode, bytes.saturating_sub(earlier(inode))];
    let held = resident::held()?.into_iter().map(gain).collect();
    Ok((
        job,
        Gained { held, mapped: resident::mapped()?.difference(&mapped_before).copied().collect() },
    ))
}

fn all_to_all(job: &mut Endpoint, len: usize) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    let of = |rank: usize| vec![rank as u16; len / 2];
    let (ours, mut theirs) = (of(rank), vec![of(rank); WINDOW]);
    for distances in (1..size).collect::<Vec<_>>().chunks(WINDOW) {
        let source = |distance: usize| (rank + size - distance) % size;
        job.scope(|scope| {
            for (distance, buffer) in distances.iter().zip(&mut theirs) {
                scope.irecv(buffer, from(source(*distance)).tag(len as u64));
                scope.isend(&ours, to((rank + distance) % size).tag(len as u64));
            }
            Ok(())
        })?;
        let mut received = distances.iter().zip(&theirs);
        ensure!(received.all(|(distance, got)| *got == of(source(*distance))), "wrong data");
    }
    Ok(())
}

/// The shared memory of a whole job, with each file counted once.
fn total_bytes(job: &mut Endpoint, own: Gained) -> Result<u64> {
    let mut held: BTreeMap<u64, u64> = own.held.into_iter().map(<(u64, u64)>::from).collect();
    let mut mapped: BTreeSet<u64> = own.mapped.into_iter().collect();
    for rank in 1..job.size() {
        held.extend(job.recv_vec::<[u64; 2]>(from(rank))?.0.into_iter().map(<(u64, u64)>::from));
        mapped.extend(job.recv_vec::<u64>(from(rank))?.0);
    }
    let unseen = mapped.iter().filter(|inode| !held.contains_key(inode)).count();
    ensure!(unseen == 0, "{unseen} shared mappings are of files that no rank has open");
    Ok(held.values().sum())
}

/// Binds this thread to one of `cores`, by its position.
fn bind(cores: &CpuSet, position: usize) -> Result<()> {
    let core = (0..CpuSet::MAX_CPU).filter(|core| cores.is_set(*core)).cycle().nth(position);
    let mut one = CpuSet::new();
    one.set(core.context("this process may run on no core")?);
    Ok(sched_setaffinity(None, &one)?)
}

/// The other ranks, which are killed when this one ends.
#[derive(Default)]
struct Children(Vec<Child>);

impl Children {
    /// They wait for the end of their input, so the first do not take the cores from this loop.
    fn start(&mut self, launch: &str, ranks: Range<usize>, sizes: &[usize]) -> Result<()> {
        let (input, _ends_on_return) = std::io::pipe()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("peers").args(sizes.iter().map(usize::to_string)).stdin(input);
        for rank in ranks {
            self.0.push(command.env(PLACE, format!("{launch} {rank}")).spawn()?);
        }
        Ok(())
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        // One that has ended already cannot be killed, which is as good.
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}
