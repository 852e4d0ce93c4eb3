//! Chooses a core for each rank.

use std::collections::HashMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// One CPU per rank out of those that we may use, or none if the ranks do not fit.
pub fn choose(ranks: usize) -> Vec<usize> {
    let Ok(set) = sched_getaffinity(None) else {
        return Vec::new();
    };
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu));
    spread(allowed.map(|cpu| (cpu, physical_core(cpu))), ranks)
}

/// A name that the hyperthreads of one core share.
fn physical_core(cpu: usize) -> String {
    fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        .unwrap_or_else(|_| cpu.to_string())
}

/// Takes one thread of every core before the second thread of any.
fn spread(cpus: impl Iterator<Item = (usize, String)>, ranks: usize) -> Vec<usize> {
    let mut threads_seen = HashMap::new();
    let mut order: Vec<_> = cpus
        .map(|(cpu, core)| (*threads_seen.entry(core).and_modify(|n| *n += 1).or_insert(0), cpu))
        .collect();
    order.sort_unstable();
    order.get(..ranks).unwrap_or_default().iter().map(|&(_, cpu)| cpu).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_come_before_their_siblings() {
        let cpus = || [1, 2, 3, 4, 5].into_iter().map(|cpu| (cpu, (cpu / 2).to_string()));
        assert_eq!(spread(cpus(), 3), [1, 2, 4]);
        assert_eq!(spread(cpus(), 5), [1, 2, 4, 3, 5]);
        assert!(spread(cpus(), 6).is_empty());
    }
}
