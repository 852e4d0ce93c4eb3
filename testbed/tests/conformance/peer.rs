//! A second process that allocates and exports on request.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Stdio};
use std::task::Poll;

use nearwire_ipc::{Error, Handle, Import, ImportOptions};
use nearwire_testbed::app::Allocator;
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};

use crate::rig::{Rig, again, pattern};

/// The peer's id as an exporter.
pub const PEER: u128 = 7;

const ALLOC: u64 = 0;
const ALLOC_PIECES: u64 = 1;
const FREE: u64 = 2;
const EXPORT: u64 = 3;
const DESCRIPTOR: u64 = 4;
const LET_GO: u64 = 5;
const HOLDS: u64 = 6;
const FREE_MEMORY: u64 = 7;

pub struct Peer {
    socket: OwnedFd,
    child: Child,
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

fn send(socket: impl AsFd, bytes: &[u8], descriptor: Option<OwnedFd>) {
    let descriptors: Vec<_> = descriptor.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); 64];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    // The first byte tells an empty message from the end.
    net::sendmsg(
        socket,
        &[IoSlice::new(&[1]), IoSlice::new(bytes)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .unwrap();
}

fn receive(socket: impl AsFd) -> Option<(Vec<u8>, Option<OwnedFd>)> {
    let (mut bytes, mut space) = ([0; 4096], [MaybeUninit::uninit(); 64]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got = net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut bytes)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )
    .ok()?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Some((bytes.get(1..got.bytes)?.to_vec(), descriptor))
}

/// The peer's side: answers on standard input until that ends.
pub fn serve(Rig { app, gpus, .. }: &Rig) {
    let fill = |address: u64, len, seed| {
        app.write(address, &pattern(seed, len)).map(|()| to_bytes(&[address]))
    };
    let mut holds = Vec::new();
    while let Some((request, _)) = receive(io::stdin()) {
        let mut descriptor = None;
        let answer = match to_words(&request)[..] {
            [ALLOC, allocator, len, seed] => {
                fill(app.alloc(Allocator::ALL[allocator as usize], len).unwrap(), len, seed)
            }
            [ALLOC_PIECES, piece, len, seed] => {
                fill(app.alloc_pieces(len, piece).unwrap(), len, seed)
            }
            [FREE, address] => {
                gpus.release(address);
                app.free(address).map(|()| Vec::new())
            }
            [EXPORT, address, len] => {
                gpus.export(&gpus.classify(address, len).unwrap()).map(|(handle, hold)| {
                    holds.push(hold);
                    let mut bytes = [0; Handle::MAX_BYTES];
                    let len = handle.encode(&mut bytes);
                    bytes[..len].to_vec()
                })
            }
            [DESCRIPTOR, token] => {
                // A fresh thread has no context, like the service thread.
                let made = std::thread::scope(|scope| {
                    scope.spawn(|| gpus.descriptor(token)).join().unwrap()
                });
                Ok(made
                    .map(|made| descriptor = Some(made))
                    .map_or_else(|error| error.to_string().into(), |()| Vec::new()))
            }
            [LET_GO] => {
                holds.clear();
                Ok(Vec::new())
            }
            [HOLDS, address, len, seed] => app
                .read_vec(address, len as usize)
                .map(|bytes| vec![u8::from(bytes == pattern(seed, len))]),
            [FREE_MEMORY] => app.free_memory().map(|free| to_bytes(&[free])),
            _ => panic!("unknown request"),
        };
        send(io::stdin(), &answer.unwrap(), descriptor);
    }
}

impl Peer {
    pub fn start(test: &str) -> Peer {
        let (socket, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        Peer {
            socket,
            child: again(test, "peer").stdin(theirs).stdout(Stdio::null()).spawn().unwrap(),
        }
    }

    fn ask(&self, request: &[u64]) -> (Vec<u8>, Option<OwnedFd>) {
        send(&self.socket, &to_bytes(request), None);
        receive(&self.socket).expect("the peer has died")
    }

    fn ask_words(&self, request: &[u64]) -> Vec<u64> {
        to_words(&self.ask(request).0)
    }

    pub fn filled(&self, allocator: Allocator, seed: u64, len: u64) -> u64 {
        let index = Allocator::ALL.iter().position(|other| *other == allocator).unwrap();
        self.ask_words(&[ALLOC, index as u64, len, seed])[0]
    }

    pub fn filled_pieces(&self, piece: u64, seed: u64, len: u64) -> u64 {
        self.ask_words(&[ALLOC_PIECES, piece, len, seed])[0]
    }

    /// Ends its holds on all that it has exported, and frees one allocation.
    pub fn free(&self, address: u64) {
        self.let_go();
        self.ask(&[FREE, address]);
    }

    pub fn export_bytes(&self, address: u64, len: u64) -> Vec<u8> {
        self.ask(&[EXPORT, address, len]).0
    }

    pub fn export(&self, address: u64, len: u64) -> Handle {
        Handle::decode(&self.export_bytes(address, len)).unwrap()
    }

    pub fn let_go(&self) {
        self.ask(&[LET_GO]);
    }

    pub fn holds(&self, address: u64, seed: u64, len: u64) -> bool {
        self.ask(&[HOLDS, address, len, seed]).0 == [1]
    }

    pub fn free_memory(&self) -> u64 {
        self.ask_words(&[FREE_MEMORY])[0]
    }

    /// Imports as an endpoint does: each descriptor is pending when it is first asked for.
    pub fn import_with(
        &self,
        rig: &Rig,
        handle: &Handle,
        options: &ImportOptions,
    ) -> Result<Import, Error> {
        let mut asked = Vec::new();
        loop {
            let mut fetch = |token| match asked.iter().position(|other| *other == token) {
                Some(at) => {
                    let (refusal, descriptor) = self.ask(&[DESCRIPTOR, asked.remove(at)]);
                    Poll::Ready(
                        descriptor
                            .ok_or_else(|| io::Error::other(String::from_utf8_lossy(&refusal))),
                    )
                }
                None => {
                    asked.push(token);
                    assert!(asked.len() <= 4, "too many descriptors were asked for at once");
                    Poll::Pending
                }
            };
            if let Poll::Ready(outcome) =
                rig.gpus.import(PEER, handle, rig.place(), options, &mut fetch)
            {
                return outcome;
            }
        }
    }

    pub fn import(&self, rig: &Rig, address: u64, len: u64) -> Import {
        self.import_with(rig, &self.export(address, len), &ImportOptions::default()).unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        let status = self.child.wait().unwrap();
        assert!(status.success() || std::thread::panicking(), "the peer ended with {status}");
    }
}
