//! Whether there is a GPU, why not, and what its allocators cannot do.

use std::env;
use std::path::Path;
use std::sync::Arc;

use nearwire_testbed::app::{self, Allocator, App};

use super::errands::Errand;
use super::pair::Pair;
use super::probe::{CRASHED, HUNG, Prober};
use super::report::{Finding, Gpu, Level, Report};
use super::trial::Rank;
use crate::memory::{Kind, simulated_gpu};

/// The variables that choose which GPUs a process sees.
const FILTERS: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

/// Tries the GPU kinds, or says why that cannot be done.
pub fn examine(prober: &Prober, simulated: bool, report: &mut Report) {
    let mut pair = Pair::new(prober, Some(simulated));
    match pair.start() {
        Ok(gpu) => {
            report.gpu = gpu;
            pair.try_kinds(Kind::all().filter(|kind| kind.is_gpu()), report);
        }
        Err(why) if [HUNG, CRASHED].contains(&&*why.id) => {
            report.note(why.during("starting the GPU"))
        }
        Err(why) => report.note(hidden(prober, &why).unwrap_or(why)),
    }
}

/// A variable is blamed only if a GPU appears without it.
fn hidden(prober: &Prober, why: &Finding) -> Option<Finding> {
    let set: Vec<_> = FILTERS.iter().filter_map(|it| Some((*it, env::var_os(it)?))).collect();
    if set.is_empty() || why.id == "no-driver" {
        return None;
    }
    let shown = |without: &[(&str, _)]| {
        let prober = prober.without(without.iter().map(|(name, _)| *name));
        prober.once::<Gpu>(&Errand::StartGpu { simulated: false }).ok()
    };
    let mut suspects = set.chunks(1).chain((set.len() > 1).then_some(&set[..]));
    let (guilty, gpu) = suspects.find_map(|it| Some((it, shown(it)?)))?;
    let given: Vec<_> = guilty.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
    let names: Vec<_> = guilty.iter().map(|(name, _)| *name).collect();
    let reason = format!("{} hides the {}", given.join(" with "), gpu.name);
    let finding = Finding { level: Level::Warning, ..why.clone() }.because("gpu-hidden", reason);
    Some(finding.cured_by(format!("unset {}, or name a GPU that exists", names.join(" "))))
}

/// A probe's errand.
pub fn start(simulated: bool, rank: &mut Rank) -> Result<Gpu, Finding> {
    let (builder, gpu) = if simulated { simulated_gpu() } else { (rank.builder.clone(), real()?) };
    // A driver can start, and then give no process a context.
    gpu.free_memory().map_err(|error| unusable(&error))?;
    let drivers = gpu.gpus().describe();
    let driver = drivers.split([';', ',']).find_map(|it| it.split_once(" with ")).map(|it| it.0);
    let driver = driver.unwrap_or(&drivers).trim().to_owned();
    let found = Gpu { name: gpu.name(), driver, count: gpu.gpu_count(), simulated };
    *rank = Rank { builder, gpu: Some(gpu) };
    Ok(found)
}

fn real() -> Result<Arc<dyn App>, Finding> {
    let mut failures = Vec::new();
    for start in [app::cuda, app::hip] {
        match start() {
            Ok(gpu) if gpu.gpu_count() != 0 => return Ok(gpu),
            Ok(_) => failures.push(no_device("the GPU driver shows no device")),
            Err(error) if error.call().is_some() => failures.push(unusable(&error)),
            Err(error) => failures.push(Finding::new(Level::Note, "no-driver", error)),
        }
    }
    let causes: Vec<_> = failures.iter().map(|it| it.cause.clone()).collect();
    let loaded = failures.into_iter().find(|it| it.id != "no-driver");
    Err(loaded.unwrap_or_else(|| no_driver(&causes.join("; "))))
}

fn no_driver(cause: &str) -> Finding {
    // AMD's /dev/kfd is no such sign, since every laptop with its graphics has it.
    if Path::new("/dev/nvidiactl").exists() {
        return Finding::new(
            Level::Warning,
            "no-driver",
            format!("{cause}; yet /dev/nvidiactl exists"),
        )
        .cured_by("put the driver's libcuda.so.1 in a folder of LD_LIBRARY_PATH");
    }
    Finding::new(Level::Note, "no-driver", cause)
        .cured_by("for GPU buffers, install the driver, or start the container with --gpus all")
}

fn no_device(cause: impl std::fmt::Display) -> Finding {
    Finding::new(Level::Note, "no-device", cause).cured_by(
        "if the machine has a GPU, give this job or container access to it; `nvidia-smi` or \
         `rocminfo` should list it",
    )
}

/// A driver that is there, and has refused a call.
fn unusable(error: &nearwire_ipc::Error) -> Finding {
    let broken = Finding::new(Level::Warning, "driver-failed", error);
    let is_cuda = error.call().is_some_and(|call| call.starts_with("cu"));
    let explained = |reason, cure| broken.clone().because("driver-failed", reason).cured_by(cure);
    let finding = match error.code() {
        Some(100) => no_device(error),
        Some(2) => broken.cured_by("free some of the GPU's memory"),
        Some(46) if is_cuda => explained(
            "the GPU is busy or unavailable",
            "if `nvidia-smi` shows an exclusive compute mode, use MPS or the default mode",
        ),
        Some(802) if is_cuda => explained(
            "the system is not ready",
            "start the driver's daemons, such as nvidia-fabricmanager",
        ),
        Some(803 | 804) if is_cuda => explained(
            "libcuda does not fit the kernel's driver",
            "use the libcuda that came with that driver, or reboot if it has just been upgraded",
        ),
        _ => broken,
    };
    finding.with_call(error.call(), error.code())
}

/// An allocator has failed. One that this GPU does not have is no fault.
pub fn no_memory(error: &anyhow::Error) -> Finding {
    let finding = Finding::of_error(Level::Warning, "no-memory", error);
    let from_driver = error.is::<nearwire_ipc::Error>();
    match finding.code {
        None | Some(500 | 801) if from_driver => {
            Finding { level: Level::Note, id: "no-allocator".to_owned(), ..finding }
        }
        _ => finding,
    }
}

/// Memory that has no handle: by its nature, or against what its allocator was asked for.
pub fn unexportable(kind: Kind, causes: &[&nearwire::Error]) -> Finding {
    let own = || format!("this {kind} memory has no handle that another process could open");
    let cause = causes.first().map_or_else(own, |it| it.to_string());
    let finding = Finding::new(Level::Note, "unexportable", cause);
    match kind {
        Kind::Gpu(Allocator::Pool) => finding
            .cured_by("call `make_pool_exportable` before cudaMallocAsync, or use cudaMalloc"),
        Kind::Gpu(Allocator::VmmPrivate) => {
            finding.cured_by("ask cuMemCreate for CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR")
        }
        Kind::Gpu(Allocator::Managed) => finding.cured_by("use cudaMalloc at one end at least"),
        _ => Finding { level: Level::Warning, ..finding }
            .because("unexportable", format!("{kind} memory should have one")),
    }
}
