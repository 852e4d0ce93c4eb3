//! Two processes lay their mailboxes over a named segment that they own, as an embedder with
//! shared memory of its own would. One sends records, and the other sends each back reversed.
//!
//! ```text
//! cargo run -p nearwire-shm --example owned_segment
//! ```
//!
//! The mailbox only moves records. Naming the segment, reserving its pages, removing it after a
//! kill and noticing a peer's death are then the owner's jobs.
#![allow(unsafe_code, reason = "views a mapping")]

use std::error::Error;
use std::process::Command;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use nearwire_shm::{Full, Layout, Mailbox, Mapped, Memory, Polled, Sleep, Wake};
use shared_memory::{Shmem, ShmemConf};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Tells the second process the segment's name.
const SEGMENT: &str = "OWNED_SEGMENT";
const RECORDS: usize = 500;
const PATIENCE: Duration = Duration::from_secs(60);
/// Each inbox has one sender.
const LANE: usize = 0;

/// Both sides poll, so neither ever needs waking.
struct Awake;

impl Wake for Awake {
    fn wake(&self, _: Sleep) {}
}

/// One process's mailbox. It is dropped before the segment that it lies in.
struct Side {
    mailbox: Mailbox<Mapped>,
    segment: Shmem,
}

impl Side {
    /// Makes the segment, or opens the one of this name. Each side has half of it as its inbox.
    fn new(name: Option<&str>) -> Result<Self> {
        let layout = Layout::mailbox(1).ok_or("no such layout")?;
        let half = layout.bytes().next_multiple_of(4096);
        // A new segment is zeroed, as an inbox must be.
        let (segment, ours) = match name {
            None => (ShmemConf::new().size(2 * half).create()?, 0),
            Some(name) => (ShmemConf::new().os_id(name).open()?, 1),
        };
        let base = NonNull::new(segment.as_ptr()).ok_or("the segment is not mapped")?;
        // SAFETY: the mapping outlives the mailbox, which is all that touches it.
        let whole = unsafe { Mapped::new(base, segment.len()) };
        let mut mailbox = Mailbox::new(whole.slice(ours * half, half), layout);
        mailbox.attach(LANE, LANE, whole.slice((1 - ours) * half, half), Arc::new(Awake), false);
        Ok(Self { mailbox, segment })
    }

    fn send(&mut self, body: &[u8]) -> Result<()> {
        retry(|| match self.mailbox.send(LANE, 0, &[], body) {
            Ok(_) => Ok(Some(())),
            Err(Full::Lane | Full::Staging) => Ok(None),
            Err(Full::Never) => Err("the record is too long".into()),
        })
    }

    fn receive(&mut self) -> Result<Vec<u8>> {
        retry(|| match self.mailbox.poll() {
            Polled::Record(record) => {
                let mut body = vec![0; record.body.len()];
                record.body.read(0, &mut body);
                self.mailbox.release(&record);
                Ok(Some(body))
            }
            Polled::Empty | Polled::News => Ok(None),
            Polled::Corrupt(_) => Err("the other process has corrupted its lane".into()),
        })
    }
}

fn retry<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        match attempt()? {
            Some(done) => return Ok(done),
            None => thread::yield_now(),
        }
    }
    Err("the other process does not answer".into())
}

/// Plays this process's part. The first starts `second`, and returns the segment's name.
pub fn run(mut second: Command) -> Result<Option<String>> {
    if let Ok(name) = env::var(SEGMENT) {
        let mut side = Side::new(Some(&name))?;
        for _ in 0..RECORDS {
            let mut body = side.receive()?;
            body.reverse();
            side.send(&body)?;
        }
        return Ok(None);
    }
    let mut side = Side::new(None)?;
    let name = side.segment.get_os_id().to_owned();
    let mut second = second.env(SEGMENT, &name).spawn()?;
    // The short ones travel in the lane, and the long ones in staging buffers.
    for len in (0..RECORDS).map(|record| record * record / 4) {
        let body: Vec<u8> = (len..2 * len).map(|at| (at % 251) as u8).collect();
        side.send(&body)?;
        assert!(side.receive()?.iter().eq(body.iter().rev()), "{len} bytes came back wrong");
    }
    if second.wait()?.success() { Ok(Some(name)) } else { Err("the other process failed".into()) }
}

fn main() -> Result<()> {
    if let Some(name) = run(Command::new(env::current_exe()?))? {
        println!("{RECORDS} records went there and back through {name}");
    }
    Ok(())
}
