//! With any limits, buffers and faults, messages arrive whole and in order, or fail truthfully.
//! Each rank has an `Endpoint` or a `SharedEndpoint`.

use std::cell::RefCell;
use std::collections::HashMap;

use nearwire::sim::{Live, Outcome};
use nearwire::{Error, ErrorKind, Rung};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::plan::{Plan, message, plans};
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

fn check(plan: &Plan) {
    let (outcome, logs) = run(plan);
    for (rank, log) in logs.iter().enumerate() {
        assert!(log.finished || plan.has_death());
        check_order(plan, rank, log);
        if !plan.is_dying(rank) {
            check_errors(plan, rank, &logs);
        }
        if let Some(gpu) = log.gpu.as_ref().filter(|_| outcome.results[rank].is_some()) {
            assert_eq!(gpu.live(), Live::default(), "rank {rank} leaked: {:?}", gpu.failed_calls());
        }
    }
    (0..plan.messages.len()).for_each(|id| check_agreement(plan, id, &logs));
    plan.check_wake_ups(&outcome);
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
    let dying = |rank| plan.is_dying(rank);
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
        own.contains(&error.kind())
            || plan.explains(&[rank, peer], error.kind())
            || error.kind() == ErrorKind::PeerLost && !logs[peer].finished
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
    fn any_limits_and_buffers_deliver(plan in plans(0, message)) {
        check(&plan);
    }

    #[test]
    fn any_faults_deliver_or_fail_truthfully(plan in plans(4, message)) {
        check(&plan);
    }
}

/// The same sample shows that the plans reach what the properties are about.
#[test]
fn plans_replay_exactly_and_reach_every_rung_and_error() {
    let (mut runner, mut rungs, mut kinds) = (TestRunner::deterministic(), Vec::new(), Vec::new());
    for _ in 0..250 {
        let plan = plans(4, message).new_tree(&mut runner).unwrap().current();
        let [(first, logs), (second, _)] = [run(&plan), run(&plan)];
        assert_eq!(first, second, "{plan:?}");
        for (log, rank) in logs.iter().zip(&plan.ranks) {
            for (.., result) in &log.receives {
                match result {
                    Ok(status) => rungs.push((status.rung(), rank.shared)),
                    Err(error) => kinds.push(error.kind()),
                }
            }
        }
    }
    for (rung, shared) in Rung::ALL.iter().flat_map(|it| [(*it, false), (*it, true)]) {
        assert!(rungs.contains(&(rung, shared)), "no message went by {rung}; shared: {shared}");
    }
    use ErrorKind::{Driver, PeerLost, System, TimedOut, Truncated, Withdrawn};
    for kind in [Driver, PeerLost, System, TimedOut, Truncated, Withdrawn] {
        assert!(kinds.contains(&kind), "no receive failed as {kind:?}");
    }
}
