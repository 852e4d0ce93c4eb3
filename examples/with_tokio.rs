//! Two ranks on tokio. Rank 0 has several tasks ask for sums at once, and rank 1 answers them
//! between the ticks of a clock, all on one thread.
//!
//! ```text
//! cargo build --release --example with_tokio
//! cargo run --release -- run -n 2 target/release/examples/with_tokio
//! ```

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use nearwire::{Endpoint, SharedEndpoint, from, to};

const TASKS: u64 = 8;

pub(crate) fn main() -> Result<(), Box<dyn Error>> {
    let endpoint = Arc::new(Endpoint::join()?.into_shared());
    if endpoint.size() != 2 {
        return Err("this example needs two ranks".into());
    }
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
        if endpoint.rank() == 0 {
            let tasks = (0..TASKS).map(|task| tokio::spawn(ask(Arc::clone(&endpoint), task)));
            for task in tasks.collect::<Vec<_>>() {
                task.await??;
            }
        } else {
            answer(&endpoint).await?;
        }
        Ok(endpoint.barrier_async().await?)
    })
}

async fn ask(endpoint: Arc<SharedEndpoint>, task: u64) -> nearwire::Result<()> {
    tokio::time::sleep(Duration::from_millis(5 * task)).await;
    let numbers: Vec<u64> = (0..10 << (2 * task)).collect();
    // A future owns its buffer, and gives it back whatever the result.
    let (sent, numbers) = endpoint.send_async(numbers, to(1).tag(task)).await;
    let rung = sent?.rung();
    let (received, sum) = endpoint.recv_async(vec![0_u64], from(1).tag(task)).await;
    received?;
    assert_eq!(sum[0], numbers.iter().sum());
    println!("{:>7} numbers went by {rung}, and add up to {}", numbers.len(), sum[0]);
    Ok(())
}

async fn answer(endpoint: &SharedEndpoint) -> nearwire::Result<()> {
    let (mut answered, mut ticks) = (0, 0);
    while answered < TASKS {
        // Each tick drops the receive, as `select!` would. No message is lost by that.
        let receive = endpoint.recv_vec_async::<u64>(from(0));
        let Ok(received) = tokio::time::timeout(Duration::from_millis(2), receive).await else {
            ticks += 1;
            continue;
        };
        let (numbers, status) = received?;
        let sum = vec![numbers.iter().sum::<u64>()];
        endpoint.send_async(sum, to(0).tag(status.tag())).await.0?;
        answered += 1;
    }
    println!("the clock ticked {ticks} times meanwhile");
    Ok(())
}
