//! Two probes that try rungs together. They are siblings, as the ranks of a launcher are, since a
//! parent has rights over its child that a rank does not have over its peer.

use std::time::SystemTime;

use serde::de::DeserializeOwned;

use super::errands::Errand;
use super::probe::{CRASHED, HUNG, Probe, Prober};
use super::report::{Finding, Gpu, Level, Outcome, Report, Subject, Trial};
use super::trial::{ABANDONED, Order, Seen, bytes_for, rungs_for};
use crate::memory::Kind;

/// Each hang costs the whole timeout, so after this many the pair's other trials are left out.
const MOST_HANGS: usize = 3;

pub struct Pair<'a> {
    prober: &'a Prober,
    /// Whether the GPU is simulated, if the probes are to start one.
    gpu: Option<bool>,
    probes: Option<[Probe; 2]>,
    hangs: usize,
}

impl<'a> Pair<'a> {
    pub fn new(prober: &'a Prober, gpu: Option<bool>) -> Self {
        Self { prober, gpu, probes: None, hangs: 0 }
    }

    /// Starts the probes, and their GPU if they are to have one.
    pub fn start(&mut self) -> Result<Option<Gpu>, Finding> {
        self.probes = Some([self.prober.start()?, self.prober.start()?]);
        let Some(simulated) = self.gpu else { return Ok(None) };
        let [gpu, _] = self.ask(|_| Errand::StartGpu { simulated })?;
        Ok(Some(gpu))
    }

    pub fn try_kinds(&mut self, kinds: impl Iterator<Item = Kind>, report: &mut Report) {
        for (kind, rung) in kinds.flat_map(|kind| rungs_for(kind).iter().map(move |it| (kind, *it)))
        {
            let subject = Subject { kind: kind.to_string(), rung: rung.to_string() };
            let seen = self.try_rung(&subject).unwrap_or_else(failed);
            let affects = || vec![subject.clone()];
            report
                .note_all(seen.findings.into_iter().map(|it| Finding { affects: affects(), ..it }));
            report.trials.push(Trial {
                subject,
                bytes: bytes_for(rung),
                simulated: self.gpu == Some(true),
                outcome: seen.outcome,
                carried_by: seen.carried_by,
            });
        }
    }

    fn try_rung(&mut self, subject: &Subject) -> Result<Seen, Finding> {
        if self.hangs >= MOST_HANGS {
            let cause = format!("not tried, since {MOST_HANGS} trials before it had hung");
            return Ok(Seen::untried(Finding::new(Level::Note, "skipped", cause)));
        }
        if self.probes.is_none() {
            self.start()?;
        }
        // The clock keeps it apart from the job of a doctor in another PID namespace.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let job = format!("doctor-{}-{now}", std::process::id());
        let order = |rank| Errand::Try(Order { job: job.clone(), rank, subject: subject.clone() });
        let [first, second]: [Seen; 2] = self.ask(order)?;
        let (mut worse, better) =
            if second.outcome > first.outcome { (second, first) } else { (first, second) };
        worse.findings.extend(better.findings);
        Ok(worse)
    }

    /// Gives each an errand. After a failure both are ended, and the next trial gets new ones.
    fn ask<T: DeserializeOwned>(
        &mut self,
        errand: impl Fn(usize) -> Errand,
    ) -> Result<[T; 2], Finding> {
        let probes = self.probes.as_mut().expect("the probes have been started");
        probes.iter_mut().enumerate().for_each(|(rank, probe)| probe.ask(&errand(rank)));
        let failures = match probes.each_mut().map(Probe::answer) {
            [Ok(first), Ok(second)] => return Ok([first, second]),
            answers => answers.map(Result::err),
        };
        self.end();
        self.hangs += usize::from(failures.iter().flatten().any(|it| it.id == HUNG));
        // One rank's failure leaves the other abandoned or waiting, which is not the cause.
        let directness = |finding: &Finding| match finding.id.as_str() {
            ABANDONED => 0,
            HUNG => 1,
            CRASHED => 3,
            _ => 2,
        };
        Err(failures.into_iter().flatten().max_by_key(directness).expect("one has failed"))
    }

    fn end(&mut self) {
        // Both first, since a process with a GPU takes a while to die.
        self.probes.iter_mut().flatten().for_each(Probe::kill);
        self.probes = None;
    }
}

impl Drop for Pair<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

fn failed(finding: Finding) -> Seen {
    let (outcome, id) = match finding.id.as_str() {
        HUNG => (Outcome::Hung, HUNG),
        CRASHED => (Outcome::Crashed, CRASHED),
        _ => (Outcome::Failed, "failed"),
    };
    Seen { outcome, carried_by: None, findings: vec![Finding { id: id.to_owned(), ..finding }] }
}
