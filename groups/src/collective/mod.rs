//! Collectives: calls that all members of a group make together.

mod call;
mod deputy;
mod device;
pub(crate) mod flow;
mod heap;
mod host;
mod recipes;
mod reducing;
mod requests;
mod rounds;
mod session;
pub(crate) mod signature;
mod staging;
mod typed;
mod venue;

pub use call::{Collective, Pattern, part_ranges};
pub(crate) use deputy::Client;
pub use requests::CollectiveRequest;
pub(crate) use session::Session;
pub use typed::{Element, Located, Reduction, Typed};
pub(crate) use venue::Venue;
