//! What a group of many ranks costs.
#![allow(unsafe_code, reason = "asks the kernel which pages exist")]

use std::time::{Duration, Instant};

use nearwire_groups::{Collective, Op};

use crate::rig::{KIB, MIB};
use crate::support::Cast;
use crate::team::Team;

/// The bytes of the one group's file that any rank has put pages behind.
fn shared_bytes() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.contains("nearwire-group")).unwrap();
    let mut ends = line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16).unwrap());
    let (start, end) = (ends.next().unwrap(), ends.next().unwrap());
    // SAFETY: it takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut pages = vec![0_u8; (end - start) / page];
    // SAFETY: there is a byte for each page.
    assert_eq!(unsafe { libc::mincore(start as _, end - start, pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|it| *it & 1 != 0).count() * page
}

/// It prints that, and the times of forming and of a short allreduce.
#[test]
#[ignore = "starts 256 processes"]
fn a_group_of_256_shares_2_mib_a_rank_at_most() {
    const SIZE: usize = 256;
    const SUMS: u32 = 200;
    let logs = Cast::new(SIZE).deadline(Duration::from_secs(100)).run(|rank| {
        let mut endpoint = rank.join();
        endpoint.barrier().unwrap();
        let started = Instant::now();
        let mut team = Team::new(endpoint);
        team.run(Collective::barrier()).unwrap();
        let (formed, started) = (started.elapsed(), Instant::now());
        for _ in 0..SUMS {
            team.run(Collective::allreduce(&mut 0_u64, Op::Sum)).unwrap();
        }
        let (sum, at_first) = (started.elapsed() / SUMS, shared_bytes());
        let mut values = vec![1_u32; MIB / 2];
        let calls: [fn(&mut [u32]) -> Collective<'_>; 10] = [
            |it| Collective::broadcast(it, 0),
            |it| Collective::gather(it, 0),
            |it| Collective::scatter(it, 0),
            |it| Collective::allgather(it),
            |it| Collective::alltoall(it),
            |it| Collective::reduce(it, 0, Op::Max),
            |it| Collective::reduce_scatter(it, Op::Max),
            |it| Collective::scan(&mut it[..16 * KIB], Op::Max),
            |it| Collective::exclusive_scan(&mut it[..16 * KIB], Op::Max),
            |it| Collective::allreduce(it, Op::Sum),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            // Away from the root, the buffer of a gather or a scatter is one part.
            let is_part = rank.rank != 0 && matches!(index, 1 | 2);
            let len = values.len() / if is_part { SIZE } else { 1 };
            team.run(call(&mut values[..len])).unwrap();
        }
        assert!(values.iter().all(|it| *it == SIZE as u32));
        if rank.rank == 0 {
            let [at_first, at_last] = [at_first, shared_bytes()].map(|it| it / SIZE);
            eprintln!("formed in {formed:.1?}; an allreduce of 8 bytes in {sum:.1?}");
            eprintln!("bytes a rank: {at_first} at first, {at_last} after long collectives");
            assert!(at_last <= 2 * MIB);
        }
        team.run(Collective::barrier()).unwrap();
    });
    logs.iter().flatten().for_each(|log| print!("{log}"));
}
