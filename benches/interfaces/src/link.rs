//! A link: a record for a message that fits one, and otherwise its key, a get and a receipt.
#![allow(unsafe_code, reason = "a link takes raw buffers")]

use anyhow::Result;
use nearwire::link::{Access, Event, Key, Link};
use nearwire::{Buffer, BufferMut};

use crate::{Buffers, Interface};

pub struct Records(pub Link);

impl Records {
    /// No record of the peer's comes while we wait for room.
    fn post(&mut self, bytes: &[u8]) -> Result<()> {
        while !self.0.send(1 - self.rank(), 0, bytes)? {
            self.0.poll()?;
        }
        Ok(())
    }

    fn wait_for(&mut self, is_wanted: impl Fn(&Event) -> bool) -> Result<()> {
        loop {
            match self.0.wait(None)? {
                Some(Event::Lost { error, .. } | Event::Transferred { result: Err(error), .. }) => {
                    return Err(error.into());
                }
                Some(event) if is_wanted(&event) => return Ok(()),
                _ => {}
            }
        }
    }

    fn wait_for_record(&mut self) -> Result<()> {
        self.wait_for(|it| matches!(it, Event::Record { .. }))
    }
}

impl Interface for Records {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn send(&mut self, buffers: &mut Buffers) -> Result<()> {
        for buffer in buffers {
            if buffer.len() <= Link::MAX_RECORD {
                self.post(buffer)?;
                continue;
            }
            // SAFETY: it is left alone until it has been withdrawn, or the process ends.
            let exposure = self.0.expose(unsafe { buffer.raw() }, Access::Read, 0)?;
            self.post(&exposure.key().to_bytes())?;
            self.wait_for_record()?;
            self.0.withdraw(exposure)?;
            self.wait_for(|it| matches!(it, Event::Withdrawn { .. }))?;
        }
        Ok(())
    }

    fn recv(&mut self, buffers: &mut Buffers) -> Result<()> {
        for buffer in buffers {
            self.wait_for_record()?;
            if buffer.len() <= Link::MAX_RECORD {
                self.0.payload().read(0, buffer);
                continue;
            }
            let key = Key::from_bytes(&self.0.payload().to_vec())?;
            // SAFETY: the key is as the peer sent it, and the buffer is left alone meanwhile.
            unsafe { self.0.get(1 - self.rank(), &key, 0, buffer.raw_mut(), 0) }?;
            self.wait_for(|it| matches!(it, Event::Transferred { .. }))?;
            self.post(&[])?;
        }
        Ok(())
    }
}
