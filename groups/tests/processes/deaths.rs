//! Ranks that are killed while work is queued.

use std::thread;
use std::time::{Duration, SystemTime};

use nearwire::ErrorKind;
use nearwire::sim::SimDriver;
use nearwire_groups::ChannelRung;

use crate::rig::{Gpu, KIB, MIB, Rig};
use crate::station::Station;
use crate::support::Cast;
use crate::views::Dice;

on_both_drivers!(a_rank_that_is_killed_frees_every_stream);

pub fn now() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros()
}

/// `KILLS` says how many, and `KILL_SEED` where their seeds start. Each cast prints how many
/// microseconds a survivor's stream took to end after the kill.
fn a_rank_that_is_killed_frees_every_stream(gpu: Gpu) {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let first = number("KILL_SEED", 0);
    for seed in first..first + number("KILLS", 12) {
        let mut dice = Dice::new(seed);
        let (size, rung) = (2 + dice.below(2), ChannelRung::ALL[[0, 0, 1, 2][seed as usize % 4]]);
        let (victim, len) = (dice.below(size), dice.pick(&[8, 100 * KIB, 2 * MIB]));
        let (delay, is_captured) =
            (dice.below(20_000), dice.below(2) == 0 && rung != ChannelRung::Blocking);
        let logs = gpu.cast(Cast::new(size).mortal(victim), |rank| {
            let rig = &match gpu {
                Gpu::Simulated if seed % 3 == 0 => Rig::simulated(rank, SimDriver::builder().mps()),
                _ => gpu.rig(rank),
            };
            let station = Station::on(rig, rung);
            let buffers = [(); 2].map(|()| station.device(len));
            let [up, down] = station.neighbours().map(Some);
            let [source, target] = buffers.each_ref().map(|it| it.all().raw());
            let step = || station.exchange(&[(source, up)], &[(target, down)], station.stream);
            let graph = is_captured.then(|| {
                rig.app.begin_capture(station.stream).unwrap();
                step().unwrap();
                rig.app.finish_graph(station.stream).unwrap()
            });
            rig.meet();
            thread::scope(|threads| {
                if rank.rank == victim {
                    threads.spawn(|| {
                        thread::sleep(Duration::from_micros(delay as u64));
                        rank.post("killed", now().to_string().as_bytes());
                        rank.die();
                    });
                }
                while station.check().is_ok() {
                    for _ in 0..50 {
                        match &graph {
                            Some(graph) => rig.app.replay(graph, station.stream).unwrap(),
                            None => drop(step()),
                        }
                    }
                    // The application's own wait, so that only the library's thread can end it.
                    rig.app.synchronize(station.stream).unwrap();
                }
            });
            let killed: u128 = String::from_utf8(rank.take("killed")).unwrap().parse().unwrap();
            eprintln!("freed after {}", now() - killed);
            let why =
                station.expect_failure(ErrorKind::PeerLost, &format!("rank {victim} has exited"));
            assert_eq!(why.peer(), Some(victim));
        });
        logs.iter().flatten().for_each(|log| print!("{log}"));
    }
}
