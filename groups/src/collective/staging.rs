//! Copies of GPU buffers in host memory, for a collective that does not run on the GPU.
#![allow(unsafe_code, reason = "hands its own vectors to an endpoint as raw buffers")]

use nearwire::extension::{Origin, end_of, without_stream};
use nearwire::{Endpoint, RawBuffer, Result, from, to};
use nearwire_layout::End;

use super::flow::Flow;

/// Longer copies are not kept for the next call.
const KEPT: usize = 16 << 20;

#[derive(Debug)]
pub struct Staging {
    /// Its messages to itself copy between any two buffers.
    endpoint: Endpoint,
    copies: [Vec<u8>; 2],
    /// The copy that stands for the target, if that is to be written.
    result: Option<RawBuffer>,
}

impl Staging {
    pub fn new(origin: &Origin) -> Result<Self> {
        Ok(Self { endpoint: origin.open()?, copies: Default::default(), result: None })
    }

    fn copy(&mut self, mut target: RawBuffer, source: RawBuffer) -> Result<()> {
        self.endpoint.scope(|scope| {
            scope.irecv(&mut target, from(0));
            scope.isend(&source, to(0));
            Ok(())
        })
    }

    fn stand_in(&mut self, index: usize, buffer: RawBuffer, is_read: bool) -> Result<RawBuffer> {
        let copy = &mut self.copies[index];
        if copy.len() < buffer.len() {
            *copy = nearwire::extension::zeroed(buffer.len())?;
        }
        // SAFETY: the vector stays as it is until `finish`.
        let copy = unsafe { RawBuffer::new(copy.as_mut_ptr().cast(), buffer.len()).host() };
        is_read.then(|| self.copy(copy, without_stream(buffer))).transpose().map(|_| copy)
    }

    /// Gives the ends in host memory of a flow's source and target, whose streams have been waited for.
    pub fn begin(&mut self, flow: &Flow<'_>, on_device: [bool; 2]) -> Result<[End; 2]> {
        let (mut source, mut target) = (flow.source, flow.target);
        if on_device[0] {
            source = self.stand_in(0, source, true)?;
        }
        if on_device[1] {
            let is_source = flow.is_in_place && on_device[0];
            target = if is_source { source } else { self.stand_in(1, target, !flow.fills)? };
        }
        self.result = (on_device[1] && flow.writes).then_some(target);
        Ok([end_of(&source, false)?, end_of(&target, false)?])
    }

    pub fn finish(&mut self, flow: &Flow<'_>) -> Result<()> {
        let copied =
            self.result.take().map(|result| self.copy(without_stream(flow.target), result));
        self.copies.iter_mut().filter(|it| it.len() > KEPT).for_each(|it| *it = Vec::new());
        copied.unwrap_or(Ok(()))
    }
}
