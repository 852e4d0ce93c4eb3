//! Reading an array message that a probe has claimed. Until it is consumed, it can go back whole.

use std::time::{Duration, Instant};

use nearwire::{ErrorKind, Message, SharedEndpoint, from, to};
use pyo3::prelude::*;

use super::header::EAGER;
use super::rebuild::{Fault, Placement, Tree};
use crate::array_wire::OWN_SPACE;
use crate::failure::Failure;
use crate::guarded::Guarded;
use crate::operation::BufferRequest;
use crate::status::Status;
use crate::stream_work::StreamWork;
use crate::view::{View, reserve};
use crate::wait::WaitMode;

/// How many of the oldest pending reads show whether the sender keeps up.
const WATCHED: usize = 64;

pub struct Incoming {
    pub message: Message,
    /// The read of the header, or later the copies into the arrays.
    copies: Vec<BufferRequest>,
    /// The tag of the copies that this endpoint makes by sending to itself.
    upload_tag: Option<u64>,
    tree: Option<Tree>,
    value: Option<Py<PyAny>>,
    /// The copies and bytes that were left at the last look, and since when.
    left: Option<((usize, u64), Instant)>,
    has_moved: bool,
}

fn fault(error: nearwire::Error) -> Fault {
    match error.kind() {
        ErrorKind::PeerLost | ErrorKind::Withdrawn => Fault::Lost(error.into()),
        _ => Failure::Core(error).into(),
    }
}

impl Incoming {
    pub fn new(message: Message) -> Self {
        let (copies, upload_tag, tree, value, left, has_moved) = Default::default();
        Self { message, copies, upload_tag, tree, value, left, has_moved }
    }

    pub fn work(&self) -> Option<&StreamWork> {
        self.tree.as_ref().map(|tree| &tree.work)
    }

    /// For how long nothing has come, and whether anything has since the copies began.
    pub fn stall(&self) -> (Duration, bool) {
        (self.left.map_or(Duration::ZERO, |(_, since)| since.elapsed()), self.has_moved)
    }

    /// Says whether the value is whole.
    pub fn advance(
        &mut self,
        py: Python<'_>,
        core: &Guarded,
        placement: &Placement,
        mode: WaitMode<'_>,
    ) -> Result<bool, Fault> {
        if self.tree.is_none() {
            if self.copies.is_empty() {
                self.read_header(py, core)?;
            }
            if !self.copy(py, core, mode)? {
                return Ok(false);
            }
            self.read_arrays(py, core, placement)?;
        }
        if self.value.is_none() && self.copy(py, core, mode)? {
            self.value = self.tree.as_ref().map(|tree| tree.build(py)).transpose()?;
        }
        Ok(self.value.is_some())
    }

    fn read_header(&mut self, py: Python<'_>, core: &Guarded) -> PyResult<()> {
        let (message, len) = (self.message, self.message.status().len());
        let mut bytes = reserve(len)?;
        bytes.resize(len, 0);
        let view = View::owning(bytes);
        let read = |endpoint: &SharedEndpoint| {
            let mut read = endpoint.read_part(&message, 0, view.raw());
            endpoint.test(&mut read);
            read
        };
        let read = if len <= EAGER { core.call_briefly(py, read)? } else { core.call(py, read)? };
        self.copies.push(BufferRequest::new(read, view));
        Ok(())
    }

    fn read_arrays(
        &mut self,
        py: Python<'_>,
        core: &Guarded,
        placement: &Placement,
    ) -> Result<(), Fault> {
        let message = self.message;
        let parts = core.call_briefly(py, |it| it.part_lens(&message))?.map_err(fault)?;
        let header = self.copies[0].view().and_then(View::bytes).unwrap_or_default();
        let tree = self.tree.insert(Tree::new(py, core, (header, &parts), placement)?);
        (self.copies, self.left, self.has_moved) = Default::default();
        if tree.fetches.is_empty() && tree.uploads.is_empty() {
            return Ok(());
        }
        let (rank, tag) = (core.rank(), core.next_serial());
        self.upload_tag = (!tree.uploads.is_empty()).then_some(tag);
        let requests: Vec<_> = core.call(py, |endpoint| {
            let fetch =
                |(part, view): &(usize, View)| endpoint.read_part(&message, *part, view.raw());
            let upload = |[array, bytes]: &[View; 2]| {
                let receive = endpoint.irecv(array.raw(), from(rank).space(OWN_SPACE).tag(tag));
                [receive, endpoint.isend(bytes.raw(), to(rank).space(OWN_SPACE).tag(tag))]
            };
            tree.fetches.iter().map(fetch).chain(tree.uploads.iter().flat_map(upload)).collect()
        })?;
        let views = tree.fetches.drain(..).map(|it| it.1).chain(tree.uploads.drain(..).flatten());
        self.copies
            .extend(requests.into_iter().zip(views).map(|it| BufferRequest::new(it.0, it.1)));
        Ok(())
    }

    /// Says whether the copies have ended well.
    fn copy(&mut self, py: Python<'_>, core: &Guarded, mode: WaitMode<'_>) -> Result<bool, Fault> {
        let mut has_ended = self.copies.iter().all(BufferRequest::has_ended);
        if !has_ended {
            has_ended = core.call(py, |endpoint| {
                self.look(endpoint);
                let copies = self.copies.iter_mut().map(BufferRequest::inner);
                mode.requests(endpoint, copies) || {
                    self.look(endpoint);
                    false
                }
            })?;
        }
        if let Some(error) = self.copies.iter_mut().find_map(|it| it.inner().result()?.err()) {
            return Err(fault(error));
        }
        if has_ended && self.copies.iter().filter_map(|it| it.view()).any(|it| it.has_moved(py)) {
            return Err(Failure::Moved.into());
        }
        Ok(has_ended)
    }

    fn look(&mut self, endpoint: &SharedEndpoint) {
        let mut pending = self.copies.iter_mut().filter(|it| !it.has_ended());
        let bytes_left = |it: &mut BufferRequest| {
            let all = it.view().map_or(0, View::len) as u64;
            endpoint.bytes_left(it.inner()).ok().flatten().unwrap_or(all)
        };
        let bytes = pending.by_ref().take(WATCHED).map(bytes_left).sum();
        let left = (pending.count(), bytes);
        if self.left.is_none_or(|(before, _)| left < before) {
            self.has_moved = self.left.replace((left, Instant::now())).is_some();
        }
    }

    /// Takes delivery of a message whose value is whole.
    pub fn consume(self, py: Python<'_>, core: &Guarded) -> Result<(Py<PyAny>, Status), Failure> {
        let status = core.call_briefly(py, |endpoint| endpoint.consume(self.message))??;
        let nbytes = self.tree.map_or(0, |tree| tree.nbytes);
        Ok((self.value.unwrap_or_else(|| py.None()), Status::received(status).of_array(nbytes)))
    }

    /// Cancels the copies, waits this long at most, and says whether they have ended.
    pub fn stop(&mut self, py: Python<'_>, core: &Guarded, limit: Duration) -> bool {
        let stop = |endpoint: &SharedEndpoint| {
            // Last first, so that no upload that is put back goes to a later one's array.
            self.copies.iter_mut().rev().for_each(|it| _ = endpoint.cancel(it.inner()));
            let copies = self.copies.iter_mut().map(BufferRequest::inner);
            let has_ended = WaitMode::Block(limit).requests(endpoint, copies);
            while let Some(tag) = self.upload_tag
                && let Ok(Some(left)) =
                    endpoint.try_probe(from(core.rank()).space(OWN_SPACE).tag(tag))
            {
                let _ = endpoint.consume(left);
            }
            has_ended
        };
        core.call(py, stop).unwrap_or_else(|_| {
            self.copies.drain(..).for_each(|mut it| it.let_go());
            true
        })
    }

    pub fn into_copies(self) -> Vec<BufferRequest> {
        self.copies
    }
}
