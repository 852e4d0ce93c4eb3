//! Replays the committed inputs, without libFuzzer.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

/// Gives `target` each input of a packed corpus, and returns what it made of them.
fn replay<T: Send + 'static>(name: &str, target: fn(&[u8]) -> T) -> Vec<T> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("corpus/{name}.hex"));
    let packed = fs::read_to_string(path).unwrap();
    assert!(!packed.is_empty(), "{name} has no inputs");
    let run = |(line, number): (&str, usize)| {
        let (digits, label) = line.split_once(' ').unwrap_or((line, "an input"));
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        let bytes: Vec<_> = (0..digits.len()).step_by(2).map(byte).collect();
        let (passed, outcome) = mpsc::channel();
        thread::spawn(move || passed.send(target(&bytes)));
        let outcome = outcome.recv_timeout(Duration::from_secs(60));
        outcome.unwrap_or_else(|_| panic!("{name}.hex:{number}: {label} panicked or hung"))
    };
    packed.lines().zip(1..).map(run).collect()
}

/// One test, because the handshake's target counts the descriptors of the whole process.
#[test]
fn every_input_passes() {
    replay("endpoint", nearwire_fuzz::endpoint);
    replay("link", nearwire_fuzz::link);
    let connected = replay("handshake", nearwire_fuzz::handshake);
    assert!(connected.contains(&true), "no input gets through a handshake");
}
