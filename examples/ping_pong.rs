//! Two ranks bounce messages of growing size, and rank 0 says how each went.
//!
//! ```text
//! cargo build --release --example ping_pong
//! cargo run --release -- run -n 2 target/release/examples/ping_pong
//! ```

use std::error::Error;
use std::time::Instant;

use nearwire::{Endpoint, from, to};

const ROUNDS: u32 = 200;

fn main() -> Result<(), Box<dyn Error>> {
    let mut endpoint = Endpoint::join()?;
    if endpoint.size() != 2 {
        return Err("this example needs two ranks".into());
    }
    for len in [8, 4 << 10, 64 << 10, 1 << 20] {
        let ping: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        let mut pong = vec![0_u8; len];
        endpoint.barrier()?;
        if endpoint.rank() == 1 {
            for _ in 0..=ROUNDS {
                endpoint.recv(&mut pong, from(0))?;
                endpoint.send(&pong, to(0))?;
            }
            continue;
        }
        let mut round_trip = || {
            endpoint.send(&ping, to(1))?;
            endpoint.recv(&mut pong, from(1))
        };
        // The first trip pays for page faults, so it is not timed.
        let rung = round_trip()?.rung();
        let started = Instant::now();
        for _ in 0..ROUNDS {
            round_trip()?;
        }
        let one_way = started.elapsed() / (2 * ROUNDS);
        assert_eq!(ping, pong);
        println!("{len:>8} bytes by {:<12} {one_way:.1?} each way", rung.name());
    }
    Ok(())
}
