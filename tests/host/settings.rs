//! Limits choose the rung and never cost a message, and nothing is printed unless asked for.

use nearwire::{Rung, Why, from, to};

use crate::common::*;

#[test]
fn every_extreme_of_every_limit_still_delivers_in_order() {
    let lens = [0, 1, 40, 41, 1024, 1025, 4097, 16 * KIB + 1, 64 * KIB, 64 * KIB + 1, MIB + 1];
    let cases = [
        "eager_limit=0",
        "eager_limit=1",
        "eager_limit=unlimited",
        "unexpected_limit=0",
        "unexpected_limit=1",
        "unexpected_limit=unlimited",
        "kernel_copy_min=0 eager_limit=0",
        "kernel_copy_min=unlimited",
        "kernel_copy_push=off",
        "spin=0",
        "spin=unlimited join_timeout=unlimited",
        "rungs=staged",
        "rungs=staged eager_limit=0 unexpected_limit=0 spin=0",
        "rungs=-inline eager_limit=unlimited",
        "gpu_ipc_limit=0 gpu_bounce_min=0 gpu_cache_entries=0 gpu_cache_bytes=0",
    ];
    ranks(2, |me| {
        let sides = cases.iter().flat_map(|case| [[*case, *case], [*case, ""]]);
        for (round, case) in sides.enumerate() {
            let chosen = case[me.rank].split(' ').filter_map(|pair| pair.split_once('='));
            let builder = me.builder().job(&format!("{}-{round}", me.job), me.rank, 2);
            let builder = chosen.fold(builder, |builder, (name, value)| builder.set(name, value));
            let mut endpoint = builder.open().unwrap();
            eprintln!("{case:?}");
            for peer in [me.other(), me.rank] {
                let messages = || (0..).zip(lens.repeat(3));
                let mut sends: Vec<_> = messages()
                    .map(|(tag, len)| endpoint.isend(pattern(tag, len), to(peer).tag(tag)))
                    .collect();
                messages().for_each(|(tag, len)| _ = expect(&mut endpoint, from(peer), tag, len));
                sends.iter_mut().for_each(|send| _ = endpoint.wait(send).unwrap());
            }
        }
    });
}

#[test]
fn limits_count_payload_bytes() {
    let cast = Cast::new(2).env("NEARWIRE_EAGER_LIMIT", "100");
    cast.env("NEARWIRE_KERNEL_COPY_MIN", " 4 kib").run(|me| {
        let mut endpoint = me.join();
        let rungs = [100, 101, 4095, 4096].map(|len| swap(&mut endpoint, me.other(), len));
        assert_eq!(rungs, [Rung::Inline, Rung::Staged, Rung::Staged, Rung::KernelCopy]);
    });
}

#[test]
fn a_rung_that_one_rank_switches_off_is_off_for_the_pair() {
    ranks(2, |me| {
        let rungs = ["all", "-Kernel-Copy"][me.rank];
        let mut endpoint = me.builder().set("rungs", rungs).open().unwrap();
        let mut sent = endpoint.isend(pattern(1, MIB), to(me.other()).tag(1));
        let received = expect(&mut endpoint, from(me.other()), 1, MIB);
        for status in [received, endpoint.wait(&mut sent).unwrap()] {
            assert_eq!(status.rung(), Rung::Staged);
            assert!(status.passed_over().any(|it| it == (Rung::KernelCopy, Why::SwitchedOff)));
        }
        assert_eq!(endpoint.counters().unwrap().refused(), 0);
    });
}

#[test]
fn the_builder_wins_over_the_environment() {
    Cast::new(2).env("NEARWIRE_RUNGS", "staged").run(|me| {
        let mut endpoint = me.builder().set("NEARWIRE_RUNGS", "all").open().unwrap();
        swap_every_way(&mut endpoint, me.other());
    });
}

#[test]
fn stats_are_one_line_for_each_rank() {
    let cast = Cast::new(2).env("NEARWIRE_STATS", "Yes");
    let Some(logs) = cast.run(|me| swap_every_way(&mut me.join(), me.other())) else { return };
    let rungs = "inline=1 kernel-copy=1 staged=2";
    for (rank, log) in logs.iter().enumerate() {
        let counts = format!("sent 4 messages {rungs}; received 4 {rungs}; refusals 0");
        assert_eq!(*log, format!("nearwire: rank {rank} {counts}\n"));
    }
}

#[test]
fn nothing_is_printed_unless_asked_for() {
    let logs = Cast::new(2).mortal(1).run(|me| {
        rustix::stdio::dup2_stdout(std::io::stderr()).unwrap();
        let mut endpoint = me.join();
        swap_every_way(&mut endpoint, me.other());
        if me.rank == 1 {
            me.die();
        }
        endpoint.recv(&mut [0_u8], from(1)).unwrap_err();
    });
    assert!(logs.iter().flatten().all(String::is_empty), "{logs:?}");
}
