//! What C hands over that is more than a number: sized structs, bytes, and our own values.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::error::{NW_ERROR_BAD_BUFFER, Result, fail, given, invalid};

/// No struct of any release is larger.
pub(crate) const MOST_STRUCT_BYTES: usize = 4096;

/// Views the start of a `T`, which starts with its size in a `u32`, as the `First` that it was in the
/// first release. Each has added whole words. One from a later release is accepted if all that we do
/// not know of it is zero.
///
/// # Safety
/// `pointer` is null, or has as many bytes as it says, for `'a`.
#[inline(always)]
pub(crate) unsafe fn sized<'a, T, First>(
    pointer: *const T,
    name: &str,
) -> Result<Option<&'a First>> {
    #[cold]
    unsafe fn check(start: *const u8, size: usize, known: usize, name: &str) -> Result<()> {
        if !(known..=MOST_STRUCT_BYTES).contains(&size) {
            return Err(invalid(format!("{name}.size is {size}; set it to sizeof({name})")));
        }
        // SAFETY: the caller's promise.
        let unknown = unsafe { std::slice::from_raw_parts(start.add(known), size - known) };
        match unknown.iter().all(|byte| *byte == 0) {
            true => Ok(()),
            false => Err(invalid(format!("{name} has a field set that needs a newer nearwire"))),
        }
    }
    if pointer.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise; it is viewed only once its size has been checked.
    unsafe {
        let size = pointer.cast::<u32>().read() as usize;
        // A size that is too small, or not of whole words, makes this huge.
        let later_words = size.wrapping_sub(size_of::<First>()).rotate_right(3);
        if later_words > (size_of::<T>() - size_of::<First>()) / 8 {
            check(pointer.cast(), size, size_of::<T>(), name)?;
        }
        Ok(Some(&*pointer.cast()))
    }
}

/// Fails if no memory can be at that place.
#[inline(always)]
pub(crate) fn check_range(start: *const c_void, len: usize) -> Result<()> {
    let end = (start as usize).saturating_add(len);
    if len != 0 && (start.is_null() || end > isize::MAX as usize) {
        return Err(no_such_range(start, len));
    }
    Ok(())
}

#[cold]
fn no_such_range(start: *const c_void, len: usize) -> crate::error::Failure {
    fail(NW_ERROR_BAD_BUFFER, format_args!("there can be no buffer of {len} bytes at {start:p}"))
}

/// # Safety
/// The bytes are host memory that nobody writes during `'a`.
#[inline(always)]
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> Result<&'a [u8]> {
    check_range(start, len)?;
    // SAFETY: the caller's promise, and it is not null.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), len) } })
}

/// The array that is the argument called `name`.
///
/// # Safety
/// `start` is null, or has `count` values for `'a`.
pub(crate) unsafe fn list<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    given((!start.is_null()).then_some(()), name)?;
    check_range(start.cast(), count.saturating_mul(size_of::<T>()))?;
    // SAFETY: the caller's promise, and it is not null.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// Marks the values that one endpoint or link has given to C. Its address makes it random.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seal(u64);

impl Seal {
    pub fn new(address: &nearwire::Address) -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(address) | 1)
    }

    pub fn wrap<T: Copy, const N: usize>(self, value: T) -> [MaybeUninit<u64>; N] {
        const { assert!(size_of::<T>() <= 8 * (N - 1) && align_of::<T>() <= 8) };
        let mut words = [MaybeUninit::new(self.0); N];
        // SAFETY: it fits, and is aligned.
        unsafe { words[1..].as_mut_ptr().cast::<T>().write(value) };
        words
    }

    /// `None` if `words` do not bear this seal.
    ///
    /// # Safety
    /// The first word is initialised. If it is the seal, `wrap` made them all, from a `T`.
    pub unsafe fn unwrap<T: Copy>(self, words: &[MaybeUninit<u64>]) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe {
            (words[0].assume_init() == self.0).then(|| words[1..].as_ptr().cast::<T>().read())
        }
    }
}
