//! Copies the ranks' pipes to our standard output and error.
//!
//! This has a thread of its own, so that a reader who stops reading holds up
//! the ranks' writes but never their supervision.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::Child;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{Errno, read, write};
use rustix::stdio::{stderr, stdout};

use super::lines::{CAPACITY, Held, Lines};

/// How often held bytes are looked at again.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 25_000_000 };
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// What the output thread tells the supervisor.
pub enum Report {
    /// Output cannot be written. From now on it is read and dropped.
    Failed(io::Error),
    /// Everything is written.
    Finished,
}

enum Request {
    Copy(Source),
    Say(String),
    Finish,
}

/// The supervisor's end of the output thread.
pub struct Output {
    requests: Sender<Request>,
    wake: Arc<OwnedFd>,
}

impl Output {
    pub fn start(report: impl Fn(Report) + Send + 'static) -> io::Result<Self> {
        let (requests, inbox) = mpsc::channel();
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let mut copier = Copier::new(wake.clone());
        thread::Builder::new().spawn(move || {
            copier.run(&inbox, &report);
            report(Report::Finished);
        })?;
        Ok(Self { requests, wake })
    }

    /// Takes over the pipes of a rank.
    pub fn add(&self, rank: Child) {
        let pipes = [rank.stdout.map(OwnedFd::from), rank.stderr.map(OwnedFd::from)];
        for (pipe, stream) in pipes.into_iter().zip([Stream::Out, Stream::Err]) {
            self.request(Request::Copy(Source { pipe, stream, held: Held::default() }));
        }
    }

    /// Writes a line of our own to standard error, after what the ranks have written so far.
    pub fn say(&self, message: &str) {
        self.request(Request::Say(format!("nearwire: {message}\n")));
    }

    /// Asks for what is still in the pipes to be written, and then for [`Report::Finished`].
    pub fn finish(&self) {
        self.request(Request::Finish);
    }

    fn request(&self, request: Request) {
        // Both fail only when the thread has finished or has already been woken.
        let _ = self.requests.send(request);
        let _ = write(&*self.wake, &1u64.to_ne_bytes());
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stream {
    Out,
    Err,
}

struct Source {
    pipe: Option<OwnedFd>,
    stream: Stream,
    held: Held,
}

impl Source {
    /// Takes all that is waiting, or enough to be full. One read of a terminal gives only 4 KiB,
    /// and the rest would show after the rank's later error.
    fn drain(&mut self, buffer: &mut [u8], now: Duration) {
        while let Some(pipe) = &self.pipe {
            match read(pipe, &mut *buffer) {
                Ok(count @ 1..) => self.held.push(&buffer[..count], now),
                Err(Errno::INTR) => {}
                Ok(0) | Err(_) => return self.close(),
            }
            if self.held.len() >= CAPACITY
                || poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&AT_ONCE)) != Ok(1)
            {
                return;
            }
        }
    }

    fn close(&mut self) {
        self.pipe = None;
        self.held.ended = true;
    }
}

struct Copier {
    wake: Arc<OwnedFd>,
    sources: Vec<Source>,
    /// By stream; the first serves both when they are one file.
    lines: [Lines; 2],
    one_file: bool,
    /// By stream.
    broken: [bool; 2],
    /// Counts only the time spent waiting for ranks, so that a slow reader never breaks a line.
    clock: Duration,
}

impl Copier {
    fn new(wake: Arc<OwnedFd>) -> Self {
        let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        Self {
            wake,
            sources: Vec::new(),
            lines: Default::default(),
            one_file: identity(stdout()) == identity(stderr()),
            broken: [false; 2],
            clock: Duration::ZERO,
        }
    }

    fn run(&mut self, inbox: &Receiver<Request>, report: &impl Fn(Report)) {
        let mut finishing = false;
        loop {
            // Cleared before the requests are read, so that a later one wakes the poll.
            let _ = read(&*self.wake, &mut [0; 8]);
            let mut messages = String::new();
            for request in inbox.try_iter() {
                match request {
                    Request::Copy(source) => self.sources.push(source),
                    Request::Say(line) => messages += &line,
                    Request::Finish => finishing = true,
                }
            }
            let holding = self.sources.iter().any(|source| source.held.len() > 0);
            let timeout = if finishing || !messages.is_empty() {
                Some(&AT_ONCE)
            } else {
                holding.then_some(&TICK)
            };
            if let Err(error) = self.read_ready(timeout, finishing) {
                return report(Report::Failed(error));
            }
            self.write_due(report);

            if !messages.is_empty() {
                let mut source = Source { pipe: None, stream: Stream::Err, held: Held::default() };
                source.held.push(messages.as_bytes(), self.clock);
                self.sources.push(source);
                self.write_due(report);
            }
            if finishing
                && self.sources.iter().all(|source| source.pipe.is_none() && source.held.len() == 0)
            {
                return;
            }
        }
    }

    /// Reads from each pipe that has something. When `finishing`, an empty pipe counts as closed.
    fn read_ready(&mut self, timeout: Option<&Timespec>, finishing: bool) -> io::Result<()> {
        let (indices, mut fds): (Vec<_>, Vec<_>) = (self.sources.iter().enumerate())
            .filter(|(_, source)| source.held.len() < CAPACITY)
            .filter_map(|(index, source)| {
                Some((index, PollFd::new(source.pipe.as_ref()?, PollFlags::IN)))
            })
            .unzip();
        fds.push(PollFd::new(&*self.wake, PollFlags::IN));
        let start = Instant::now();
        while let Err(error) = poll(&mut fds, timeout) {
            if error != Errno::INTR {
                return Err(error.into());
            }
        }
        self.clock += start.elapsed();
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

        let mut buffer = [0; CAPACITY];
        for (index, ready) in indices.into_iter().zip(ready) {
            let source = &mut self.sources[index];
            if ready {
                source.drain(&mut buffer, self.clock);
            } else if finishing {
                source.close();
            }
        }
        Ok(())
    }

    /// Writes whole lines first, so that they never queue behind a line that is only now opened.
    fn write_due(&mut self, report: &impl Fn(Report)) {
        let mut order: Vec<_> = (0..self.sources.len())
            .filter(|&index| self.sources[index].held.len() > 0 || self.sources[index].held.ended)
            .collect();
        order.sort_by_key(|&index| self.sources[index].held.since());
        for take in [Lines::whole, Lines::unfinished] {
            for &index in &order {
                let Source { stream, held, .. } = &mut self.sources[index];
                let lines = &mut self.lines[if self.one_file { 0 } else { *stream as usize }];
                let bytes = take(lines, index, held, self.clock);
                if held.ended && held.len() == 0 {
                    lines.release(index);
                }
                let broken = &mut self.broken[*stream as usize];
                let file = if *stream == Stream::Out { stdout() } else { stderr() };
                if !*broken && let Err(error) = write_all(file, &bytes) {
                    *broken = true;
                    report(Report::Failed(error));
                }
            }
        }
    }
}

/// Also serves a file that another program has made non-blocking.
fn write_all(file: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match write(file, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
