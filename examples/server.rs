//! A server for clients that come, die and return. It sends each request back reversed.
//!
//! ```text
//! cargo run --release --example server             # prints its address
//! cargo run --release --example server ADDRESS     # a client; kill it whenever you like
//! ```

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use nearwire::{Address, Endpoint, ErrorKind, SharedEndpoint, from, from_any, to};

/// Greetings have a space of their own, so that no client's task takes one for a request.
const GREETINGS: u32 = 1;

fn main() -> Result<(), Box<dyn Error>> {
    let Some(address) = std::env::args().nth(1) else {
        let endpoint = Endpoint::open()?;
        println!("{}", endpoint.address());
        return serve(endpoint);
    };
    let (mut endpoint, server, clients) = greet(&address.parse()?)?;
    println!("the server has {clients} clients");
    loop {
        ask(&mut endpoint, server, 8 << 20)?;
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Gives each client that greets it a task, for ever.
pub(crate) fn serve(endpoint: Endpoint) -> Result<(), Box<dyn Error>> {
    let endpoint = Arc::new(endpoint.into_shared());
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        loop {
            let greeting = endpoint.recv_async(Vec::<u8>::new(), from_any().space(GREETINGS));
            match greeting.await.0 {
                Ok(status) => drop(tokio::spawn(attend(Arc::clone(&endpoint), status.peer()))),
                Err(error) => eprintln!("{error}"),
            }
        }
    })
}

/// A receive that names its peer is how a server learns that the peer has gone.
async fn attend(endpoint: Arc<SharedEndpoint>, client: usize) {
    println!("client {client} has come");
    // Each client's task holds one share, and the loop that accepts them another.
    let mut answer = vec![Arc::strong_count(&endpoint) as u64 - 1];
    loop {
        // If the client is gone, the next receive says so.
        let _ = endpoint.send_async(answer, to(client)).await;
        answer = loop {
            match endpoint.recv_vec_async(from(client)).await {
                Ok((request, _)) => break request,
                // Without a status it failed on no message, so none of this client's is left.
                Err(error) if error.kind() == ErrorKind::PeerLost && error.status().is_none() => {
                    return println!("client {client} has gone");
                }
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    // It is no list of numbers, and waits for a receive that takes it.
                    let _ = endpoint.recv_async(Vec::<u8>::new(), from(client)).await;
                    break Vec::new();
                }
                Err(error) => {
                    println!("{error}");
                    let _ = endpoint.disconnect(client);
                }
            }
        };
        answer.reverse();
    }
}

/// Returns a new client's endpoint, the server's number there, and how many clients that has.
pub(crate) fn greet(address: &Address) -> nearwire::Result<(Endpoint, usize, u64)> {
    let mut endpoint = Endpoint::open()?;
    let (server, mut clients) = (endpoint.connect(address)?, [0_u64]);
    endpoint.send("", to(server).space(GREETINGS))?;
    endpoint.recv(&mut clients, from(server))?;
    Ok((endpoint, server, clients[0]))
}

/// Has about `bytes` of numbers reversed, and checks them.
pub(crate) fn ask(endpoint: &mut Endpoint, server: usize, bytes: u64) -> nearwire::Result<()> {
    let request: Vec<u64> = (0..bytes / 8).collect();
    endpoint.send(&request, to(server))?;
    let (answer, _) = endpoint.recv_vec::<u64>(from(server))?;
    assert!(answer.iter().eq(request.iter().rev()));
    Ok(())
}
