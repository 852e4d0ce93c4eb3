//! The news of peers that join and leave.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use nearwire::PeerEvent::{Joined, Left, Missed};
use nearwire::{Endpoint, ErrorKind, from};

use crate::common::*;

#[test]
fn a_peer_joins_and_leaves_once_and_a_rank_only_leaves() {
    Cast::new(2).mortal(1).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 1 {
            let mut client = Endpoint::open().unwrap();
            let server = client.connect(&me.address_of(0)).unwrap();
            assert!(matches!(client.peer_event(None), Ok(Some(Joined(it))) if it == server));
            give(&mut client, server, 1, 8);
            drop(client);
            me.await_death();
        }
        assert!(endpoint.peer_event(Some(BRIEF)).unwrap().is_none());
        me.publish(endpoint.address());
        let Ok(Some(Joined(client))) = endpoint.peer_event(None) else { panic!("nobody joined") };
        assert!(matches!(endpoint.peer_event(None), Ok(Some(Left(it, _))) if it == client));
        expect(&mut endpoint, from(client), 1, 8);
        me.kill(1);
        let Ok(Some(Left(1, why))) = endpoint.peer_event(None) else { panic!("rank 1 stayed") };
        assert_eq!((why.kind(), why.peer()), (ErrorKind::PeerLost, Some(1)));
        assert!(endpoint.peer_event(Some(Duration::ZERO)).unwrap().is_none());
    });
}

#[test]
fn a_dropped_future_loses_no_event_and_closing_ends_a_pending_one() {
    ranks(2, |me| {
        if me.rank == 1 {
            let mut client = Endpoint::open().unwrap();
            client.connect(&me.address_of(0)).unwrap();
            return drop(me.take("seen"));
        }
        let server = Endpoint::open().unwrap().into_shared();
        let pending = || {
            let mut future = server.peer_event_async();
            assert!(
                Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
            );
            future
        };
        let [early, woken, first, second, last] = [(); 5].map(|()| pending());
        drop(early);
        me.publish(server.address());
        until(|| server.peers().unwrap().len() == 1);
        drop(woken);
        let Ok(Joined(client)) = block_on(first) else { panic!("nobody joined") };
        me.tell("seen");
        assert!(matches!(block_on(second), Ok(Left(it, _)) if it == client));
        let unwoken = pending();
        drop(server);
        for future in [last, unwoken] {
            fails(block_on(future), ErrorKind::Withdrawn, &["closed"]);
        }
    });
}

#[test]
fn only_the_newest_events_wait_for_a_program_that_does_not_ask() {
    ranks(1, |_| {
        let (mut server, mut client) = (Endpoint::open().unwrap(), Endpoint::open().unwrap());
        let mut last = 0;
        for _ in 0..16_384 / 2 + 3 {
            last = client.connect(&server.address()).unwrap();
            client.disconnect(last).unwrap();
            server.progress().unwrap();
        }
        let mut events = std::iter::from_fn(|| client.peer_event(Some(Duration::ZERO)).unwrap());
        assert!(matches!(events.next(), Some(Missed(6))));
        assert!(matches!(events.nth(16_383), Some(Left(it, _)) if it == last));
        assert!(events.next().is_none());
    });
}
