//! Matched probes. With libfabric, Open MPI 4 never tells a synchronous sender of a matched receive.
//! So there the probe starts an ordinary receive into a copy, and the caller gets an empty message of
//! the layer's own as a token.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::abi::{Family, SUCCESS, Status};
use crate::buffers::Buffer;
use crate::call::{Call, Role, TARGET};
use crate::failure::Outcome;
use crate::layer::{Event, Layer, TOKEN};
use crate::relays::{Kept, Relay, Scratch, Way};
use crate::symbols::{ask, mpi};
use crate::{lock, messages};

/// By token, each receive's request and its buffer.
static HELD: Mutex<BTreeMap<usize, (usize, Scratch)>> = Mutex::new(BTreeMap::new());

pub fn claim(layer: &Layer, call: &mut Call) -> Outcome {
    let abi = layer.abi;
    let [peer, tag, comm] = [Role::TargetPeer, Role::Tag, Role::Comm].map(|it| call.word(it));
    if !layer.repairs() || peer as i32 == abi.proc_null || call.word(Role::Message) == 0 {
        return call.pass(layer);
    }
    let (mut status, mut is_found) = (Status::default(), 0);
    let mut held = loop {
        // It keeps other threads' probes from the message until that has its receive.
        let held = lock(&HELD);
        let code = mpi!(Iprobe(peer, tag, comm, &raw mut is_found, &raw mut status));
        call.answer(Role::Flag, is_found);
        match is_found {
            0 if code != SUCCESS || call.has(Role::Flag) => return Ok(code),
            0 => drop(held),
            _ => break held,
        }
        std::thread::yield_now();
    };
    let len = abi.received(&raw const status as usize);
    if len > i32::MAX as usize {
        return call.pass(layer);
    }
    // The source and the tag are its first two ints.
    let (copy, peer, tag) = (Scratch::new(layer, len, None)?, status[0] as i32, status[0] >> 32);
    let request = ask!(Irecv(copy.address, len, abi.byte, peer, tag, comm) -> usize);
    let (mut send, mut token) =
        (ask!(Isend(0, 0, abi.byte, layer.rank, TOKEN, layer.quiet) -> usize), 0_usize);
    mpi!(Mprobe(layer.rank, TOKEN, layer.quiet, &raw mut token, abi.status_ignore));
    mpi!(Request_free(&raw mut send));
    held.insert(token, (request, copy));
    call.answer(Role::Message, token);
    call.answer(Role::Status, status);
    layer.count(Event::Repaired);
    Ok(SUCCESS)
}

pub fn receive(layer: &Layer, call: &mut Call) -> Outcome {
    let abi = layer.abi;
    let into =
        |own, copy| Kept { relays: vec![Relay::packed(own, copy, Way::In)], arrays: Vec::new() };
    if layer.repairs()
        && let Some(token) = call.handle_at(abi, Role::Message, 0)
        && let Some(buffer) = Buffer::of(layer, call, TARGET, 1)
        && let bytes = buffer.bytes_or_fail(layer)?
        && let Some((mut request, copy)) = { lock(&HELD).remove(&token) }
    {
        mpi!(Mrecv(0, 0, abi.byte, call.word(Role::Message), abi.status_ignore));
        return into(bytes, copy).around(layer, call, |call| {
            call.answer(Role::Request, request);
            let is_blocking = call.has(Role::Status);
            Ok(if is_blocking {
                mpi!(Wait(&raw mut request, call.word(Role::Status)))
            } else {
                SUCCESS
            })
        });
    }
    // With libfabric, Open MPI 5 gives a matched receive's derived datatype the wrong bytes.
    if layer.has_provider
        && matches!(abi.family, Family::OpenMpi(_))
        && let Some(buffer) = Buffer::of(layer, call, TARGET, 1)
        && !buffer.parts()[0].datatype.is_dense
        && buffer.gpu(layer).is_none()
        && let Some(bytes) = buffer.bytes()
    {
        let copy = Scratch::new(layer, bytes.len, None)?;
        messages::as_bytes(layer, call, TARGET, copy.address, bytes.len)?;
        layer.count(Event::Repaired);
        return into(bytes, copy).around(layer, call, |call| call.pass(layer));
    }
    messages::plain(layer, call)
}
