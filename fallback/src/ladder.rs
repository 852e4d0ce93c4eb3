//! The ladder: one pure function from two buffers and the facts of a pair to a rung.

use crate::tuning::Way;
use crate::{Rung, Rungs, Verdict, Why};

/// The shortest message for [`Rung::GpuBounce`] where that costs no change of process: with managed
/// memory, or on a GPU on which nothing takes turns.
const EARLY_BOUNCE_MIN: u64 = 256 << 10;
/// The shortest mean run for [`Rung::SharedHeap`]. Shorter ones would carry the bytes between them
/// from core to core, and packing does not.
pub const HEAP_RUN_MIN: u64 = 256;
/// The same for [`Rung::KernelCopy`], which looks up the pages of each run.
const KERNEL_RUN_MIN: u64 = 16 << 10;

/// What the ladder needs to know of a buffer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Host memory that no driver knows. Its process may have no GPU at all.
    Host,
    /// Host memory that a driver has pinned.
    Pinned,
    /// Memory that moves between host and GPU. It cannot be exported, and a touch by the CPU or
    /// the kernel would move it.
    Managed,
    /// GPU memory, from any allocator.
    Device,
}

impl Class {
    /// Whether the CPU may touch it.
    #[inline]
    pub fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned)
    }
}

/// One of the two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// Its memory.
    pub class: Class,
    /// Whether the other process can be given a handle to it.
    pub exportable: bool,
    /// Whether it lies in the shared heap.
    pub in_heap: bool,
    /// The mean length of its runs of adjacent bytes, or `u64::MAX` if it is contiguous.
    pub run_len: u64,
    /// Whether the other side can be told its layout. If not, only its own side can copy.
    pub addressable: bool,
}

/// A rung, and which end does the copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// [`Rung::Local`].
    Local,
    /// The target maps the source's buffer.
    HeapPull,
    /// The source maps the target's buffer.
    HeapPush,
    /// The target reads through the kernel.
    KernelPull,
    /// The source writes through the kernel.
    KernelPush,
    /// The target opens the source's buffer.
    GpuPull,
    /// The source opens the target's buffer.
    GpuPush,
    /// [`Rung::GpuBounce`].
    Bounce,
}

impl Route {
    /// The route of `rung` on which the source, or else the target, copies.
    pub fn of(rung: Rung, source_copies: bool) -> Option<Self> {
        match (rung, source_copies) {
            (Rung::Local, _) => Some(Self::Local),
            (Rung::SharedHeap, false) => Some(Self::HeapPull),
            (Rung::SharedHeap, true) => Some(Self::HeapPush),
            (Rung::KernelCopy, false) => Some(Self::KernelPull),
            (Rung::KernelCopy, true) => Some(Self::KernelPush),
            (Rung::GpuIpc, false) => Some(Self::GpuPull),
            (Rung::GpuIpc, true) => Some(Self::GpuPush),
            (Rung::GpuBounce, _) => Some(Self::Bounce),
            (Rung::Inline | Rung::Staged, _) => None,
        }
    }
}

/// A set of routes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Routes(pub u8);

impl Routes {
    /// Every route, which leaves only [`Rung::Staged`].
    pub const ALL: Self = Self(u8::MAX);

    /// Whether it has `route`.
    pub fn has(self, route: Route) -> bool {
        self.0 & 1 << route as u8 != 0
    }

    /// Adds a route, if there is one.
    pub fn add(&mut self, route: Option<Route>) {
        self.0 |= route.map_or(0, |route| 1 << route as u8);
    }
}

impl std::ops::BitOr for Routes {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What the settings of the two ranks allow. Every limit counts payload bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The rungs that are on. [`Rung::Staged`] always is.
    pub rungs: Rungs,
    /// The longest message for [`Rung::Inline`].
    pub inline_max: u64,
    /// Whether a kernel copy may write into the other process.
    pub kernel_push: bool,
    /// The shortest message for [`Rung::KernelCopy`].
    pub kernel_copy_min: u64,
    /// The longest message for [`Rung::GpuIpc`] and [`Rung::GpuBounce`].
    pub gpu_ipc_max: u64,
    /// The shortest message for [`Rung::GpuBounce`].
    pub gpu_bounce_min: u64,
}

/// Everything that the ladder's choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facts {
    /// The bytes to move.
    pub len: u64,
    /// Where they are.
    pub source: End,
    /// Where they go.
    pub target: End,
    /// Whether both buffers are in one process.
    pub same_process: bool,
    /// Whether both are on one GPU, on which processes take turns.
    pub shared_gpu: bool,
    /// Whether the chooser's buffer is on a GPU on which processes run side by side, as under MPS.
    pub concurrent_gpu: bool,
    /// What has been refused for this pair, these allocations or this message.
    pub refused: Routes,
    /// What is fastest for this pair and this length, where host buffers leave a choice.
    pub way: Way,
    /// The settings.
    pub limits: Limits,
}

impl Facts {
    /// The mean run of the more scattered buffer.
    #[inline]
    pub fn run_len(&self) -> u64 {
        self.source.run_len.min(self.target.run_len)
    }

    /// Who copies, given the routes on which the target and the source could.
    fn copiers(&self, routes: [Option<Route>; 2], if_both: Copiers) -> Result<Copiers, Why> {
        let [pull, push] = routes.map(|it| it.is_some_and(|route| !self.refused.has(route)));
        match (pull && self.source.addressable, push && self.target.addressable) {
            (true, true) => Ok(if_both),
            (true, false) => Ok(Copiers::Target),
            (false, true) => Ok(Copiers::Source),
            (false, false) => Err(if pull || push { Why::Scattered } else { Why::Refused }),
        }
    }
}

/// Who copies on a direct rung.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copiers {
    /// The rank that chose. Also given for the piped rungs, where each copies its own buffer.
    Initiator,
    /// The target pulls.
    Target,
    /// The source pushes.
    Source,
    /// Both at once.
    Both,
    /// Whichever has the pair's turn, so that a shared GPU need not change process.
    Either,
}

impl Way {
    fn copiers(self) -> Copiers {
        if self == Self::Alone { Copiers::Initiator } else { Copiers::Both }
    }
}

/// The ladder's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The rung, and why no higher one.
    pub verdict: Verdict,
    /// Who copies.
    pub copiers: Copiers,
}

/// Picks the highest rung that is valid for both buffers.
///
/// It always ends on [`Rung::Staged`] at the latest, and never picks a refused route, so a
/// caller that adds each failed route to [`Facts::refused`] and asks again must get there.
pub fn choose(facts: &Facts) -> Choice {
    type Test = fn(&Facts) -> Result<Copiers, Why>;
    const LADDER: [(Rung, Test); 6] = [
        (Rung::Inline, inline),
        (Rung::Local, local),
        (Rung::SharedHeap, shared_heap),
        (Rung::KernelCopy, kernel_copy),
        (Rung::GpuIpc, gpu_ipc),
        (Rung::GpuBounce, gpu_bounce),
    ];
    let mut verdict = Verdict::of(Rung::Staged);
    for (rung, test) in LADDER {
        // A rung that could not serve anyway says so, whether or not it is on.
        match test(facts) {
            Ok(copiers) if facts.limits.rungs.has(rung) => {
                return Choice { verdict: verdict.ending_on(rung), copiers };
            }
            Ok(_) => verdict = verdict.passing(rung, Why::SwitchedOff),
            Err(why) => verdict = verdict.passing(rung, why),
        }
    }
    Choice { verdict, copiers: Copiers::Initiator }
}

fn need(condition: bool, otherwise: Why) -> Result<(), Why> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Only a sender can choose it, before the ladder is asked.
fn inline(facts: &Facts) -> Result<Copiers, Why> {
    need(facts.source.class.is_host(), Why::GpuMemory)?;
    Err(if facts.len > facts.limits.inline_max { Why::TooLarge } else { Why::Announced })
}

fn local(facts: &Facts) -> Result<Copiers, Why> {
    need(facts.same_process, Why::TwoProcesses)?;
    need(!facts.refused.has(Route::Local), Why::Refused)?;
    let ends = [facts.source, facts.target];
    // No kernel can gather from pageable memory, or scatter to it.
    let needs_staging = ends.iter().any(|end| end.class == Class::Host)
        && ends.iter().any(|end| !end.class.is_host())
        && facts.run_len() != u64::MAX;
    need(ends.iter().all(|end| end.addressable) && !needs_staging, Why::Scattered)?;
    Ok(Copiers::Initiator)
}

fn shared_heap(facts: &Facts) -> Result<Copiers, Why> {
    let Facts { source, target, .. } = *facts;
    need(source.class.is_host() && target.class.is_host(), Why::GpuMemory)?;
    need(source.in_heap || target.in_heap, Why::NotInHeap)?;
    need(facts.run_len() >= HEAP_RUN_MIN, Why::Scattered)?;
    let routes =
        [source.in_heap.then_some(Route::HeapPull), target.in_heap.then_some(Route::HeapPush)];
    facts.copiers(routes, facts.way.copiers())
}

fn kernel_copy(facts: &Facts) -> Result<Copiers, Why> {
    need(facts.source.class.is_host() && facts.target.class.is_host(), Why::GpuMemory)?;
    need(facts.len >= facts.limits.kernel_copy_min, Why::TooSmall)?;
    need(facts.run_len() >= KERNEL_RUN_MIN, Why::Scattered)?;
    let routes = [Some(Route::KernelPull), facts.limits.kernel_push.then_some(Route::KernelPush)];
    let copiers = facts.copiers(routes, facts.way.copiers())?;
    need(!facts.way.is_staged(), Why::Slower).map(|()| copiers)
}

fn gpu_ipc(facts: &Facts) -> Result<Copiers, Why> {
    let Facts { source, target, refused, .. } = *facts;
    // A process whose own buffer is plain host memory is never asked to copy on a GPU.
    need(source.class != Class::Host && target.class != Class::Host, Why::HostMemory)?;
    need(!source.class.is_host() || !target.class.is_host(), Why::HostMemory)?;
    need(facts.len <= facts.limits.gpu_ipc_max, Why::TooLarge)?;
    let (pull, push) = (source.exportable, target.exportable);
    let was_refused = refused.has(Route::GpuPull) || refused.has(Route::GpuPush);
    need(pull || push, if was_refused { Why::Refused } else { Why::NotExportable })?;
    // A process cannot open its own handle.
    need(!facts.same_process, Why::Refused)?;
    let routes = [pull.then_some(Route::GpuPull), push.then_some(Route::GpuPush)];
    facts.copiers(routes, if facts.shared_gpu { Copiers::Either } else { Copiers::Target })
}

fn gpu_bounce(facts: &Facts) -> Result<Copiers, Why> {
    need(!facts.source.class.is_host() && !facts.target.class.is_host(), Why::HostMemory)?;
    // The rung costs a shared GPU one change of process, and so does any copy of managed memory.
    let managed = [facts.source, facts.target].iter().any(|end| end.class == Class::Managed);
    let is_cheap = managed || facts.concurrent_gpu;
    let least = facts.limits.gpu_bounce_min.min(if is_cheap { EARLY_BOUNCE_MIN } else { u64::MAX });
    need(facts.len >= least, Why::TooSmall)?;
    need(facts.len <= facts.limits.gpu_ipc_max, Why::TooLarge)?;
    // It opens a handle too, so it is off wherever that rung is.
    need(facts.limits.rungs.has(Rung::GpuIpc), Why::SwitchedOff)?;
    need(!facts.same_process && !facts.refused.has(Route::Bounce), Why::Refused)?;
    Ok(Copiers::Initiator)
}
