//! Messages of several parts are matched, withdrawn and delivered as a whole.

use nearwire::ErrorKind::{Cancelled, Declined, InvalidInput, Limit, PeerLost, Withdrawn};
use nearwire::{Endpoint, MAX_PARTS, Message, Parts, Request, Result, Rung, from, to};

use crate::common::*;

pub fn start(endpoint: &mut Endpoint, peer: usize, lens: &[usize]) -> Request<Parts<Vec<u8>>> {
    let mut parts = (0..).zip(lens).map(|(seed, len)| pattern(seed, *len));
    endpoint.isend_parts(parts.next().unwrap(), parts.collect(), to(peer).tag(5))
}

fn read(endpoint: &mut Endpoint, message: &Message, part: usize, len: usize) -> Result<()> {
    let mut read = endpoint.read_part(message, part, vec![0_u8; len]);
    assert_eq!(endpoint.wait(&mut read)?.len(), len);
    assert!(read.into_buffer().unwrap() == pattern(part as u64, len));
    Ok(())
}

pub fn read_all(endpoint: &mut Endpoint, message: &Message, lens: &[usize]) {
    lens.iter().enumerate().for_each(|(part, len)| read(endpoint, message, part, *len).unwrap());
}

#[test]
fn parts_arrive_on_every_rung_however_long_their_list_is() {
    let shapes =
        [vec![0], vec![3, 0, MIB], vec![100 * KIB, 9, MIB], [vec![MIB], vec![7; 3000]].concat()];
    on_each_large_rung(|me, rung| {
        let mut endpoint = me.join();
        for lens in &shapes {
            let status = if me.rank == 0 {
                let mut send = start(&mut endpoint, 1, lens);
                endpoint.wait(&mut send).unwrap()
            } else {
                fails(endpoint.recv(&mut [0_u8; 8], from(0)), Declined, &["has parts"]);
                let message = endpoint.probe(from(0)).unwrap();
                read_all(&mut endpoint, &message, lens);
                endpoint.unprobe(message).unwrap();
                let message = endpoint.probe(from(0)).unwrap();
                read_all(&mut endpoint, &message, lens);
                endpoint.consume(message).unwrap()
            };
            assert_eq!((status.tag(), status.len()), (5, lens[0]));
            assert!(lens.len() == 1 || status.rung() == rung, "{status:?}");
        }
    });
}

#[test]
fn parts_need_their_sender_no_more_than_a_plain_message() {
    ranks(2, |me| {
        let (mut endpoint, lens) = (me.join(), [100, MIB, 2 * MIB]);
        if me.rank == 0 {
            let mut send = start(&mut endpoint, 1, &lens);
            me.take("received");
            assert_eq!(endpoint.wait(&mut send).unwrap().rung(), Rung::KernelCopy);
        } else {
            let message = endpoint.probe(from(0)).unwrap();
            read_all(&mut endpoint, &message, &lens);
            endpoint.consume(message).unwrap();
            me.tell("received");
        }
    });
}

#[test]
fn a_send_that_is_cancelled_after_every_part_was_read_is_not_delivered() {
    ranks(2, |me| {
        let (mut endpoint, lens) = (me.join(), [100, MIB]);
        if me.rank == 0 {
            let mut send = start(&mut endpoint, 1, &lens);
            me.take("read");
            endpoint.cancel(&send).unwrap();
            fails(endpoint.wait(&mut send), Cancelled, &[]);
            assert_eq!(send.into_buffer().unwrap().0.len(), 1);
        } else {
            let message = endpoint.probe(from(0)).unwrap();
            read_all(&mut endpoint, &message, &lens);
            me.tell("read");
            me.meet("cancelled");
            fails(read(&mut endpoint, &message, 1, MIB), Withdrawn, &[]);
            fails(endpoint.consume(message), Withdrawn, &[]);
            return drop(fails(endpoint.consume(message), InvalidInput, &["received already"]));
        }
        me.meet("cancelled");
        fails(endpoint.recv(&mut [0_u8], from(1)), PeerLost, &[]);
    });
}

#[test]
fn withdrawn_messages_do_not_fill_their_receiver() {
    Cast::new(1).env("NEARWIRE_UNEXPECTED_LIMIT", "1MiB").run(|_| {
        let (mut client, mut server) = (Endpoint::open().unwrap(), Endpoint::open().unwrap());
        let peer = client.connect(&server.address()).unwrap();
        for round in 0..20_000 {
            let mut send = start(&mut client, peer, &[round % 2 * 60_000, 10]);
            server.progress().unwrap();
            client.cancel(&send).unwrap();
            fails(client.wait(&mut send), Cancelled, &[]);
        }
        assert_eq!(client.send("x", to(peer).timeout(BRIEF)).unwrap().rung(), Rung::Inline);
    });
}

#[test]
fn a_dead_senders_parts_fail_one_receive() {
    Cast::new(2).mortal(0).run(|me| {
        let mut endpoint = me.join();
        if me.rank == 0 {
            let _send = start(&mut endpoint, 1, &[10, MIB]);
            me.await_death();
        }
        let message = endpoint.probe(from(0)).unwrap();
        read(&mut endpoint, &message, 0, 10).unwrap();
        me.kill(0);
        fails(read(&mut endpoint, &message, 1, MIB), PeerLost, &[]);
        fails(endpoint.consume(message), PeerLost, &[]);
    });
}

#[test]
fn bad_reads_leave_the_message_and_ordinary_messages_have_one_part() {
    let mut endpoint = Endpoint::open().unwrap();
    let mut send = start(&mut endpoint, 0, &[100 * KIB, 20]);
    let message = endpoint.probe(from(0)).unwrap();
    fails(read(&mut endpoint, &message, 1, 20), InvalidInput, &["read part 0 first"]);
    fails(endpoint.part_lens(&message), InvalidInput, &["read part 0"]);
    read(&mut endpoint, &message, 0, 100 * KIB).unwrap();
    assert_eq!(endpoint.part_lens(&message).unwrap(), [20]);
    fails(read(&mut endpoint, &message, 2, 20), InvalidInput, &["no part 2 among the 2"]);
    fails(read(&mut endpoint, &message, 1, 19), InvalidInput, &["part 1 has 20 bytes"]);
    read(&mut endpoint, &message, 1, 20).unwrap();
    endpoint.consume(message).and(endpoint.wait(&mut send)).unwrap();

    for len in [8, MIB] {
        let mut send = endpoint.isend(pattern(0, len), to(0));
        let message = endpoint.probe(from(0)).unwrap();
        read_all(&mut endpoint, &message, &[len]);
        endpoint.consume(message).and(endpoint.wait(&mut send)).unwrap();
    }
    assert_eq!(endpoint.counters().unwrap().received(), 3);
    let mut too_many = start(&mut endpoint, 0, &vec![0; MAX_PARTS + 1]);
    fails(endpoint.wait(&mut too_many), Limit, &["32768 parts"]);
}

#[test]
fn no_read_touches_a_message_once_it_is_delivered() {
    const LEN: usize = 16 * MIB;
    for is_consumed in [true, false] {
        Cast::new(2).env("NEARWIRE_KERNEL_COPY_PUSH", "off").run(|me| {
            let mut endpoint = me.join();
            if me.rank == 0 {
                let mut send = endpoint.isend(vec![1_u8; LEN], to(1));
                me.take("reading");
                endpoint.wait(&mut send).unwrap();
                let mut bytes = send.into_buffer().unwrap();
                bytes.fill(2);
                me.tell("reused");
                return drop(me.take("done"));
            }
            let message = endpoint.probe(from(0)).unwrap();
            let mut read = endpoint.read_part(&message, 0, vec![0_u8; LEN]);
            while endpoint.bytes_left(&read).unwrap() == Some(LEN as u64) {
                endpoint.poll().unwrap();
            }
            if is_consumed {
                endpoint.consume(message).unwrap();
            } else {
                endpoint.recv(&mut [0_u8; 0], message.claimed()).unwrap_err();
            }
            me.tell("reading");
            me.take("reused");
            let _ = endpoint.wait(&mut read);
            assert!(!read.into_buffer().unwrap().contains(&2));
            me.tell("done");
        });
    }
}
