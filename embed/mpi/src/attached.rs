//! The memory that is attached for buffered sends. Only the MPI uses it, so for GPU memory it gets as
//! much on the host.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::abi::SUCCESS;
use crate::buffers::gpu_at;
use crate::call::{Call, Role};
use crate::failure::Outcome;
use crate::layer::Layer;
use crate::lock;
use crate::relays::Scratch;

/// By the address that the MPI has, the caller's own.
static STAND_INS: Mutex<BTreeMap<usize, (usize, Scratch)>> = Mutex::new(BTreeMap::new());

pub fn attach(layer: &Layer, call: &mut Call) -> Outcome {
    let (own, len) = (call.word(Role::Bytes), call.count(Role::Number));
    if !layer.has_gpu || len <= 0 || gpu_at(layer, own).is_none() {
        return call.pass(layer);
    }
    let stand_in = Scratch::new(layer, len as usize, None)?;
    call.replace(Role::Bytes, stand_in.address);
    let code = call.pass(layer)?;
    if code == SUCCESS {
        lock(&STAND_INS).insert(stand_in.address, (own, stand_in));
    }
    Ok(code)
}

pub fn detach(layer: &Layer, call: &mut Call) -> Outcome {
    call.clear_if_wide(Role::Size);
    let code = call.pass(layer)?;
    let address = call.element(Role::Answer, 0, true).filter(|_| code == SUCCESS);
    if let Some((own, _)) = address.and_then(|it| lock(&STAND_INS).remove(&(it as usize))) {
        call.answer(Role::Answer, own);
    }
    Ok(code)
}
