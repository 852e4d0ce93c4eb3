//! Endpoints that are found by name.

use nearwire::ErrorKind::*;
use nearwire::{Address, Builder, Endpoint, Result, from, from_any, to};

use crate::common::*;
use crate::process::fork;

fn serve(name: &str) -> Result<Endpoint> {
    Builder::new().name(name).open()
}

/// Casts whose sockets are in the abstract namespace, and in a folder.
fn both_ways(size: usize) -> [Cast; 2] {
    [Cast::new(size), Cast::new(size).env("NEARWIRE_DIR", "{board}")]
}

#[test]
fn a_client_finds_the_successor_of_a_killed_server_whose_child_lives_on() {
    for cast in both_ways(3) {
        cast.mortal(1).run(|me| {
            if me.rank == 0 {
                let (client, name) = (Endpoint::open().unwrap(), Address::named(&me.job).unwrap());
                let (client, mut peers) = (client.into_shared(), Vec::new());
                for rank in [1_usize, 2] {
                    let connecting = client.connect_async(&name);
                    me.tell(&format!("wanted-{rank}"));
                    let (peer, mut answer) = (block_on(connecting).unwrap(), 0_usize);
                    assert_eq!(client.connect(&name).unwrap(), peer);
                    assert_eq!(client.connect(&me.address_of(rank)).unwrap(), peer);
                    client.send(&1.5_f64, to(peer)).unwrap();
                    client.recv(&mut answer, from(peer)).unwrap();
                    assert_eq!(answer, rank);
                    peers.push(peer);
                    if rank == 1 {
                        fails(serve(&me.job), NameTaken, &[&me.job, "live endpoint"]);
                        me.kill(1);
                    }
                }
                return assert_ne!(peers[0], peers[1]);
            }
            me.take(&format!("wanted-{}", me.rank));
            let (mut server, mut question) = (serve(&me.job).unwrap(), 0.0_f64);
            me.publish(server.address());
            if me.rank == 1 {
                fork(|| until(|| !me.board.exists()));
            }
            let client = server.recv(&mut question, from_any()).unwrap().peer();
            assert_eq!(question, 1.5);
            server.send(&me.rank, to(client)).unwrap();
            if me.rank == 1 {
                me.await_death();
            }
        });
    }
}

#[test]
fn any_text_is_a_name_of_its_own() {
    for cast in both_ways(1) {
        cast.run(|me| {
            let long = "é".repeat(5000);
            let ends = ["", "\0", "\0a", "/../a", " ", &long, &format!("{long}a")];
            let names = ends.map(|end| format!("{}{end}", me.job));
            let servers = names.each_ref().map(|name| serve(name).unwrap());
            let mut client = Builder::new().open_link().unwrap();
            for (name, mut server) in names.iter().zip(servers) {
                let address = Address::named(name).unwrap();
                assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
                let peer = client.connect(&address).unwrap();
                assert_eq!(client.connect(&server.address()).unwrap(), peer);
                assert_eq!(server.connect(&address).unwrap(), server.rank());
                drop(server);
                let _successor = serve(name).unwrap();
                assert_ne!(client.connect(&address).unwrap(), peer);
            }
        });
    }
}

#[test]
fn a_name_that_is_empty_or_that_nobody_takes_is_an_error() {
    ranks(1, |me| {
        fails(serve(""), InvalidInput, &["empty"]);
        fails(Address::named(""), InvalidInput, &["empty"]);
        let _elsewhere = Builder::new().set("dir", &me.board).name(&me.job).open().unwrap();
        let mut client = Builder::new().set("join_timeout", "30ms").open().unwrap();
        let name = Address::named(&me.job).unwrap();
        fails(client.connect(&name), TimedOut, &[&me.job, "no endpoint took that name"]);
    });
}
