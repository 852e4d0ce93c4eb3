//! Runs the example of a mailbox in a segment that its embedder owns.

#[path = "../examples/owned_segment.rs"]
#[allow(dead_code, reason = "the example's `main`")]
mod example;

use std::process::{Command, Stdio};

use shared_memory::ShmemConf;

#[test]
fn two_processes_exchange_records_through_a_named_segment_and_remove_it() {
    let mut second = Command::new(std::env::current_exe().unwrap());
    second.stdout(Stdio::null());
    if let Some(name) = example::run(second).unwrap() {
        assert!(ShmemConf::new().os_id(name).open().is_err());
    }
}
