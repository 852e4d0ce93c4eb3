//! The examples that use tokio.

#[path = "../../examples/server.rs"]
#[allow(dead_code, reason = "the example's `main`")]
mod server;
#[path = "../../examples/with_tokio.rs"]
mod with_tokio;

use std::fs;
use std::time::Duration;

use nearwire::{Address, Endpoint, MAX_RANKS, from, to};
use rustix::process::{Signal, getpid, kill_process};

use crate::common::*;
use crate::process::{fork, reap};

#[test]
fn the_tokio_example_runs() {
    let cast = Cast::new(2).env("NEARWIRE_JOB", "{job}").env("NEARWIRE_RANK", "{rank}");
    cast.env("NEARWIRE_SIZE", "2").run(|_| with_tokio::main().unwrap());
}

/// A process that leaves in good order, or is killed at one of several points.
fn be_a_client(address: &Address, number: usize) {
    let (mut endpoint, server, _) = server::greet(address).unwrap();
    let long = || vec![0_u8; 4 * MIB];
    match number % 16 {
        0 => return server::ask(&mut endpoint, server, 100_000).unwrap(),
        1 => {
            endpoint.send("no numbers", to(server)).unwrap();
            return assert!(endpoint.recv(&mut [0_u8], from(server)).unwrap().is_empty());
        }
        // With a request announced, then with one partly sent, then with its answer waiting.
        2 => std::mem::forget(endpoint.isend(long(), to(server))),
        3 => {
            std::mem::forget(endpoint.isend(long(), to(server)));
            let _ = endpoint.peek(from(server).timeout(Duration::from_micros(number as u64 % 500)));
        }
        4 => {
            endpoint.send(&vec![0_u8; 100_000], to(server)).unwrap();
            endpoint.peek(from(server)).unwrap();
        }
        // With requests that the server finds only after the death.
        5..10 => (0..8).for_each(|_| _ = endpoint.send(&[0_u8; 4096], to(server)).unwrap()),
        _ => server::ask(&mut endpoint, server, 64).unwrap(),
    }
    kill_process(getpid(), Signal::KILL).unwrap();
}

#[test]
fn the_server_outlives_more_clients_than_it_has_lanes_and_does_not_grow() {
    // Large blocks then go straight back to the system, and cannot hide a leak of small ones.
    let cast = staged_only(2).env("MALLOC_MMAP_THRESHOLD_", "65536").env("NEARWIRE_SPIN", "0");
    let logs = cast.mortal(0).deadline(Duration::from_secs(300)).run(|me| {
        if me.rank == 0 {
            let endpoint = Endpoint::open().unwrap();
            me.publish(endpoint.address());
            return server::serve(endpoint).unwrap();
        }
        let (address, server) = (me.address_of(0), me.pid_of(0).as_raw_nonzero());
        let read = |name| fs::read_to_string(format!("/proc/{server}/{name}")).unwrap();
        let after = |clients: usize| {
            for number in 0..clients {
                let end = reap(fork(|| be_a_client(&address, number)));
                let killed = end.terminating_signal() == Some(Signal::KILL.as_raw());
                assert!(if number % 16 < 2 { end.exit_status() == Some(0) } else { killed });
            }
            // Every task has learnt of its client's end, and only the server's own inbox is mapped.
            until(|| server::greet(&address).unwrap().2 == 1);
            until(|| read("maps").matches("nearwire-inbox").count() == 1);
            let status = read("status");
            let kib = ["RssAnon:", "RssShmem:"].map(|field| {
                let text = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
                text.trim_end_matches("kB").trim().parse::<usize>().unwrap()
            });
            (fs::read_dir(format!("/proc/{server}/fd")).unwrap().count(), kib[0] + kib[1])
        };
        let (early, late) = (after(128), after(MAX_RANKS + 16));
        eprintln!("descriptors and KiB: {early:?}, then {late:?}");
        assert!(late.0 <= early.0 + 2 && late.1 <= early.1 + 768, "{early:?}, then {late:?}");
        me.kill(0);
    });
    print!("{}", logs.unwrap().concat());
}
