//! Names and peer events on the simulated machine.

use std::time::Duration;

use nearwire::sim::Simulation;
use nearwire::{Address, ErrorKind, PeerEvent, from, from_any, to};

#[test]
fn a_client_finds_each_life_of_its_server() {
    let run = Simulation::new(2).check(0..50, |rank| {
        if rank.index() == 0 {
            for life in 0..3_u32 {
                rank.sleep(Duration::from_micros(rank.random(0..500)));
                let open = || rank.builder().name("server").open();
                let mut server = open().unwrap();
                assert_eq!(open().unwrap_err().kind(), ErrorKind::NameTaken);
                let client = server.recv(&mut 0_u8, from_any()).unwrap().peer();
                server.send(&life, to(client)).unwrap();
            }
            return;
        }
        let (mut client, mut answer) = (rank.builder().open().unwrap(), 0_u32);
        for life in 0..3 {
            let peer = client.connect(&Address::named("server").unwrap()).unwrap();
            client.send(&0_u8, to(peer)).unwrap();
            client.recv(&mut answer, from(peer)).unwrap();
            assert_eq!(answer, life);
            assert!(
                matches!(client.peer_event(None), Ok(Some(PeerEvent::Joined(it))) if it == peer)
            );
            assert!(
                matches!(client.peer_event(None), Ok(Some(PeerEvent::Left(it, _))) if it == peer)
            );
        }
    });
    run.unwrap();
}
