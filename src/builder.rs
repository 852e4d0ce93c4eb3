//! Opening an endpoint with settings of the caller's own.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use nearwire_ipc::Gpus;
use nearwire_shm::linux::fork::PerProcess;
use nearwire_shm::{Job, Launch, Name, System};

use crate::link::{Core, GoOn, Link};
use crate::settings::Settings;
use crate::{Endpoint, Error, Result};

/// How many times this process has joined its launch.
static JOINS: PerProcess<Mutex<u64>> = PerProcess::new();

#[derive(Clone, Debug, Default)]
enum Membership {
    #[default]
    None,
    Launch,
    Named(String, usize, usize),
}

/// Opens an [`Endpoint`] or a [`Link`].
///
/// ```
/// let endpoint = nearwire::Endpoint::builder().set("eager_limit", "4k").open()?;
/// assert_eq!((endpoint.rank(), endpoint.size()), (0, 1));
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    chosen: Vec<(String, OsString)>,
    membership: Membership,
    name: Option<String>,
    /// The rank and size that a simulation gives, in a launcher's stead.
    simulated_place: Option<(usize, usize)>,
    known_as: Option<usize>,
    gpus: Option<Arc<Gpus>>,
    system: Option<Arc<dyn System>>,
}

impl Builder {
    /// A builder of an endpoint that is in no job, with the settings of the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a [`Setting`](crate::Setting) a value. `name` is its variable, with or without
    /// `NEARWIRE_` and in any letter case. Opening reports a bad name or value.
    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.chosen.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Joins the ranks that this process's innermost launcher started on this machine:
    /// `nearwire run`, `mpirun`, `mpiexec`, `srun`, `flux run` or `torchrun`. With no launcher it
    /// is a job of one. A process's second such join meets the second of the others, and so on.
    pub fn launch(self) -> Self {
        Self { membership: Membership::Launch, ..self }
    }

    /// Joins the `size` endpoints of this user that give this `name`, as number `rank`. Two jobs
    /// with one name can take each other's ranks, so draw a new name for each run.
    pub fn job(self, name: &str, rank: usize, size: usize) -> Self {
        Self { membership: Membership::Named(name.to_owned(), rank, size), ..self }
    }

    /// Has it hold a name while it is open, by which this user's processes can
    /// [connect](crate::Address::named). Any text but the empty one will do, of any length. Opening
    /// fails with [`NameTaken`](crate::ErrorKind::NameTaken) while a live endpoint holds it.
    ///
    /// ```
    /// # use nearwire::{Address, Endpoint};
    /// # let name = &format!("inference-{}", Endpoint::open()?.address());
    /// let _server = Endpoint::builder().name(name).open()?;
    /// let peer = Endpoint::open()?.connect(&Address::named(name)?)?;
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Has `NEARWIRE_STATS`, `NEARWIRE_TRACE` and `tracing` events name this rank, for an embedder
    /// that numbers its ranks itself.
    pub fn known_as(self, rank: usize) -> Self {
        Self { known_as: Some(rank), ..self }
    }

    /// Uses a simulated GPU driver in place of the real ones. The endpoints of one driver share
    /// their imports, as those of one process do.
    #[cfg(feature = "sim-gpu")]
    pub fn simulated_gpu(self, driver: Arc<nearwire_testbed::sim::SimDriver>) -> Self {
        Self { gpus: Some(nearwire_testbed::app::App::gpus(&*driver)), ..self }
    }

    /// Opens on a simulated machine, with no sockets, threads or real time.
    #[cfg(feature = "sim")]
    #[doc(hidden)]
    pub fn simulated_process(self, process: crate::sim::Process) -> Self {
        Self { system: Some(Arc::new(process)), ..self }
    }

    #[cfg(feature = "sim")]
    pub(crate) fn simulated_place(self, rank: usize, size: usize) -> Self {
        Self { simulated_place: Some((rank, size)), ..self }
    }

    /// Opens an endpoint. In a job this returns once every rank is connected.
    pub fn open(self) -> Result<Endpoint> {
        self.open_endpoint(None)
    }

    /// The same for the Python module. A join asks `go_on` often, and fails if that says no.
    #[doc(hidden)]
    pub fn open_while(self, go_on: &mut dyn FnMut() -> bool) -> Result<Endpoint> {
        self.open_endpoint(Some(go_on))
    }

    /// Opens a link, likewise. Its peers must be links too. It has no progress thread, and fails
    /// if one is asked for.
    pub fn open_link(self) -> Result<Link> {
        let settings = Settings::read(&self.chosen)?;
        if settings.progress_thread {
            return Err(Error::invalid(
                "NEARWIRE_PROGRESS_THREAD is on, but a link moves only while it is polled; switch \
                 it off for this program",
            ));
        }
        self.open_core(settings, true, None).map(Link::new)
    }

    fn open_endpoint(self, go_on: GoOn<'_>) -> Result<Endpoint> {
        let settings = Settings::read(&self.chosen)?;
        Endpoint::new(self.open_core(settings, false, go_on)?)
    }

    fn open_core(self, settings: Settings, is_link: bool, go_on: GoOn<'_>) -> Result<Core> {
        let open = |job: Option<Result<Job, nearwire_shm::Error>>| {
            let job = job.transpose().map_err(Error::of_system)?;
            let name = self.name.as_deref().map(Name::new).transpose().map_err(Error::of_system)?;
            let gpus = self.gpus.unwrap_or_else(Gpus::system);
            let mut core = Core::open(self.system, gpus, settings, job, name, is_link, go_on)?;
            core.env.counters.tracer.rank = self.known_as.unwrap_or(core.env.rank);
            Ok(core)
        };
        match (&self.membership, self.simulated_place) {
            (Membership::None, _) => open(None),
            (Membership::Named(name, rank, size), _) => open(Some(Job::new(name, *rank, *size))),
            (Membership::Launch, Some((rank, size))) => {
                open(Some(Job::new("simulation", rank, size)))
            }
            (Membership::Launch, None) => {
                let mut joins = JOINS.get().lock().unwrap_or_else(PoisonError::into_inner);
                let job = Launch::from_env().and_then(|job| match *joins {
                    0 => Ok(job),
                    n => Job::new(&format!("{}#{n}", job.name()), job.rank(), job.size()),
                });
                open(Some(job)).inspect(|_| *joins += 1)
            }
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("Builder");
        builder.field("set", &self.chosen).field("job", &self.membership).finish_non_exhaustive()
    }
}
