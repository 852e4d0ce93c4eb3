//! The arguments of one call of a channel: its buffers, their peers, and its stream.
#![allow(unsafe_code, reason = "names the caller's stream")]

use std::sync::Arc;

use nearwire::RawBuffer;
use nearwire_ipc::{Gpus, Stream};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::arguments::Number;
use crate::view::{Access, DEFAULT_STREAM, Library, View, handle_of};

/// The other name of the default stream.
const LEGACY_STREAM: usize = 1;

pub struct ChannelCall<'a> {
    gpus: &'a Arc<Gpus>,
    /// The sends, and then the receives.
    transfers: Vec<(RawBuffer, Option<usize>)>,
    sends: usize,
    pub views: Vec<View>,
    /// A bit for each library that has an array here.
    pub libraries: u8,
    /// Such a call takes its place in a stream even with no bytes.
    pub is_collective: bool,
}

impl<'a> ChannelCall<'a> {
    pub fn new(gpus: &'a Arc<Gpus>) -> Self {
        let (transfers, views) = Default::default();
        Self { gpus, transfers, sends: 0, views, libraries: 0, is_collective: false }
    }

    /// Sends must be added first. With no peer, the buffer may be anything.
    pub fn add(
        &mut self,
        buffer: &Bound<'_, PyAny>,
        peer: &Bound<'_, PyAny>,
        access: Access,
    ) -> PyResult<()> {
        let Some(Number(peer)) = peer.extract()? else { return Ok(()) };
        let raw = self.view(buffer, access)?;
        self.sends += usize::from(matches!(access, Access::Read));
        self.transfers.push((raw, Some(peer as usize)));
        Ok(())
    }

    /// The bytes of an array, which it keeps.
    pub fn view(&mut self, buffer: &Bound<'_, PyAny>, access: Access) -> PyResult<RawBuffer> {
        let (view, library) = View::to_enqueue(buffer, access, self.gpus)?;
        let raw = view.raw();
        self.libraries |= library.map_or(0, bit);
        self.views.push(view);
        Ok(raw)
    }

    pub fn add_all(&mut self, pairs: Option<&Bound<'_, PyAny>>, access: Access) -> PyResult<()> {
        let Some(pairs) = pairs else { return Ok(()) };
        let no_pair = |_| PyTypeError::new_err("sends= and recvs= list tuples of (buffer, peer)");
        pairs.try_iter()?.try_for_each(|pair| {
            let (buffer, peer) = pair?.extract().map_err(no_pair)?;
            self.add(&buffer, &peer, access)
        })
    }

    pub fn sends_and_recvs(&self) -> [&[(RawBuffer, Option<usize>)]; 2] {
        self.transfers.split_at(self.sends).into()
    }

    /// The stream that its arrays imply. Pinned NumPy arrays imply none, and go by the libraries.
    pub fn implied_stream(&self, py: Python<'_>, gpu: u32) -> PyResult<Stream> {
        let mut streams = current_streams(py, self.libraries, gpu)?;
        streams
            .extend(self.views.iter().filter_map(View::stream).map(|it| stream(it.as_raw() as _)));
        if streams.is_empty() && (self.is_collective || self.views.iter().any(|it| it.len() > 0)) {
            streams = current_streams(py, u8::MAX, gpu)?;
            streams.retain(|it| *it != Stream::DEFAULT);
        }
        let first = streams.first().copied().unwrap_or(Stream::DEFAULT);
        match streams.iter().find(|it| **it != first) {
            None => Ok(first),
            Some(other) => Err(PyValueError::new_err(format!(
                "its arrays are on both {first} and {other}; choose one with stream="
            ))),
        }
    }
}

fn bit(library: Library) -> u8 {
    1 << library as u8
}

fn stream(handle: usize) -> Stream {
    let handle = if handle == LEGACY_STREAM { DEFAULT_STREAM } else { handle };
    // SAFETY: the caller or its library has just named it. Python cannot check a handle, so the
    // manual asks for a live one.
    unsafe { Stream::from_raw(handle as _) }
}

pub fn named_stream(named: &Bound<'_, PyAny>) -> PyResult<Stream> {
    handle_of(named).map(stream)
}

/// Those of the libraries whose bits are set.
pub fn current_streams(py: Python<'_>, libraries: u8, gpu: u32) -> PyResult<Vec<Stream>> {
    let used = Library::ALL.into_iter().filter(|it| libraries & bit(*it) != 0);
    used.filter_map(|it| it.current_stream(py, gpu).transpose()).map(|it| it.map(stream)).collect()
}
