//! A pool of one context's events.

use crate::Stream;
use crate::driver::{Driver, Event};
use crate::error::Result;

#[derive(Debug, Default)]
pub(super) struct Events {
    spare: Vec<Event>,
}

impl Events {
    /// Queues an event behind the work on a stream.
    pub fn record(&mut self, driver: &dyn Driver, stream: Stream) -> Result<Event> {
        let event = self.spare.pop().map_or_else(|| driver.create_event(), Ok)?;
        driver.record(event, stream).inspect_err(|_| self.spare.push(event))?;
        Ok(event)
    }

    pub fn give_back(&mut self, event: Event) {
        self.spare.push(event);
    }

    pub fn destroy(&mut self, driver: &dyn Driver) {
        for event in self.spare.drain(..) {
            let _ = driver.destroy_event(event);
        }
    }
}
