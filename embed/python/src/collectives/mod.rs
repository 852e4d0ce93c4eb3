//! Collectives: on a group, where they block or give a request, and on a channel.

mod arguments;
mod element;
mod methods;
mod request;

pub use arguments::{Arguments, Given};
pub use request::CollectiveRequest;
