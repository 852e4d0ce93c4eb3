//! Flushes: learning that the puts to one peer have landed.

use std::collections::{BTreeSet, VecDeque};

use crate::{Error, Result};

#[derive(Debug, Default)]
pub struct Puts {
    /// By serial number.
    unlanded: BTreeSet<u64>,
    /// The first failure of one that had already completed here, and that no flush follows yet.
    error: Option<Error>,
    /// Each waits for the puts below its serial number, and has its context and such a failure.
    flushes: VecDeque<(u64, u64, Option<Error>)>,
}

impl Puts {
    pub fn begin(&mut self, serial: u64) {
        self.unlanded.insert(serial);
    }

    /// `unreported` is a failure that came after the caller was told of success.
    pub fn end(&mut self, serial: u64, unreported: Option<Error>) {
        self.unlanded.remove(&serial);
        if let Some(failure) = unreported {
            let next = self.flushes.iter_mut().find(|it| it.0 > serial);
            next.map_or(&mut self.error, |it| &mut it.2).get_or_insert(failure);
        }
    }

    pub fn flush(&mut self, serial: u64, context: u64) {
        self.flushes.push_back((serial, context, self.error.take()));
    }

    pub fn is_flushing(&self) -> bool {
        !self.flushes.is_empty()
    }

    /// The context of a flush that has ended.
    pub fn next_flushed(&mut self) -> Option<(u64, Result<()>)> {
        let oldest = self.unlanded.first().copied().unwrap_or(u64::MAX);
        let (_, context, error) = self.flushes.pop_front_if(|it| it.0 <= oldest)?;
        Some((context, error.map_or(Ok(()), Err)))
    }

    /// The contexts of all flushes, which can no longer end.
    pub fn abandon_flushes(&mut self) -> impl Iterator<Item = u64> {
        self.flushes.drain(..).map(|(_, context, _)| context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_waits_for_earlier_puts_alone_and_reports_their_failure_once() {
        let mut puts = Puts::default();
        puts.begin(1);
        puts.flush(2, 20);
        puts.flush(3, 30);
        puts.begin(4);
        puts.flush(5, 50);
        assert!(puts.next_flushed().is_none());
        puts.end(1, Some(Error::invalid("lost")));
        assert!(matches!(puts.next_flushed(), Some((20, Err(_)))));
        assert!(matches!(puts.next_flushed(), Some((30, Ok(())))));
        assert!(puts.next_flushed().is_none());
        assert_eq!(puts.abandon_flushes().collect::<Vec<_>>(), [50]);
    }
}
