//! The real handshake, over real sockets, against callers and listeners that say anything.
//!
//! Afterwards an honest port must still connect, and no descriptor may be left.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nearwire_shm::linux::Switchboard;
use nearwire_shm::linux::fuzz::{endpoint_name, rank_name, serve_once};
use nearwire_shm::{
    Agent, Arrival, Connection, Health, Job, Layout, MAX_LANES, Memory, Port, PortOptions, Sleep,
    System, Target,
};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::input::Input;

/// Where a message has its type, and a greeting its endpoint and its job.
const CODE: usize = 8;
const ENDPOINT: usize = 12;
const JOB: std::ops::Range<usize> = 44..60;
const CONTROL: usize = rustix::cmsg_space!(ScmRights(4));

struct Lender;

impl Agent for Lender {
    fn descriptor(&self, token: u64) -> Result<OwnedFd, String> {
        token.is_multiple_of(2).then(|| file(0, false)).ok_or_else(|| "é".repeat(300))
    }
    fn released(&self, _: u128, _: u64) -> bool {
        false
    }
    fn parted(&self, _: u128) -> bool {
        false
    }
    fn chores(&self, _: std::time::Duration) -> Option<std::time::Duration> {
        None
    }
}

fn file(len: usize, sealed: bool) -> OwnedFd {
    let file = fs::memfd_create("fuzz", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&file, len as u64).unwrap();
    if sealed {
        fs::fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    }
    file
}

fn socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::NONBLOCK, None)
        .unwrap()
}

fn address(name: &str) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
}

fn listen(name: &str) -> OwnedFd {
    let listener = socket();
    net::bind(&listener, &address(name)).unwrap();
    net::listen(&listener, 64).unwrap();
    listener
}

fn accept(listener: &OwnedFd) -> Option<OwnedFd> {
    net::accept_with(listener, SocketFlags::NONBLOCK).ok()
}

fn receive(socket: &OwnedFd) -> (Vec<u8>, Vec<OwnedFd>) {
    let (mut bytes, mut space) = ([0; 1024], [MaybeUninit::uninit(); CONTROL]);
    let (mut control, mut fds) = (RecvAncillaryBuffer::new(&mut space), Vec::new());
    let got =
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::empty());
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    (bytes[..got.map_or(0, |got| got.bytes)].to_vec(), fds)
}

fn send(socket: &OwnedFd, bytes: &[u8], fds: &[&OwnedFd]) {
    let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
    // The other side may rightly have hung up.
    let _ = net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn open(board: &Arc<Switchboard>, job: Option<Job>) -> Box<dyn Port> {
    board
        .open(PortOptions {
            job,
            name: None,
            saves_departed: true,
            dir: None,
            abilities: 0,
            agent: Arc::new(Lender),
        })
        .unwrap()
}

fn settle(board: &Arc<Switchboard>) {
    assert!((0..10_000).any(|_| !serve_once(board)), "the service thread would spin");
}

/// Takes the port's new connections, and checks what an endpoint relies on.
fn take_arrivals(port: &dyn Port, connections: &mut Vec<Connection>) {
    while let Some(arrival) = port.arrival() {
        let Arrival::Connected(new) = arrival else { continue };
        assert!(new.lane < MAX_LANES && new.remote_lane < MAX_LANES);
        #[allow(unsafe_code, reason = "views a peer's inbox")]
        // SAFETY: the connection outlives the view.
        let inbox = unsafe { new.inbox() };
        assert_eq!(inbox.len(), Layout::STANDARD.bytes());
        let taken = connections.iter().any(|old| old.lane == new.lane);
        assert!(!taken && new.lane != port.loopback().lane, "two peers share a lane");
        inbox.write(Layout::STANDARD.lane(new.remote_lane).start, &[0]);
        connections.push(new);
    }
}

/// Returns whether a forged peer got through the whole handshake and stayed.
pub fn handshake(bytes: &[u8]) -> bool {
    let before = open_descriptors();
    let connected = run(&mut Input(bytes));
    assert_eq!(open_descriptors(), before, "descriptors are left");
    connected
}

fn run(input: &mut Input<'_>) -> bool {
    let board = Switchboard::new().unwrap();
    let honest = open(&board, None);
    // Every name comes from this random id, so none can be another program's.
    let unique = honest.address().endpoint;
    let job = |rank| Job::new(&format!("fuzz-{unique}"), rank, 3).unwrap();
    let port = open(&board, Some(job(1)));
    let targets = [Target::Rank(0), Target::Endpoint(unique ^ 1)];
    let listeners = [listen(&rank_name(&job(0), 0)), listen(&endpoint_name(unique ^ 1))];

    // A true hello of rank 2, with its inbox and life word, is what the forgeries start from.
    let model = open(&board, Some(job(2)));
    model.dial(Target::Rank(0)).unwrap();
    let (hello, mut files) = receive(&accept(&listeners[0]).unwrap());
    drop(model);
    files.extend([file(Layout::STANDARD.bytes(), false), file(4096, true), socket()]);

    let (mut sockets, mut connections) = (Vec::new(), Vec::<Connection>::new());
    for _ in 0..100 {
        if input.is_empty() {
            break;
        }
        let choice = input.byte();
        let (which, line) = (input.below(sockets.len().max(1)), usize::from(choice >> 4 & 7));
        match (choice & 15, sockets.get(which)) {
            (0, _) => {
                let (caller, name) = (socket(), endpoint_name(port.address().endpoint));
                net::connect(&caller, &address(&name)).unwrap();
                sockets.push(caller);
            }
            (1, _) => {
                let _ = port.dial(targets[line % 2]);
                sockets.extend(accept(&listeners[line % 2]));
            }
            (2..=6, Some(socket)) => {
                let mut greeting = hello.clone();
                greeting[CODE] = input.pick(&[1, 2]);
                let id =
                    input.pick(&[unique ^ 1, unique ^ 2, 0, u128::MAX, port.address().endpoint]);
                greeting[ENDPOINT..][..16].copy_from_slice(&id.to_le_bytes());
                if input.flag() {
                    greeting[JOB].fill(0);
                }
                (0..line % 4).for_each(|_| input.damage(&mut greeting));
                let mut fds = vec![&files[0], &files[1]];
                if line >= 4 {
                    fds = (0..input.below(5)).map(|_| &files[input.below(files.len())]).collect();
                }
                send(socket, &greeting, &fds);
            }
            (7, Some(socket)) => send(socket, &[&hello[..CODE], &[3, 0, 0, 0]].concat(), &[]),
            (8 | 9, Some(socket)) => {
                let message = [&hello[..CODE], &[input.below(14) as u8, 0, 0, 0], input.chunk(24)];
                send(socket, &message.concat(), &[&files[3]][..line % 2]);
            }
            (10, Some(socket)) => send(socket, &input.chunk(255).repeat(line + 1), &[]),
            (11, Some(socket)) => drop(receive(socket)),
            (12, Some(socket)) if line < 3 => {
                let _ =
                    net::shutdown(socket, [Shutdown::Read, Shutdown::Write, Shutdown::Both][line]);
            }
            (12, Some(_)) => drop(sockets.remove(which)),
            (13.., _) if !connections.is_empty() => {
                let at = input.below(connections.len());
                match line {
                    0 => drop(connections.remove(at)),
                    1 => connections[at].line.hang_up(),
                    2 => connections[at].line.wake(Sleep::Descriptor),
                    3 => port.announce_release(1),
                    _ => drop(connections[at].line.fetch(input.byte().into())),
                }
            }
            _ => {}
        }
        if choice < 128 {
            settle(&board);
            take_arrivals(&*port, &mut connections);
        }
    }
    settle(&board);
    take_arrivals(&*port, &mut connections);

    // A forged greeting that took the honest port's id is gone once its socket is.
    drop((sockets, listeners));
    settle(&board);
    assert!(connections.iter().all(|it| it.line.health() == Health::Gone), "a hang-up was missed");
    honest.dial(Target::Endpoint(port.address().endpoint)).unwrap();
    settle(&board);
    assert!(matches!(honest.arrival(), Some(Arrival::Connected(_))), "an honest port is shut out");
    take_arrivals(&*port, &mut connections);
    assert_eq!(connections.last().map(|it| it.endpoint), Some(unique));
    connections.len() > 1
}
