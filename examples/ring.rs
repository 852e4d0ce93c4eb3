//! Heat spreads round a ring. Each rank has a stretch of it, and swaps halos with its two
//! neighbours while it works on the cells that need none.
//!
//! ```text
//! cargo build --release --example ring
//! cargo run --release -- run -n 4 target/release/examples/ring
//! ```

use nearwire::{Endpoint, from, to};

const CELLS: usize = 16;
const STEPS: usize = 1000;
const HEAT: f64 = 1000.0;

// With two ranks both neighbours are the same one, so the tags tell the halos apart.
const LEFTWARD: u64 = 0;
const RIGHTWARD: u64 = 1;
const TOTAL: u64 = 2;

fn blend(left: f64, cell: f64, right: f64) -> f64 {
    (left + 2.0 * cell + right) / 4.0
}

fn main() -> nearwire::Result<()> {
    let mut endpoint = Endpoint::join()?;
    let (rank, size) = (endpoint.rank(), endpoint.size());
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let (mut cells, mut next) = ([0.0; CELLS], [0.0; CELLS]);
    if rank == 0 {
        cells[0] = HEAT;
    }

    for _ in 0..STEPS {
        let (mut left_halo, mut right_halo) = ([0.0], [0.0]);
        // The scope returns once all four are complete, and only then can the halos be read.
        endpoint.scope(|scope| {
            scope.irecv(&mut left_halo, from(left).tag(RIGHTWARD));
            scope.irecv(&mut right_halo, from(right).tag(LEFTWARD));
            scope.isend(&cells[..1], to(left).tag(LEFTWARD));
            scope.isend(&cells[CELLS - 1..], to(right).tag(RIGHTWARD));
            for (cell, around) in next[1..].iter_mut().zip(cells.windows(3)) {
                *cell = blend(around[0], around[1], around[2]);
            }
            Ok(())
        })?;
        next[0] = blend(left_halo[0], cells[0], cells[1]);
        next[CELLS - 1] = blend(cells[CELLS - 2], cells[CELLS - 1], right_halo[0]);
        cells = next;
    }

    endpoint.send(&[cells.iter().sum::<f64>()], to(0).tag(TOTAL))?;
    if rank == 0 {
        let mut total = 0.0;
        for peer in 0..size {
            let mut heat = [0.0_f64];
            endpoint.recv(&mut heat, from(peer).tag(TOTAL))?;
            println!("rank {peer} holds {:.1}", heat[0]);
            total += heat[0];
        }
        assert!((total - HEAT).abs() < 1e-6, "heat was lost: {total} is left");
    }
    Ok(())
}
