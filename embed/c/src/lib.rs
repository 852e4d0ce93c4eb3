//! The C interface. `include/nearwire.h` is generated from it, so the comments on public items are
//! written for C, and the modules are in the header's order.
#![allow(unsafe_code, reason = "takes pointers from C")]
#![allow(non_camel_case_types, reason = "types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "the head of the header has the rules")]

mod error;

mod config;

mod options;

mod status;

mod endpoint;

mod messages;

mod memory;

mod layout;

mod group;

mod channel;

mod exchanges;

mod collective;

mod running;

mod link;

mod transfers;

mod counters;

mod opaque;

/// cbindgen:ignore
#[cfg(feature = "sim")]
mod sim;
