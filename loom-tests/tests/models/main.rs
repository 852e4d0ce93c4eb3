//! Loom models of the shipped mailbox and claim words. They use only the public kit.

mod chunks;
mod doorbell;
mod kit;
mod lane;
mod offers;
mod sleep;
mod staging;
mod stop;
mod support;
mod watch;
