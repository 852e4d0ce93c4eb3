//! What the layer keeps between `MPI_Init` and `MPI_Finalize`.

use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use nearwire::{Builder, SharedEndpoint};

use crate::abi::{Abi, Family, SUCCESS};
use crate::call::Call;
use crate::failure::Outcome;
use crate::symbols::{ask, mpi};
use crate::{comms, queries, requests};

static LAYER: OnceLock<Layer> = OnceLock::new();
static HAS_ENDED: AtomicBool = AtomicBool::new(false);

/// The tags on the quiet communicator. No message has the first.
const SILENCE: i32 = 0;
pub const TOKEN: i32 = 1;

/// What `NEARWIRE_STATS` counts.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    Grouped,
    Mirrored,
    Packed,
    Repaired,
}

#[derive(Debug)]
pub struct Layer {
    pub abi: &'static Abi,
    pub endpoint: SharedEndpoint,
    /// The layer's own copy of the world, whose errors return.
    pub quiet: usize,
    /// Whether a buffer can be on a GPU at all.
    pub has_gpu: bool,
    /// Whether the MPI was built for that.
    pub mpi_has_gpu: bool,
    /// Whether the MPI runs over nearwire's provider.
    pub has_provider: bool,
    pub rank: i32,
    counters: Option<[AtomicU64; 4]>,
}

impl Layer {
    #[inline(always)]
    pub fn active() -> Option<&'static Self> {
        // Relaxed: the application orders its calls around MPI_Finalize.
        LAYER.get().filter(|_| !HAS_ENDED.load(Relaxed))
    }

    fn open(abi: &'static Abi) -> nearwire::Result<Self> {
        let rank = ask!(Comm_rank(abi.world) -> i32);
        // Its few messages would blur the plug-in's counters.
        let builder = Builder::new().known_as(rank as usize).set("stats", "off");
        #[cfg(feature = "sim")]
        let builder = crate::sim::equip(builder);
        let quiet = ask!(Comm_dup(abi.world) -> usize);
        mpi!(Comm_set_errhandler(quiet, abi.errors_return));
        let variable = |name| std::env::var(name).unwrap_or_default().trim().to_lowercase();
        let counts = ["on", "1", "true", "yes"].contains(&&*variable("NEARWIRE_STATS"));
        Ok(Self {
            abi,
            endpoint: builder.open()?.into_shared(),
            quiet,
            has_gpu: has_nvidia() || has_amd(),
            mpi_has_gpu: queries::mpi_has_gpu(),
            has_provider: variable("FI_PROVIDER") == "nearwire",
            rank,
            counters: counts.then(Default::default),
        })
    }

    /// Whether GPU memory would reach an MPI that cannot touch it.
    #[inline(always)]
    pub fn guards(&self) -> bool {
        self.has_gpu && !self.mpi_has_gpu
    }

    /// Whether the MPI has the faults of Open MPI 4 with libfabric.
    #[inline(always)]
    pub fn repairs(&self) -> bool {
        self.has_provider && self.abi.family == Family::OpenMpi(4)
    }

    /// Moves the MPI's own messages on. A probe does that only if it finds nothing.
    pub fn progress(&self) -> bool {
        let mut found = 0;
        mpi!(Iprobe(
            self.abi.any_source,
            SILENCE,
            self.quiet,
            &raw mut found,
            self.abi.status_ignore
        ));
        true
    }

    #[inline(always)]
    pub fn count(&self, event: Event) {
        if let Some(counters) = &self.counters {
            // Relaxed: only the count matters.
            counters[event as usize].fetch_add(1, Relaxed);
        }
    }
}

/// These go by the drivers' device files, since starting a driver can take seconds.
pub fn has_nvidia() -> bool {
    #[cfg(feature = "sim")]
    if crate::sim::is_in_use() {
        return true;
    }
    ["/dev/nvidiactl", "/dev/dxg"].iter().any(|file| Path::new(file).exists())
}

pub fn has_amd() -> bool {
    Path::new("/dev/kfd").exists()
}

/// One write, so that the ranks' lines do not mix.
fn say(text: std::fmt::Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("nearwire: {text}\n").as_bytes());
}

pub fn start(call: &mut Call) -> i32 {
    let code = call.pass_plainly();
    // MPI_Init may have called MPI_Init_thread.
    if code == SUCCESS && LAYER.get().is_none() {
        match Abi::get().map(|abi| (abi, Layer::open(abi))) {
            Ok((_, Ok(layer))) => drop(LAYER.set(layer)),
            Ok((abi, Err(why))) => {
                // The other ranks would wait for this one in their first collective.
                say(format_args!("the MPI layer cannot start: {why}"));
                mpi!(Abort(abi.world, 1));
            }
            Err(name) => say(format_args!("the MPI layer does not know {name}, and stays out")),
        }
    }
    code
}

/// The MPI's own part comes first, since it calls the application, which may still communicate.
pub fn finish(layer: &Layer, call: &mut Call) -> Outcome {
    requests::settle_freed(layer, true);
    let code = call.pass(layer)?;
    HAS_ENDED.store(true, Relaxed);
    comms::forget_all();
    if let Some(counters) = &layer.counters {
        let [grouped, mirrored, packed, repaired] = counters.each_ref().map(|it| it.load(Relaxed));
        say(format_args!(
            "rank {} MPI layer: collectives in-groups={grouped} through-host={mirrored}; \
             messages packed={packed}; calls repaired={repaired}",
            layer.rank
        ));
    }
    Ok(code)
}
