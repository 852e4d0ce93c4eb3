//! The seam between nearwire and the operating system.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Poll;
use std::time::Duration;

use crate::linux::heap::FarSegment;
use crate::{Address, Error, Job, Mapped, Name, Wake};

/// One process's view of a machine.
pub trait System: Send + Sync {
    /// Makes an inbox of the [standard layout](crate::Layout::STANDARD), and starts answering
    /// for it.
    fn open(&self, options: PortOptions) -> Result<Box<dyn Port>, Error>;
}

/// What an endpoint tells the system about itself.
#[derive(Clone)]
pub struct PortOptions {
    /// Its place in a job. The lanes below the job's size are kept for the ranks.
    pub job: Option<Job>,
    /// The name that it holds while it is open.
    pub name: Option<Name>,
    /// Whether a peer that hangs up before its [`Arrival`] is taken may give up its lane, and arrive
    /// on another with its records. Not for a port in whose exposures such a peer could have a seat.
    pub saves_departed: bool,
    /// Where sockets go, in place of the abstract namespace.
    pub dir: Option<PathBuf>,
    /// Passed to each peer as [`Connection::abilities`].
    pub abilities: u64,
    /// Answers peers while the endpoint is busy elsewhere.
    pub agent: Arc<dyn Agent>,
}

impl std::fmt::Debug for PortOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PortOptions").field("job", &self.job).finish_non_exhaustive()
    }
}

/// What the service thread does for the layer above. No lock is held during these calls.
pub trait Agent: Send + Sync {
    /// A peer [fetches](Line::fetch) this descriptor. An error is passed on as text.
    fn descriptor(&self, token: u64) -> Result<OwnedFd, String>;
    /// A process has released its memory at this address. Returns whether chores are due.
    fn released(&self, process: u128, address: u64) -> bool;
    /// A connection to this process has ended. Returns whether chores are due.
    fn parted(&self, process: u128) -> bool;
    /// Does the work that is due at `now`, and says how soon to be called again. It may block, so
    /// it runs on a thread of its own.
    fn chores(&self, now: Duration) -> Option<Duration>;
}

/// Whom to dial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// A rank of this port's job.
    Rank(usize),
    /// The endpoint with this id.
    Endpoint(u128),
    /// Whoever holds this name. Each dial asks anew, and gives [`Arrival::Found`] but no connection.
    Name(Name),
}

/// One endpoint's place on the machine. No call waits for a peer. Dropping it hangs up on all.
pub trait Port: Send + Sync {
    /// Its address.
    fn address(&self) -> Address;
    /// Its connection to itself, whose inbox is its own and stays mapped while the port lives.
    fn loopback(&self) -> Connection;
    /// Puts memory behind part of the inbox, so that touching it cannot fail.
    fn reserve(&self, range: Range<usize>) -> Result<(), Error>;
    /// Starts connecting, unless that is under way or done. The outcome is an [`Arrival`].
    fn dial(&self, target: Target) -> Result<(), Error>;
    /// The next thing that has happened. Each rings the doorbell as news, as does a hang-up.
    fn arrival(&self) -> Option<Arrival>;
    /// The time since some fixed moment.
    fn now(&self) -> Duration;
    /// The same clock, cheaper and up to ten milliseconds behind.
    fn coarse_now(&self) -> Duration;
    /// Lets another thread run.
    fn yield_now(&self);
    /// Sleeps until the armed doorbell rings, or for `limit` at most.
    fn sleep(&self, limit: Duration);
    /// Rings our own doorbell as news, from any thread.
    fn interrupt(&self);
    /// Becomes readable when the doorbell rings while armed for it, and when a peer dies.
    fn descriptor(&self) -> Result<BorrowedFd<'_>, Error>;
    /// Makes that descriptor unreadable again.
    fn clear_descriptor(&self);
    /// Runs a fence on every processor that is running a peer with
    /// [`Connection::light_fences`]. False if the system refused.
    fn heavy_fence(&self) -> bool;
    /// Has [`Agent::chores`] called within about this time.
    fn request_chores(&self, within: Duration);
    /// Passes an address to the [`Agent::released`] of every peer of this process.
    fn announce_release(&self, address: u64);
}

/// Something that the service thread has for an endpoint.
#[derive(Debug)]
pub enum Arrival {
    /// A peer is connected, whichever side dialled.
    Connected(Connection),
    /// The endpoint with this id holds the name that was dialled.
    Found(Name, u128),
    /// A dial has failed. After [`Error::Busy`] and [`Error::Absent`] another may succeed.
    Failed(Target, Error),
    /// Somebody's dial to us has failed.
    Turned(Error),
}

/// A connected peer.
#[derive(Clone)]
pub struct Connection {
    /// Its lane in our inbox; for a rank of our job, that rank.
    pub lane: usize,
    /// Our lane in its inbox.
    pub remote_lane: usize,
    /// Its [`Address::endpoint`].
    pub endpoint: u128,
    /// The random id of its process.
    pub process: u128,
    /// Its [`PortOptions::abilities`].
    pub abilities: u64,
    /// Whether [`Port::heavy_fence`] reaches it.
    pub light_fences: bool,
    pub(crate) inbox: Mapped,
    /// Everything else. Dropping it hangs up.
    pub line: Arc<dyn Line>,
}

impl Connection {
    /// A view of its inbox.
    ///
    /// # Safety
    /// The view, and all that is built on it, may be used only while the `line` that this
    /// connection came with lives, or what that line's [`Line::keep_inbox`] gave. The view of a
    /// [loopback](Port::loopback) may also be used while its port lives.
    #[allow(unsafe_code, reason = "the view does not keep the memory mapped")]
    pub unsafe fn inbox(&self) -> Mapped {
        self.inbox
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection").field("lane", &self.lane).finish_non_exhaustive()
    }
}

/// What the kernel says of a peer. A stopped peer is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// It may do anything.
    Alive,
    /// Its process is ending. A copy that it had claimed may still land.
    Dying,
    /// It will never again touch anything of ours.
    Gone,
}

/// See [`Line::loss_words`]. It is the bit that the kernel sets in a dead thread's futex.
pub const LOST: u64 = 1 << 30;

/// Adjacent bytes of a kernel copy.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// Their address in the peer.
    pub remote: u64,
    /// Their address here.
    pub local: u64,
    /// How many they are.
    pub len: u64,
}

/// All the bytes of a kernel copy.
pub type Stretches<'a> = &'a mut dyn Iterator<Item = Stretch>;

/// Why a kernel copy failed.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {source}")]
pub struct CopyError {
    /// The system call.
    pub call: &'static str,
    /// Its answer.
    pub source: io::Error,
}

impl CopyError {
    /// Whether other buffers of this pair would fail too.
    pub fn is_about_pair(&self) -> bool {
        !matches!(self.source.raw_os_error(), Some(libc::EFAULT | libc::ENOMEM))
    }
}

/// The way to one peer, apart from shared memory.
#[allow(unsafe_code, reason = "a kernel copy goes to and from raw addresses")]
pub trait Line: Wake {
    /// How the peer is. It makes no system call.
    fn health(&self) -> Health;
    /// Words of which one gets the bit [`LOST`] once the peer is not [`Health::Alive`], for a check
    /// that must cost only loads. They may be read-only, and stay in place while this lives.
    fn loss_words(&self) -> [&AtomicU64; 2] {
        static NEVER: AtomicU64 = AtomicU64::new(0);
        [&NEVER; 2]
    }
    /// Copies from the peer's memory, and checks in the same call that it is still that peer.
    ///
    /// # Safety
    /// Our side of each stretch must be writable. A failure may leave anything in them.
    unsafe fn read(&self, stretches: Stretches<'_>) -> Result<(), CopyError>;
    /// Copies into the peer's memory, straight after checking that it is still that peer.
    ///
    /// # Safety
    /// Our side of each stretch must be readable, and the caller must hold a claim on the peer's.
    unsafe fn write(&self, stretches: Stretches<'_>) -> Result<(), CopyError>;
    /// Asks the peer's [`Agent`] for a descriptor. The answer rings our doorbell as news, and
    /// the next call with that token takes it.
    fn fetch(&self, token: u64) -> Poll<io::Result<OwnedFd>>;
    /// Has the answers that nobody asks for again soon dropped, so that they keep nothing alive.
    fn abandon_fetches(&self) {}
    /// Something that keeps the peer's inbox mapped, and not the connection open.
    fn keep_inbox(&self) -> Box<dyn Any + Send>;
    /// Maps a segment of the peer's shared heap. Its descriptor is [fetched](Self::fetch).
    fn open_heap(&self, segment: u8) -> Poll<io::Result<FarSegment>>;
    /// Tells the peer that we are [`Health::Gone`].
    fn hang_up(&self);
}
