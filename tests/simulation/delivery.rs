//! With any limits, buffers and faults, messages arrive whole and in order, or fail truthfully.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use nearwire::sim::{Fault, Live, Outcome};
use nearwire::{Error, ErrorKind, Rung};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::plan::{Plan, plans};
use crate::traffic::{Log, delivered, take_part};

fn run(plan: &Plan) -> (Outcome<()>, Vec<Log>) {
    let logs = vec![RefCell::default(); plan.ranks.len()];
    let outcome =
        plan.simulation().run(plan.seed, |rank| take_part(plan, rank, &logs[rank.index()]));
    let logs: Vec<_> = logs.into_iter().map(RefCell::into_inner).collect();
    let said = || {
        logs.iter().map(|it| (&it.sends, &it.receives, it.gpu.as_ref().map(|it| it.failed_calls())))
    };
    (outcome.unwrap_or_else(|failure| panic!("{failure}\n{:?}", said().collect::<Vec<_>>())), logs)
}

fn is_death(fault: Fault) -> bool {
    matches!(fault, Fault::Kill | Fault::Die(_))
}

/// What a process sees or sends after its own death has been noticed counts for nothing.
fn is_dying(plan: &Plan, rank: usize) -> bool {
    plan.has_fault(&[rank], |it| matches!(it, Fault::Die(_)))
}

fn check(plan: &Plan) {
    let (outcome, logs) = run(plan);
    let everyone: Vec<_> = (0..logs.len()).collect();
    for (rank, log) in logs.iter().enumerate() {
        assert!(log.finished || plan.has_fault(&everyone, is_death));
        check_order(plan, rank, log);
        if !is_dying(plan, rank) {
            check_errors(plan, rank, &logs);
        }
        if let Some(gpu) = log.gpu.as_ref().filter(|_| outcome.results[rank].is_some()) {
            assert_eq!(gpu.live(), Live::default(), "rank {rank} leaked: {:?}", gpu.failed_calls());
        }
    }
    (0..plan.messages.len()).for_each(|id| check_agreement(plan, id, &logs));
    // A sleeper looks around every 50 ms, which would hide a lost wake-up.
    if !plan.has_fault(&everyone, |it| is_death(it) || matches!(it, Fault::Stop(_))) {
        assert!(outcome.longest_lull < Duration::from_millis(40), "a wake-up was lost");
    }
}

fn check_agreement(plan: &Plan, id: usize, logs: &[Log]) {
    let message = &plan.messages[id];
    let (source, target) = (&logs[message.source], &logs[message.target]);
    let received = target.receives.iter().filter_map(|(.., result)| delivered(result));
    let received: Vec<_> = received.filter(|status| status.data() as usize == id).collect();
    assert!(received.len() <= 1, "message {id} arrived twice");
    for status in &received {
        assert_eq!(
            (status.peer(), status.tag(), status.len()),
            (message.source, message.tag, message.len)
        );
    }
    let dying = |rank| is_dying(plan, rank);
    match source.sends.iter().find(|(other, _)| *other == id).map(|(_, result)| result) {
        Some(Ok(_)) if target.finished && !dying(message.source) && !dying(message.target) => {
            assert!(!received.is_empty(), "message {id} was sent and lost: {:#?}", target.receives);
        }
        Some(Err(error)) => assert!(received.is_empty(), "message {id} arrived, and yet {error:?}"),
        _ => {}
    }
}

fn check_order(plan: &Plan, rank: usize, log: &Log) {
    let mut receives: Vec<_> = log.receives.iter().collect();
    receives.sort_by_key(|(_, posted, _)| *posted);
    let mut latest = HashMap::new();
    for (stream, _, result) in &receives {
        // A receive that gives its message back cannot undo the matches of those behind it.
        let gave_back = receives.iter().any(|(other, _, result)| {
            other == stream
                && delivered(result).is_none()
                && result.as_ref().is_err_and(|it| it.status().is_some())
        });
        if let Some(status) =
            delivered(result).filter(|_| plan.ranks[rank].window == 1 || !gave_back)
        {
            assert!(
                latest.insert(stream, status.data()) < Some(status.data()),
                "overtaken: {receives:#?}"
            );
        }
    }
}

/// Each error must have a cause in the plan.
fn check_errors(plan: &Plan, rank: usize, logs: &[Log]) {
    let explained = |peer: usize, error: &Error, own: &[ErrorKind]| {
        let has = |such: fn(Fault) -> bool| plan.has_fault(&[rank, peer], such);
        own.contains(&error.kind())
            || match error.kind() {
                ErrorKind::PeerLost => has(is_death) || !logs[peer].finished,
                ErrorKind::Driver => has(|it| matches!(it, Fault::FailDriverCall { .. })),
                ErrorKind::System => has(|it| matches!(it, Fault::ExhaustMemoryAfter(_))),
                _ => false,
            }
    };
    for (id, result) in &logs[rank].sends {
        let (message, Err(error)) = (&plan.messages[*id], result) else { continue };
        let own = message.timeouts[0].map(|_| ErrorKind::TimedOut);
        assert!(explained(message.target, error, own.as_slice()), "message {id}: {error:?}");
    }
    for ((peer, _), _, result) in &logs[rank].receives {
        let Err(error) = result else { continue };
        let mut own = vec![ErrorKind::Truncated, ErrorKind::TimedOut, ErrorKind::Cancelled];
        match error.status() {
            // The peer may have left with nothing more to send.
            None => own.push(ErrorKind::PeerLost),
            Some(status) if plan.messages[status.data() as usize].timeouts[0].is_some() => {
                own.extend([ErrorKind::Withdrawn, ErrorKind::PeerLost]);
            }
            Some(_) => {}
        }
        assert!(explained(*peer, error, &own), "rank {rank}: {error:?}");
    }
}

proptest! {
    #![proptest_config(crate::config(300))]

    #[test]
    fn any_limits_and_buffers_deliver(plan in plans(0)) {
        check(&plan);
    }

    #[test]
    fn any_faults_deliver_or_fail_truthfully(plan in plans(4)) {
        check(&plan);
    }
}

/// The same sample shows that the plans reach what the properties are about.
#[test]
fn plans_replay_exactly_and_reach_every_rung_and_error() {
    let (mut runner, mut rungs, mut kinds) = (TestRunner::deterministic(), Vec::new(), Vec::new());
    for _ in 0..150 {
        let plan = plans(4).new_tree(&mut runner).unwrap().current();
        let [(first, logs), (second, _)] = [run(&plan), run(&plan)];
        assert_eq!(first, second, "{plan:?}");
        for (.., result) in logs.iter().flat_map(|log| &log.receives) {
            match result {
                Ok(status) => rungs.push(status.rung()),
                Err(error) => kinds.push(error.kind()),
            }
        }
    }
    for rung in Rung::ALL {
        assert!(rungs.contains(rung), "no message went by {rung}");
    }
    use ErrorKind::{Driver, PeerLost, System, TimedOut, Truncated, Withdrawn};
    for kind in [Driver, PeerLost, System, TimedOut, Truncated, Withdrawn] {
        assert!(kinds.contains(&kind), "no receive failed as {kind:?}");
    }
}
