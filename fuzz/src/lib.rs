//! The bodies of the fuzz targets. Each takes any bytes, and panics only on a bug.

mod handshake;
mod input;
mod names;
mod peer;
mod settings;

pub use handshake::handshake;
pub use names::names;
pub use peer::{endpoint, link};
pub use settings::settings;
