//! Shares the CPUs out among the ranks.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// Each rank's CPUs out of those that we may use, or nothing if the ranks do not fit.
pub fn choose(ranks: usize, one_cpu: bool) -> Vec<Vec<usize>> {
    let Ok(set) = sched_getaffinity(None) else {
        return Vec::new();
    };
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu));
    let cores = cores(allowed.map(|cpu| {
        let core = topology(cpu, "thread_siblings_list").unwrap_or(cpu);
        (topology(cpu, "physical_package_id").unwrap_or(0), core, cpu)
    }));
    if one_cpu || ranks > cores.len() { one_each(&cores, ranks) } else { shares(&cores, ranks) }
}

/// The first number in one of the kernel's files about a CPU.
fn topology(cpu: usize, file: &str) -> Option<usize> {
    let text =
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The CPUs of each physical core, socket by socket, from `(socket, core, cpu)`.
fn cores(cpus: impl Iterator<Item = (usize, usize, usize)>) -> Vec<Vec<usize>> {
    let mut cpus: Vec<_> = cpus.collect();
    cpus.sort_unstable();
    let cores = cpus.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1));
    cores.map(|threads| threads.iter().map(|&(_, _, cpu)| cpu).collect()).collect()
}

/// A run of whole cores for each rank, with none left over.
fn shares(cores: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    let start = |rank| rank * cores.len() / ranks;
    (0..ranks).map(|rank| cores[start(rank)..start(rank + 1)].concat()).collect()
}

/// Takes one thread of every core before the second thread of any.
fn one_each(cores: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = cores.iter().flat_map(|core| core.iter().enumerate()).collect();
    order.sort_unstable();
    order.get(..ranks).unwrap_or_default().iter().map(|&(_, &cpu)| vec![cpu]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_come_before_their_siblings() {
        let cores = cores((1..=5).map(|cpu| (0, cpu / 2, cpu)));
        assert_eq!(one_each(&cores, 3), [[1], [2], [4]]);
        assert_eq!(one_each(&cores, 5), [[1], [2], [4], [3], [5]]);
        assert!(one_each(&cores, 6).is_empty());
    }

    #[test]
    fn shares_are_whole_cores_of_one_socket() {
        // 64 cores of two threads, numbered in turns between two sockets.
        let cores = cores((0..128).map(|cpu| (cpu % 2, cpu % 64, cpu)));
        for (socket, mut share) in shares(&cores, 2).into_iter().enumerate() {
            share.sort_unstable();
            assert_eq!(share, (socket..128).step_by(2).collect::<Vec<_>>());
        }
        let sizes: Vec<_> = shares(&cores, 3).iter().map(Vec::len).collect();
        assert_eq!(sizes, [42, 42, 44]);
    }
}
