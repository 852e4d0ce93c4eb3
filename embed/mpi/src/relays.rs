//! Memory that the MPI gets in place of the caller's, and the copies between the two.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nearwire::{DeviceBuffer, RawBuffer, from, to};

use crate::abi::{SUCCESS, Status};
use crate::buffers::Bytes;
use crate::call::{Call, Role};
use crate::failure::{Failure, Outcome};
use crate::layer::Layer;
use crate::{lock, requests};

/// A mirror keeps the alignment of its original up to this.
const ALIGNMENT: usize = 64;
/// The most bytes of idle GPU memory to keep. Freeing it waits for the GPU.
const MOST_SPARE: usize = 256 << 20;

static SPARE: Mutex<Vec<(u32, DeviceBuffer)>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct Scratch {
    pub address: usize,
    len: usize,
    _host: Vec<u8>,
    device: Option<(u32, DeviceBuffer)>,
}

impl Scratch {
    /// On that GPU if it has room, and otherwise on the host, where untouched pages cost nothing.
    pub fn new(layer: &Layer, len: usize, gpu: Option<u32>) -> Outcome<Self> {
        let on_gpu = |gpu| {
            let (len, mut spare) = (len.next_power_of_two(), lock(&SPARE));
            let found = spare.iter().rposition(|it| it.0 == gpu && it.1.len() == len);
            let found = found.map(|index| spare.remove(index));
            drop(spare);
            found.or_else(|| Some((gpu, layer.endpoint.alloc_device(gpu, len).ok()?)))
        };
        let (device, mut host) = (gpu.and_then(on_gpu), Vec::new());
        if device.is_none() && host.try_reserve_exact(len).is_err() {
            let text = format!("there is no host memory for a copy of {len} bytes");
            return Err(Failure::new(layer.abi.err_no_mem, text));
        }
        let address =
            device.as_ref().map_or(host.as_mut_ptr() as usize, |it| it.1.as_ptr() as usize);
        Ok(Self { address, len, _host: host, device })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let Some(device) = self.device.take() else { return };
        let mut spare = lock(&SPARE);
        spare.push(device);
        while spare.iter().map(|it| it.1.len()).sum::<usize>() > MOST_SPARE {
            spare.remove(0);
        }
    }
}

/// What is copied, before the MPI's part and after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Out,
    /// As many bytes as the status says.
    In,
    /// All of it, out and then back, so that what the MPI does not write stays.
    Round,
}

#[derive(Debug)]
pub struct Relay {
    own: Bytes,
    stand_in: Bytes,
    way: Way,
    _scratch: Scratch,
}

impl Relay {
    /// The bytes one after another.
    pub fn packed(own: Bytes, scratch: Scratch, way: Way) -> Self {
        Self { stand_in: Bytes::run(scratch.address, scratch.len), own, way, _scratch: scratch }
    }

    /// The bytes in the same places on the host, and how far that lies from the original, which is
    /// not as far as `avoided`.
    pub fn mirror(
        layer: &Layer,
        own: Bytes,
        is_target: bool,
        avoided: usize,
    ) -> Outcome<(Self, usize)> {
        let span = own.span();
        let scratch = Scratch::new(layer, span.len + 2 * ALIGNMENT, None)?;
        let shift = scratch.address.wrapping_sub(span.address).wrapping_add(ALIGNMENT - 1)
            & !(ALIGNMENT - 1);
        let shift = if shift == avoided { shift.wrapping_add(ALIGNMENT) } else { shift };
        // Nothing can be copied into a layout that overlaps itself.
        let overlaps = own.layout.as_ref().is_some_and(|layout| layout.overlaps());
        let own = if overlaps && !is_target { span } else { own };
        let stand_in = Bytes { address: own.address.wrapping_add(shift), ..own.clone() };
        let way = if is_target { Way::Round } else { Way::Out };
        Ok((Self { own, stand_in, way, _scratch: scratch }, shift))
    }
}

/// All that a call needs until it ends, or its request does.
#[derive(Debug, Default)]
pub struct Kept {
    pub relays: Vec<Relay>,
    pub arrays: Vec<Vec<i32>>,
}

impl Kept {
    /// Makes the copies around the MPI's part of a call.
    pub fn around(
        self,
        layer: &Layer,
        call: &mut Call,
        part: impl FnOnce(&Call) -> Outcome,
    ) -> Outcome {
        if self.relays.is_empty() && self.arrays.is_empty() {
            return part(call);
        }
        if !call.has(Role::Persistent) {
            self.load(layer)?;
        }
        let mut status = Status::default();
        if call.word(Role::Status) == layer.abi.status_ignore {
            call.replace(Role::Status, &raw mut status as usize);
        }
        let code = part(call)?;
        if !call.has(Role::Request) {
            self.unload(layer, call.word(Role::Status), code)?;
        } else if code == SUCCESS {
            requests::keep(layer, call, self)?;
        }
        Ok(code)
    }

    pub fn load(&self, layer: &Layer) -> Outcome<()> {
        let mut loaded = self.relays.iter().filter(|relay| relay.way != Way::In);
        loaded.try_for_each(|it| copy(layer, it.own.raw(layer), it.stand_in.raw(layer)))
    }

    /// `code` is how the MPI's part has ended. After an error, only a truncated receive has bytes.
    pub fn unload(&self, layer: &Layer, status: usize, code: i32) -> Outcome<()> {
        let class = || crate::symbols::ask!(Error_class(code) -> i32);
        if code != SUCCESS && class() != layer.abi.err_truncate {
            return Ok(());
        }
        for Relay { own, stand_in, way, .. } in self.relays.iter().filter(|it| it.way != Way::Out) {
            let len = if *way == Way::In { layer.abi.received(status) } else { own.len };
            if let Some(arrived) = stand_in.raw(layer).slice(0..len.min(own.len)) {
                copy(layer, arrived, own.raw(layer))?;
            }
            if len > own.len && code == SUCCESS {
                let text = format!("a message of {len} bytes came for a buffer of {}", own.len);
                return Err(Failure::new(layer.abi.err_truncate, text));
            }
        }
        Ok(())
    }
}

/// A message to itself takes one launch, whatever the two kinds and layouts.
fn copy(layer: &Layer, source: RawBuffer, mut target: RawBuffer) -> Outcome<()> {
    static COPIES: AtomicU64 = AtomicU64::new(0);
    if source.is_empty() {
        return Ok(());
    }
    // Relaxed: it only keeps the threads' copies apart.
    let (endpoint, tag) = (&layer.endpoint, COPIES.fetch_add(1, Relaxed));
    let mut send = endpoint.isend(source, to(endpoint.rank()).tag(tag));
    let received = match send.result() {
        Some(Err(why)) => Err(why),
        _ => endpoint.recv(&mut target, from(endpoint.rank()).tag(tag)),
    };
    if received.is_err() {
        let _ = endpoint.cancel(&send);
    }
    received.and(endpoint.wait(&mut send)).map(drop).map_err(|why| Failure::of(layer, &why))
}
