//! One rank's part in a trial: a checked message each way, and what became of the rung.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use nearwire::{Builder, Endpoint, ErrorKind, Rung, Status, Why, from, to};
use nearwire_testbed::app::{Allocator, App};
use serde::{Deserialize, Serialize};

use super::report::{Finding, Level, Outcome, Subject};
use super::{gpu, kernel_copy, settings};
use crate::memory::{Kind, Memory, pattern};

/// The id of a failure that only follows from the other rank's.
pub const ABANDONED: &str = "abandoned";

/// The rungs that can carry a kind to the same kind in another process.
pub fn rungs_for(kind: Kind) -> &'static [Rung] {
    use Rung::{GpuBounce, GpuIpc, Inline, KernelCopy, SharedHeap, Staged};
    match kind {
        Kind::Heap => &[Inline, SharedHeap, KernelCopy, Staged],
        Kind::Host | Kind::Gpu(Allocator::Pinned) => &[Inline, KernelCopy, Staged],
        Kind::Gpu(_) => &[GpuIpc, GpuBounce, Staged],
    }
}

pub fn bytes_for(rung: Rung) -> usize {
    if rung == Rung::Inline { 200 } else { 1 << 20 }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub job: String,
    pub rank: usize,
    pub subject: Subject,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Seen {
    pub outcome: Outcome,
    pub carried_by: Option<String>,
    pub findings: Vec<Finding>,
}

impl Seen {
    pub fn untried(why: Finding) -> Self {
        Self { outcome: Outcome::Untried, carried_by: None, findings: vec![why] }
    }
}

/// What a probe keeps between trials.
#[derive(Default)]
pub struct Rank {
    pub builder: Builder,
    pub gpu: Option<Arc<dyn App>>,
}

impl Rank {
    pub fn try_rung(&self, order: &Order) -> Result<Seen, Finding> {
        self.attempt(order).map_err(|error| {
            let kind = error.downcast_ref().map(nearwire::Error::kind);
            let id = if kind == Some(ErrorKind::PeerLost) { ABANDONED } else { "failed" };
            let finding = Finding::of_error(Level::Error, id, &error);
            // With each trial's own name in it, one cause would be listed as many.
            Finding { cause: finding.cause.replace(&order.job, "doctor"), ..finding }
        })
    }

    fn attempt(&self, order: &Order) -> Result<Seen> {
        let kind = Kind::parse(&order.subject.kind).map_err(|why| anyhow!(why))?;
        let rung = Rung::ALL.iter().find(|rung| rung.name() == order.subject.rung);
        let rung = *rung.context("there is no such rung")?;
        // Each trial has endpoints of its own, so that it meets its own refusals.
        let mut endpoint = self.aimed_at(rung).job(&order.job, order.rank, 2).open()?;
        let len = bytes_for(rung);

        let memory = Memory::new(kind, len, &endpoint, self.gpu.as_ref());
        let (peer, mut peer_has_memory) = (1 - order.rank, [0_u8]);
        let mut told = endpoint.isend(vec![u8::from(memory.is_ok())], to(peer));
        endpoint.recv(&mut peer_has_memory, from(peer))?;
        endpoint.wait(&mut told)?;
        let mut memory = match memory {
            Ok(memory) if peer_has_memory == [1] => memory,
            Ok(_) => {
                return Ok(Seen { outcome: Outcome::Untried, carried_by: None, findings: vec![] });
            }
            Err(error) => return Ok(Seen::untried(gpu::no_memory(&error))),
        };

        let status = exchange(&mut endpoint, &mut memory, len)?;
        let counters = endpoint.counters()?;
        let refusals = counters.refusals().iter().filter(|refusal| refusal.rung() == rung);
        let causes: Vec<_> = refusals.map(nearwire::Refusal::cause).collect();
        let (outcome, findings) = judge(kind, rung, &status, &causes);
        Ok(Seen { outcome, carried_by: Some(status.rung().to_string()), findings })
    }

    /// Switches the higher rungs off, and leaves the choice neither to length nor to timing. What
    /// the user has switched off or limited stays so.
    fn aimed_at(&self, rung: Rung) -> Builder {
        let higher = Rung::ALL.iter().take_while(|it| **it != rung);
        // gpu-bounce is off wherever gpu-ipc is.
        let higher = higher.filter(|it| (**it, rung) != (Rung::GpuIpc, Rung::GpuBounce));
        let given = settings::value("NEARWIRE_RUNGS").unwrap_or_default();
        let rungs = higher.fold(given, |rungs, it| format!("{rungs},-{it}"));
        let is_left_to_us = |name: &&str| {
            settings::value(name).is_none_or(|value| value.trim().eq_ignore_ascii_case("auto"))
        };
        let minimums = ["NEARWIRE_KERNEL_COPY_MIN", "NEARWIRE_GPU_BOUNCE_MIN"].into_iter();
        let builder = self.builder.clone().set("rungs", rungs);
        minimums.filter(is_left_to_us).fold(builder, |builder, name| builder.set(name, "0"))
    }
}

/// Each rank sends in turn. Returns the status of the message that this one received.
fn exchange(endpoint: &mut Endpoint, memory: &mut Memory, len: usize) -> Result<Status> {
    let (peer, bytes) = (1 - endpoint.rank(), pattern(len));
    let send = |endpoint: &mut Endpoint, memory: &mut Memory| {
        memory.write(&bytes)?;
        anyhow::Ok(endpoint.send(&memory.raw(0..len), to(peer))?)
    };
    if peer == 1 {
        send(endpoint, memory)?;
    }
    memory.write(&bytes.iter().map(|byte| !byte).collect::<Vec<_>>())?;
    let status = endpoint.recv(&mut memory.raw(0..len), from(peer))?;
    memory.check(len)?;
    if peer == 0 {
        send(endpoint, memory)?;
    }
    endpoint.barrier()?;
    Ok(status)
}

fn judge(
    kind: Kind,
    rung: Rung,
    status: &Status,
    causes: &[&nearwire::Error],
) -> (Outcome, Vec<Finding>) {
    let refusal = |cause: &&nearwire::Error| {
        // The two ranks are alike, so which of them met it does not matter.
        let text = cause.to_string().replace("in rank 0: ", "").replace("in rank 1: ", "");
        Finding::new(Level::Warning, "refused", text).with_call(cause.call(), cause.code())
    };
    let mut refusals: Vec<_> = causes.iter().map(refusal).collect();
    if rung == Rung::KernelCopy {
        refusals = kernel_copy::explain(refusals, status.rung() == rung);
    }
    let why = status.passed_over().find_map(|(passed, why)| (passed == rung).then_some(why));
    match why {
        _ if status.rung() == rung => (Outcome::Ok, refusals),
        None => (Outcome::Unneeded, refusals),
        Some(Why::NotExportable) => (Outcome::Unexportable, vec![gpu::unexportable(kind, causes)]),
        Some(Why::Refused) if !refusals.is_empty() => (Outcome::Refused, refusals),
        Some(why) => match ruling_setting(rung, why) {
            Some(finding) => (Outcome::Off, vec![finding]),
            None => {
                let cause = format!("the ladder passed it over ({why})");
                (Outcome::Refused, vec![Finding::new(Level::Warning, "refused", cause)])
            }
        },
    }
}

/// The user's variable that is behind this reason, if one is.
fn ruling_setting(rung: Rung, why: Why) -> Option<Finding> {
    let name = match (rung, why) {
        (_, Why::SwitchedOff) => "NEARWIRE_RUNGS",
        (Rung::Inline, Why::TooLarge) => "NEARWIRE_EAGER_LIMIT",
        (Rung::Inline, Why::Announced) => "NEARWIRE_UNEXPECTED_LIMIT",
        (Rung::KernelCopy, Why::TooSmall) => "NEARWIRE_KERNEL_COPY_MIN",
        (Rung::GpuBounce, Why::TooSmall) => "NEARWIRE_GPU_BOUNCE_MIN",
        (Rung::GpuIpc | Rung::GpuBounce, Why::TooLarge) => "NEARWIRE_GPU_IPC_LIMIT",
        _ => return None,
    };
    let effect = match why {
        Why::SwitchedOff => "switches it off".to_owned(),
        _ => format!("rules it out for {} bytes", bytes_for(rung)),
    };
    let cause = format!("{name}={:?} {effect}", settings::value(name)?);
    Some(Finding::new(Level::Warning, "switched-off", cause).cured_by(format!("unset {name}")))
}
