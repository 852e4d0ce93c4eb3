//! Replays the committed inputs, without libFuzzer.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

type Target = fn(&[u8]);

const TARGETS: [(&str, Target); 5] = [
    ("endpoint", nearwire_fuzz::endpoint),
    ("link", nearwire_fuzz::link),
    ("handshake", nearwire_fuzz::handshake),
    ("names", nearwire_fuzz::names),
    ("settings", nearwire_fuzz::settings),
];

/// One test, because the handshake's target counts the descriptors of the whole process.
#[test]
fn every_input_passes() {
    for (name, target) in TARGETS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
        let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
        assert!(!paths.is_empty(), "{name} has no inputs");
        for path in paths {
            let (bytes, (passed, outcome)) = (fs::read(&path).unwrap(), mpsc::channel());
            thread::spawn(move || {
                target(&bytes);
                passed.send(())
            });
            let outcome = outcome.recv_timeout(Duration::from_secs(60));
            assert_eq!(outcome, Ok(()), "{} panicked or hung", path.display());
        }
    }
}
