//! The front ends of the engine: for one thread, for many, and for tasks.

mod background;
mod calls;
mod completions;
mod futures;
mod lock;
mod methods;
mod next_peer_event;
mod request;
mod scope;
mod shared;
mod single;

pub(crate) use calls::new_vec;
pub use futures::Endings;
pub use request::Request;
pub use scope::{Scope, Ticket};
pub use shared::SharedEndpoint;
pub use single::Endpoint;
