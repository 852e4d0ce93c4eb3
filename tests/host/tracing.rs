//! Each decision of the ladder is an event for a subscriber, and a line of `NEARWIRE_TRACE`.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use nearwire::{Rung, from, to};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::common::*;
use crate::restrictions::deny;

/// Passes on each event of the documented target, as its level and its fields.
struct Listener<F>(F);

impl<F: Fn(String) + 'static> Subscriber for Listener<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "nearwire"
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        self.0(line.replace('"', ""));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Rank 0 sends two eager messages, one from the shared heap and one that meets a refusal.
fn exchange(me: &Rank) {
    deny(libc::SYS_process_vm_readv, libc::EPERM);
    let mut endpoint = me.builder().set("kernel_copy_push", "off").open().unwrap();
    if me.rank == 0 {
        give(&mut endpoint, 1, 1, 8);
        give(&mut endpoint, 1, 2, 4 * KIB);
        let mut shared = endpoint.alloc(MIB).unwrap();
        shared.copy_from_slice(&pattern(3, MIB));
        endpoint.send(&shared, to(1).tag(3)).unwrap();
        give(&mut endpoint, 1, 4, MIB);
    } else {
        let rungs = [(1, 8), (2, 4 * KIB), (3, MIB), (4, MIB)]
            .map(|(tag, len)| expect(&mut endpoint, from(0), tag, len).rung());
        assert_eq!(rungs, [Rung::Inline, Rung::Staged, Rung::SharedHeap, Rung::Staged]);
    }
    me.meet("done");
}

#[track_caller]
fn assert_starts(lines: &[&str], starts: &[&str]) {
    let fit = lines.iter().zip(starts).all(|(line, start)| line.starts_with(start));
    assert!(fit && lines.len() == starts.len(), "{lines:#?} should start with {starts:#?}");
}

#[test]
fn a_subscriber_sees_each_choice_refusal_and_fallback() {
    let logs = Cast::new(2).run(|me| {
        let events = Arc::new(Mutex::new(Vec::new()));
        let heard = Arc::clone(&events);
        let listener = Listener(move |line| heard.lock().unwrap().push(line));
        tracing::subscriber::set_global_default(listener).unwrap();
        exchange(me);
        let events = events.lock().unwrap();
        let events: Vec<_> = events.iter().map(String::as_str).collect();
        let (mib, top) = ("rank=1 peer=0 outbound=false len=1048576", "inline: too large");
        let above = format!("passed_over={top}, local: two processes");
        let sender = [
            "TRACE message=eager rank=0 peer=1 len=8 rung=inline passed_over=",
            &format!("TRACE message=eager rank=0 peer=1 len=4096 rung=staged passed_over={top}"),
        ];
        let receiver = [
            &*format!(
                "TRACE message=chosen {mib} source=heap target=host rung=shared-heap {above}"
            ),
            &format!("TRACE message=chosen {mib} source=host target=host rung=kernel-copy {above}"),
            "DEBUG message=refused rank=1 peer=0 rung=kernel-copy cause=",
            &format!(
                "DEBUG message=fallback {mib} source=host target=host rung=staged {above}, \
                 shared-heap: not in the shared heap, kernel-copy: refused, gpu-ipc: host memory"
            ),
        ];
        assert_starts(&events, [&sender[..], &receiver][me.rank]);
        assert!(me.rank == 0 || events[2].ends_with(" call=process_vm_readv code=1"));
    });
    assert!(logs.iter().flatten().all(String::is_empty), "{logs:?}");
}

#[test]
fn a_subscriber_that_panics_costs_no_message() {
    ranks(2, |me| {
        tracing::subscriber::set_global_default(Listener(|line| panic!("{line}"))).unwrap();
        exchange(me);
    });
}

#[test]
fn the_variable_prints_the_same_decisions() {
    let Some(logs) = Cast::new(2).env("NEARWIRE_TRACE", "on").run(exchange) else { return };
    let lines = |rank: usize| logs[rank].lines().collect::<Vec<_>>();
    let sender = [
        "nearwire: rank 0: 8 bytes to peer 1, eager: inline",
        "nearwire: rank 0: 4 KiB to peer 1, eager: staged, not inline (too large)",
    ];
    let receiver = [
        "nearwire: rank 1: 1 MiB from peer 0, heap to host: shared-heap, not inline (too large)",
        "nearwire: rank 1: 1 MiB from peer 0, host to host: kernel-copy, not inline (too large)",
        "nearwire: rank 1: kernel-copy with peer 0 was refused: process_vm_readv",
        "nearwire: rank 1: 1 MiB from peer 0, host to host: falls back to staged, not inline",
    ];
    assert_starts(&lines(0), &sender);
    assert_starts(&lines(1), &receiver);
}
