//! The layer below tags, for embedders who do their own matching.
//!
//! A [`Link`] sends *records* of up to 64 KiB, in order, and moves any host or GPU buffer to and
//! from a buffer that a peer has *exposed*. It never calls back: [`Link::poll`] yields events.
//!
//! ```
//! use nearwire::link::Event;
//!
//! let (mut a, mut b) = (nearwire::Builder::new().open_link()?, nearwire::Builder::new().open_link()?);
//! let peer = a.connect(&b.address())?;
//! assert!(a.send(peer, 7, b"hello")?);
//! loop {
//!     if let Some(Event::Record { label, .. }) = b.wait(None)? {
//!         assert_eq!((label, b.payload().to_vec()), (7, b"hello".to_vec()));
//!         break;
//!     }
//! }
//! # Ok::<(), nearwire::Error>(())
//! ```

mod api;
mod common;
mod core;
mod env;
mod exposures;
#[cfg(feature = "fuzz")]
mod forge;
mod gpu;
mod idle;
mod key;
mod membership;
mod peers;
mod records;
mod transfers;
mod waiting;
pub(crate) mod wire;

pub use api::{Access, Event, Exposure, Link, Operation};
pub use key::Key;
pub use records::{Payload, Reservation};

pub(crate) use self::core::{Core, Progress};
pub(crate) use common::{Identity, common_methods};
pub(crate) use env::{Lent, Report};
pub(crate) use exposures::{offers, withdrawn};
pub(crate) use gpu::UPKEEP;
pub(crate) use idle::{Pause, SLICE, Waiter};
pub(crate) use membership::GoOn;
pub(crate) use peers::lane_of;
pub(crate) use records::{Body, Sent};
pub(crate) use transfers::TransferId;
pub(crate) use wire::MAX_INLINE;
