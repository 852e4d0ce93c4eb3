//! What the project's other crates need besides an endpoint's messages. It is not part of the API.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use nearwire_ipc::{After, Buffer, Gpus, Handle, Hold, Import, Kind, Place};
use nearwire_layout::End;
use nearwire_shm::linux::heap::FarSegment;
use nearwire_shm::{Health, Line, Port};

pub use crate::error::Bytes;
use crate::link::Core;
use crate::memory::Stated;
pub use crate::memory::pack::copy;
use crate::settings::Settings;
pub use crate::settings::size as parse_size;
use crate::{Endpoint, Error, ErrorKind, RawBuffer, Result, Rung};

/// A way to a peer that needs no endpoint, and does not keep the connection open.
#[derive(Clone, Debug)]
pub struct Contact {
    /// Its id, which no other endpoint ever has.
    pub endpoint: u128,
    /// That of its process.
    pub process: u128,
    line: Weak<dyn Line>,
}

impl Contact {
    /// False once it has exited, closed or been disconnected, or our endpoint has closed.
    pub fn is_alive(&self) -> bool {
        self.line.upgrade().is_some_and(|line| line.health() == Health::Alive)
    }

    /// Whether it will never again touch anything of ours.
    pub fn is_gone(&self) -> bool {
        self.line.upgrade().is_none_or(|line| line.health() == Health::Gone)
    }

    /// See [`Line::fetch`].
    pub fn fetch(&self, token: u64) -> Poll<io::Result<OwnedFd>> {
        self.living_line()?.fetch(token)
    }

    /// See [`Line::open_heap`].
    pub fn open_heap(&self, segment: u8) -> Poll<io::Result<FarSegment>> {
        self.living_line()?.open_heap(segment)
    }

    fn living_line(&self) -> io::Result<Arc<dyn Line>> {
        let line = self.line.upgrade().filter(|line| line.health() == Health::Alive);
        line.ok_or_else(|| io::Error::other("it has exited or closed"))
    }
}

/// Something that closes before its endpoint's peers see that go. It must not call the endpoint.
pub trait Dependant: Send + Sync {
    /// Whether it has work that closing should linger for.
    fn is_busy(&self) -> bool;
    /// Gives up that work. It may be called again.
    fn close(&self) -> Result<()>;
    /// Touches the buffers of the endpoint with this id no more. False while it still does.
    fn let_go(&self, _endpoint: u128) -> bool {
        true
    }
}

/// Those of one endpoint.
#[derive(Default)]
pub(crate) struct Dependants(Vec<Weak<dyn Dependant>>);

impl Dependants {
    pub fn is_busy(&self) -> bool {
        self.0.iter().filter_map(Weak::upgrade).any(|it| it.is_busy())
    }

    pub fn let_go(&self, endpoint: u128) -> bool {
        self.0.iter().filter_map(Weak::upgrade).all(|it| it.let_go(endpoint))
    }

    /// Closes them all, and returns the first error.
    pub fn close(&mut self) -> Result<()> {
        let results: Vec<_> =
            self.0.drain(..).filter_map(|it| Some(it.upgrade()?.close())).collect();
        results.into_iter().collect()
    }
}

/// An endpoint's inside, for the time of one call.
pub struct Inside<'a>(pub(crate) &'a mut Core);

impl std::fmt::Debug for Inside<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Inside")
    }
}

impl Inside<'_> {
    /// Fails for a peer that is unknown or lost.
    pub fn contact(&self, peer: usize) -> Result<Contact> {
        let it = &self.0.peers[self.0.peers.reach(peer)?].connection;
        Ok(Contact { endpoint: it.endpoint, process: it.process, line: Arc::downgrade(&it.line) })
    }

    /// What it was opened with. Fails on a simulated machine, which has no threads.
    pub fn origin(&self) -> Result<Origin> {
        if !self.0.has_threads() {
            return Err(Error::invalid("this needs an endpoint on a real machine"));
        }
        let (gpus, env) = (Arc::clone(self.0.gpu.driver()), &self.0.env);
        Ok(Origin {
            gpus,
            settings: env.settings.clone(),
            chores: Chores(Arc::downgrade(&env.port)),
        })
    }

    /// Loads what its transfers could not load beside a spinning kernel.
    pub fn warm_up(&mut self) {
        self.0.gpu.warm_up();
    }

    /// Has something closed with it.
    pub fn adopt(&mut self, dependant: Weak<dyn Dependant>) {
        self.0.dependants.0.retain(|it| it.strong_count() > 0);
        self.0.dependants.0.push(dependant);
    }
}

/// An endpoint's drivers and settings.
#[derive(Debug)]
pub struct Origin {
    /// The drivers.
    pub gpus: Arc<Gpus>,
    settings: Settings,
    chores: Chores,
}

/// What ages exports and imports.
struct Chores(Weak<dyn Port>);

impl std::fmt::Debug for Chores {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Chores")
    }
}

impl Origin {
    /// How long closing waits.
    pub fn linger(&self) -> Duration {
        self.settings.linger
    }

    /// Whether a rung is switched on.
    pub fn allows(&self, rung: Rung) -> bool {
        self.settings.rungs.has(rung)
    }

    /// What a buffer is, and the work that it waits for.
    pub fn classify(&self, raw: &RawBuffer) -> Result<(Buffer, After)> {
        let is_ready = raw.after == After::BlockingCopies && self.settings.gpu_ready;
        Ok((raw.classify(&self.gpus)?, if is_ready { After::Nothing } else { raw.after }))
    }

    /// Whether a buffer is contiguous host memory that waits for nothing, or empty.
    #[inline(always)]
    pub fn is_flat_host(&self, raw: &RawBuffer) -> bool {
        let ask = || {
            let is_host = |it: Buffer| matches!(it.kind(), Kind::Host | Kind::Pinned);
            raw.stated != Stated::Gpu && self.gpus.is_unknown(raw.address)
                || raw.classify(&self.gpus).is_ok_and(is_host)
        };
        raw.is_empty()
            || raw.is_contiguous()
                && raw.is_sound()
                && (raw.is_plain() || !raw.names_stream() && ask())
    }

    /// A handle to a buffer, if it can have one and the settings allow that.
    pub fn export(&self, buffer: &Buffer) -> Option<(Handle, Hold)> {
        let is_allowed = self.allows(Rung::GpuIpc) && buffer.len() <= self.settings.gpu_ipc_limit;
        let exported =
            (is_allowed && buffer.is_exportable()).then(|| self.gpus.export(buffer).ok())?;
        self.request_chores();
        exported
    }

    /// Opens one. After `Pending` it must be called again.
    pub fn import(&self, from: &Contact, handle: &Handle, place: Place) -> Poll<Result<Import>> {
        let (options, fetch) = (self.settings.import_options(), &mut |token| from.fetch(token));
        let import = self.gpus.import(from.process, handle, place, &options, fetch);
        self.request_chores();
        import.map_err(Error::of_driver)
    }

    fn request_chores(&self) {
        self.chores.0.upgrade().inspect(|port| port.request_chores(crate::link::UPKEEP));
    }

    /// Opens another like it, in no job.
    pub fn open(&self) -> Result<Endpoint> {
        let settings = Settings { progress_thread: false, ..self.settings.clone() };
        Endpoint::new(Core::open(None, Arc::clone(&self.gpus), settings, None, None, false, None)?)
    }
}

/// A buffer's address and layout, if it could exist, and could be written if it is a target.
#[inline(always)]
pub fn end_of(buffer: &RawBuffer, is_target: bool) -> Result<End> {
    buffer.check_sound()?;
    if is_target {
        buffer.check_target()?;
    }
    Ok(buffer.end())
}

/// Whether a buffer is empty, or stated to be host memory that waits for nothing.
#[inline(always)]
pub fn is_plain(buffer: &RawBuffer) -> bool {
    buffer.is_plain() || buffer.is_empty()
}

/// A buffer whose stream has been waited for.
pub fn without_stream(buffer: RawBuffer) -> RawBuffer {
    if buffer.names_stream() {
        RawBuffer { after: After::BlockingCopies, ..buffer }
    } else {
        buffer
    }
}

/// A vector, or an error if there is no memory.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    crate::endpoint::new_vec(len)
}

/// Starts a thread that the application's signals never go to.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    crate::service::spawn(name, work)
}

/// An error.
pub fn error(kind: ErrorKind, text: impl Into<String>, peer: Option<usize>) -> Error {
    peer.into_iter().fold(Error::new(kind, text), Error::with_peer)
}

/// That of a driver.
pub fn driver_error(why: nearwire_ipc::Error) -> Error {
    Error::of_driver(why)
}

/// That of the system.
pub fn system_error(why: nearwire_shm::Error) -> Error {
    Error::of_system(why)
}

/// Puts `context` in front of a cause.
pub fn within(why: Error, context: impl std::fmt::Display) -> Error {
    why.within(context)
}
