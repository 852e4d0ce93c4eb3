//! Groups of [`nearwire`] endpoints, their collectives, and channels, which enqueue GPU messages
//! and collectives on a stream.
//!
//! ```
//! use nearwire_groups::Groups;
//!
//! let mut endpoint = nearwire::Endpoint::join()?;
//! let group = endpoint.group()?;
//! endpoint.send("hello", group.to(0)?)?;
//! let (text, status) = endpoint.recv_vec::<u8>(group.from_any())?;
//! assert_eq!((&text[..], group.rank_of(status.peer())), (&b"hello"[..], Some(0)));
//! # Ok::<(), nearwire::Error>(())
//! ```

mod blame;
mod board;
mod book;
mod cause;
mod channel;
mod collective;
mod forming;
mod group;
mod member;
mod patience;
#[doc(hidden)]
pub mod protocol;

pub use channel::{Channel, ChannelOptions, ChannelRung, Enqueued};
pub use collective::{
    Collective, CollectiveRequest, Element, Located, Pattern, Reduction, Typed, part_ranges,
};
pub use group::{FIRST_GROUP_SPACE, Group};
pub use member::{Groups, Member};
pub use nearwire_ipc::Stream;
pub use patience::Patience;
pub use protocol::element::{Op, Type};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks state that is whole between any two statements that can panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn invalid(text: impl Into<String>) -> nearwire::Error {
    nearwire::extension::error(nearwire::ErrorKind::InvalidInput, text, None)
}

/// Runs the manual's examples. The pages are links, so that a package has them.
#[cfg(doctest)]
#[doc = include_str!("../docs/groups.md")]
#[doc = include_str!("../docs/collectives.md")]
struct Manual;
