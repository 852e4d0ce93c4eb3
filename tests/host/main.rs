//! The contracts of endpoints and links on host memory, between real processes.

#[path = "../support/mod.rs"]
mod support;

mod as_root;
mod bad_input;
mod barrier;
mod closing;
mod common;
mod completion;
mod containers;
mod corruption;
mod death;
mod dropped_futures;
mod examples;
mod futures;
mod giving_up;
mod heap;
mod joining;
mod launchers;
mod matching;
mod names;
mod pace;
mod parts;
mod passing_clients;
mod peer_events;
mod pressure;
mod process;
mod progress;
mod promises;
mod records;
mod requests;
mod restrictions;
mod retries;
mod scale;
mod settings;
mod strangers;
mod submitted;
mod threads;
mod timers;
mod tracing;
mod transfers;
mod undoing;
mod waiting;
