//! Keeps a forked child away from what it has inherited.

use nearwire_shm::linux::fork;

use crate::{Error, ErrorKind, Result};

/// A value that only the process that made it may change or drop. In a child its mappings and
/// descriptors are gone, its locks may be held, and the words that it shares are the parent's.
#[derive(Debug)]
pub(crate) struct Guarded<T> {
    value: Option<Box<T>>,
    epoch: u32,
}

impl<T> Guarded<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(Box::new(value)), epoch: fork::epoch() }
    }

    /// One that answers as if it had been inherited.
    pub fn empty() -> Self {
        Self { value: None, epoch: fork::epoch() }
    }

    #[inline(always)]
    pub fn get(&self) -> Result<&T> {
        self.value.as_deref().filter(|_| self.epoch == fork::epoch()).ok_or_else(forked)
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> Result<&mut T> {
        self.usable().ok_or_else(forked)
    }

    /// The same, with no error to make.
    #[inline(always)]
    pub fn usable(&mut self) -> Option<&mut T> {
        self.value.as_deref_mut().filter(|_| self.epoch == fork::epoch())
    }

    /// Takes the value for its last use. `None` in a child, where it is leaked.
    pub fn take(&mut self) -> Option<Box<T>> {
        let value = self.value.take();
        if self.epoch == fork::epoch() {
            return value;
        }
        std::mem::forget(value);
        None
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        self.take();
    }
}

#[cold]
pub(crate) fn forked() -> Error {
    let text =
        "this endpoint was made before a fork and belongs to the parent; open a new one here";
    Error::new(ErrorKind::Forked, text)
}
