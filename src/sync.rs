//! What threads that share an endpoint synchronise with. `loom-tests/tests/turns` compiles the files
//! that use this against its own version.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicUsize};
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, RwLock};
pub(crate) use std::thread;
