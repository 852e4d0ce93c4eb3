//! The cost of one message while many others, with distinct tags, wait to be matched.
//!
//! Each step matches one that is picked at random, which suits neither a list nor a cache, and
//! puts one with a new tag in its place. Both endpoints are in this thread, so the time is that of
//! a send, a match and a receive, with no trip between cores to hide it.
#![allow(unsafe_code, reason = "posts receives into raw buffers")]

use anyhow::{Context, Result, ensure};
use nearwire::{Endpoint, RawBuffer, from, to};

use crate::{print, race};

const SAMPLES: usize = 25;

pub fn main(depths: &[usize]) -> Result<()> {
    type Action = fn(&mut Backlog, usize) -> Result<()>;
    let modes: [(&str, Action, Action); 2] = [
        ("posted", Backlog::post, Backlog::match_posted),
        ("unexpected", Backlog::send_early, Backlog::match_unexpected),
    ];
    for (mode, add, take) in modes {
        let mut backlogs = depths.iter().map(|it| Backlog::new(*it)).collect::<Result<Vec<_>>>()?;
        for backlog in &mut backlogs {
            (0..backlog.tags.len()).try_for_each(|slot| add(backlog, slot))?;
        }
        let times = race(&mut backlogs, SAMPLES, |backlog| {
            let slot = backlog.pick();
            take(backlog, slot).and_then(|()| add(backlog, slot))
        })?;
        print(mode, "ns", depths.iter().zip(times).map(|(depth, time)| (*depth, time * 1e9)));
    }
    Ok(())
}

/// Each message carries its own tag, so a wrong match is seen.
struct Backlog {
    sender: Endpoint,
    receiver: Endpoint,
    to_receiver: usize,
    from_sender: usize,
    /// The tag that waits in each slot.
    tags: Vec<u64>,
    last_tag: u64,
    dice: u64,
    /// Every posted receive has this buffer, which is never freed. One at a time is matched.
    inbox: *mut u64,
}

impl Backlog {
    fn new(depth: usize) -> Result<Self> {
        let (mut sender, mut receiver) = (Endpoint::open()?, Endpoint::open()?);
        Ok(Self {
            to_receiver: sender.connect(&receiver.address())?,
            from_sender: receiver.connect(&sender.address())?,
            sender,
            receiver,
            tags: vec![0; depth],
            last_tag: 0,
            dice: 1,
            inbox: Box::into_raw(Box::new(0)),
        })
    }

    /// A random slot, from the high bits of a linear congruential generator.
    fn pick(&mut self) -> usize {
        self.dice = self.dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (((self.dice >> 32) * self.tags.len() as u64) >> 32) as usize
    }

    fn new_tag(&mut self, slot: usize) -> u64 {
        self.last_tag += 1;
        self.tags[slot] = self.last_tag;
        self.last_tag
    }

    fn post(&mut self, slot: usize) -> Result<()> {
        let tag = self.new_tag(slot);
        // SAFETY: it is leaked host memory, and is read only between matches.
        let buffer = unsafe { RawBuffer::new(self.inbox.cast(), size_of::<u64>()).host() };
        let ended = self.receiver.submit_recv(buffer, from(self.from_sender).tag(tag), tag);
        ensure!(ended.is_none(), "a receive ended before its message was sent: {ended:?}");
        Ok(())
    }

    fn match_posted(&mut self, slot: usize) -> Result<()> {
        let tag = self.tags[slot];
        self.sender.send(&[tag], to(self.to_receiver).tag(tag))?;
        let completion = self.receiver.poll_for(None)?.context("no completion came")?;
        completion.result?;
        // SAFETY: no message is on its way into it.
        ensure!((completion.context, unsafe { *self.inbox }) == (tag, tag), "wrong data");
        Ok(())
    }

    fn send_early(&mut self, slot: usize) -> Result<()> {
        let tag = self.new_tag(slot);
        self.sender.send(&[tag], to(self.to_receiver).tag(tag))?;
        Ok(self.receiver.progress()?)
    }

    fn match_unexpected(&mut self, slot: usize) -> Result<()> {
        let (tag, mut got) = (self.tags[slot], [0_u64]);
        self.receiver.recv(&mut got, from(self.from_sender).tag(tag))?;
        ensure!(got == [tag], "wrong data");
        Ok(())
    }
}
