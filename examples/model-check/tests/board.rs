//! Single loads and stores, in every order that the memory model allows.

use std::process::Command;

use model_check::{Version, board};
use nearwire_shm::model::loom::thread;
use nearwire_shm::model::{self, Region};

fn check(version: Version) -> usize {
    model::check(move || {
        let [mut reader, mut writer] = model::ranks();
        let shared = Region::new(board::BYTES);
        let theirs = shared.clone();
        let writing = thread::spawn(move || {
            board::post(&mut writer.mailbox, 0, &theirs, 42, version).unwrap();
        });
        assert_eq!(reader.receive().kind, board::POSTED);
        assert_eq!(board::read(&shared), 42);
        writing.join().unwrap();
    })
}

#[test]
fn the_corrected_version_passes() {
    assert!(check(Version::Corrected) > 1);
}

#[test]
#[ignore = "fails on purpose; `loom_finds_the_planted_bug` runs it"]
fn planted() {
    check(Version::Planted);
}

/// A failing model may abort, so it gets a process of its own.
#[test]
fn loom_finds_the_planted_bug() {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["planted", "--exact", "--ignored", "--nocapture"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("Causality violation"), "{said}");
}
