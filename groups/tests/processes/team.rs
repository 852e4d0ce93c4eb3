//! One rank of a group of the whole job.

use std::fmt::Debug;

use nearwire::{Endpoint, Error, ErrorKind, Result};
use nearwire_groups::{Collective, Group, Groups, Op, Pattern, Type};

use crate::buf::Part;
use crate::rig::PATIENCE;

pub struct Team {
    pub group: Group,
    pub endpoint: Endpoint,
}

impl Team {
    pub fn new(mut endpoint: Endpoint) -> Self {
        Self { group: endpoint.within(PATIENCE).group().unwrap(), endpoint }
    }

    pub fn run(&mut self, call: Collective<'_>) -> Result<()> {
        self.group.run(self.endpoint.within(PATIENCE), call)
    }

    /// Checks that the ranks are in step.
    #[track_caller]
    pub fn check_sum(&mut self, part: Part) {
        let size = self.group.size();
        part.blank();
        part.write(&vec![self.group.rank() as u8 + 1; part.len]);
        self.run(sum(part)).unwrap();
        part.check_bytes(&vec![(size * (size + 1) / 2) as u8; part.len]);
    }
}

/// Of bytes, in place.
pub fn sum(part: Part) -> Collective<'static> {
    Collective::raw(Pattern::Allreduce, None, part.raw()).op(Op::Sum).element(Type::U8)
}

#[track_caller]
pub fn expect<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let why = outcome.unwrap_err();
    let has_words = words.iter().all(|it| why.to_string().contains(it));
    assert!(why.kind() == kind && has_words, "{why:?} is not {kind:?} with {words:?}");
    why
}
