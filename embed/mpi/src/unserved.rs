//! Calls in which the layer cannot serve GPU memory, and so turns a crash into an error.

use crate::buffers::{Buffer, gpu_at};
use crate::call::{Call, Role, SOURCE, TARGET};
use crate::failure::{Failure, Outcome};
use crate::layer::Layer;

pub fn refusal(layer: &Layer, what: &str) -> Failure {
    let text = format!(
        "this MPI has no GPU support, and nearwire adds none for {what}; copy the data to host memory"
    );
    Failure::new(layer.abi.err_buffer, text)
}

#[inline(always)]
fn guard(layer: &Layer, call: &Call, what: &str) -> Outcome {
    if layer.guards() && has_gpu_memory(layer, call) {
        Err(refusal(layer, what))
    } else {
        call.pass(layer)
    }
}

fn has_gpu_memory(layer: &Layer, call: &Call) -> bool {
    let typed = [SOURCE, TARGET].into_iter().filter(|side| call.has(side.address));
    let is_empty = call.has(Role::Size) && call.word(Role::Size) == 0;
    typed.filter_map(|side| Buffer::of(layer, call, side, 1)).any(|it| it.gpu(layer).is_some())
        || call.word(Role::Bytes) != 0
            && !is_empty
            && gpu_at(layer, call.word(Role::Bytes)).is_some()
}

macro_rules! guards {
    ($($name:ident $what:literal,)*) => {$(
        pub fn $name(layer: &Layer, call: &mut Call) -> Outcome {
            guard(layer, call, $what)
        }
    )*};
}

guards! {
    window "windows",
    one_sided "one-sided calls",
    packing "packing",
    file "I/O",
    partitioned "partitioned messages",
}
