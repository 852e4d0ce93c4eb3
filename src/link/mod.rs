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

mod agent;
mod announce;
mod api;
mod assist;
mod attempt;
mod carrier;
mod core;
mod device;
mod direct;
mod drain;
mod exposure;
mod far_heap;
mod feed;
mod fences;
mod flush;
#[cfg(feature = "fuzz")]
mod forge;
mod key;
mod membership;
mod offer;
mod outbox;
mod pace;
mod peer;
mod pull;
mod record;
mod transfer;
mod turns;
mod wait;
pub(crate) mod wire;

pub use api::{Access, Event, Exposure, Link, Operation};
pub use key::Key;
pub use record::{Payload, Reservation};

pub(crate) use self::core::{Core, CoreEvent, Turn};
pub(crate) use device::Region;
pub(crate) use exposure::withdrawn;
pub(crate) use membership::GoOn;
pub(crate) use outbox::{MAX_INLINE, Sent};
pub(crate) use peer::lane_of;
pub(crate) use transfer::TransferId;
pub(crate) use wait::{Pause, SLICE, Waiter};
