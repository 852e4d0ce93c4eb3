//! Decides whose bytes go next to a file that many ranks share. No I/O.
//!
//! Whole lines pass at once. An unfinished line passes after a moment, since it
//! may be a prompt, and is then *open*: the others wait for its end. If that takes
//! too long, or its rank has gone, a newline is put before their output. Nothing
//! else is ever added, so the bytes of a lone writer pass unchanged.

use std::time::Duration;

/// How long an unfinished line is held back.
const HOLD: Duration = Duration::from_millis(100);
/// How long an open line keeps the others waiting.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many bytes are held for one writer.
pub const CAPACITY: usize = 64 << 10;

/// Bytes that one writer has produced and that have not been passed on.
#[derive(Default)]
pub struct Held {
    bytes: Vec<u8>,
    since: Duration,
    /// No more will come.
    pub ended: bool,
}

impl Held {
    pub fn push(&mut self, bytes: &[u8], now: Duration) {
        if self.bytes.is_empty() {
            self.since = now;
        }
        self.bytes.extend_from_slice(bytes);
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// When the oldest held byte came.
    pub fn since(&self) -> Duration {
        self.since
    }
}

/// The state of the last line of one file.
#[derive(Default)]
pub struct Lines {
    open: Option<Open>,
}

struct Open {
    writer: usize,
    /// When the others may break in.
    until: Duration,
}

impl Lines {
    /// Takes the whole lines that `writer` may pass on now.
    pub fn whole(&mut self, writer: usize, held: &mut Held, now: Duration) -> Vec<u8> {
        let end = held.bytes.iter().rposition(|&byte| byte == b'\n');
        self.take(writer, held, end.map_or(0, |end| end + 1), now)
    }

    /// Takes an unfinished line if it is due.
    pub fn unfinished(&mut self, writer: usize, held: &mut Held, now: Duration) -> Vec<u8> {
        let due = held.ended
            || held.len() >= CAPACITY
            || now >= held.since + HOLD
            || self.is_open_for(writer);
        self.take(writer, held, if due { held.len() } else { 0 }, now)
    }

    /// Lets the others go on at once if the open line is that of `writer`.
    pub fn release(&mut self, writer: usize) {
        if let Some(open) = self.open.as_mut().filter(|open| open.writer == writer) {
            open.until = Duration::ZERO;
        }
    }

    fn is_open_for(&self, writer: usize) -> bool {
        self.open.as_ref().is_some_and(|open| open.writer == writer)
    }

    fn take(&mut self, writer: usize, held: &mut Held, count: usize, now: Duration) -> Vec<u8> {
        let mut bytes = Vec::new();
        if count == 0 {
            return bytes;
        }
        if let Some(open) = self.open.as_ref().filter(|open| open.writer != writer) {
            if now < open.until {
                return bytes;
            }
            bytes.push(b'\n');
            self.open = None;
        }
        bytes.extend(held.bytes.drain(..count));
        held.since = now;
        if bytes.ends_with(b"\n") {
            self.open = None;
        } else {
            self.open.get_or_insert(Open { writer, until: now + PATIENCE });
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;

    fn held(bytes: &[u8]) -> Held {
        let mut held = Held::default();
        held.push(bytes, START);
        held
    }

    #[test]
    fn others_wait_for_the_end_of_an_open_line() {
        let (mut lines, mut first, mut second) = (Lines::default(), held(b"a\nb"), held(b"x\n"));
        assert_eq!(lines.whole(0, &mut first, START), b"a\n");
        assert_eq!(lines.unfinished(0, &mut first, START), b"");
        assert_eq!(lines.unfinished(0, &mut first, HOLD), b"b");
        assert_eq!(lines.whole(1, &mut second, HOLD), b"");
        first.push(b"c\n", HOLD);
        assert_eq!(lines.whole(0, &mut first, HOLD), b"c\n");
        assert_eq!(lines.whole(1, &mut second, HOLD), b"x\n");
    }

    #[test]
    fn a_line_that_stays_open_is_ended_for_the_others() {
        let mut lines = Lines::default();
        assert_eq!(lines.unfinished(0, &mut held(b"name? "), HOLD), b"name? ");
        assert_eq!(lines.whole(1, &mut held(b"x\n"), HOLD + PATIENCE), b"\nx\n");
    }
}
