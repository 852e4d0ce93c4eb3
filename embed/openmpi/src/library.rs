//! Finding Open MPI's symbols.

use std::ffi::{CStr, c_char, c_int, c_void};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Series {
    V4,
    V5,
}

/// `libopen-pal` and the libraries that it needs.
pub struct Library(*mut c_void);

impl Library {
    /// Python loads MPI with `RTLD_LOCAL`, which keeps it out of the default scope. That scope is
    /// only for an Open MPI that was linked statically.
    pub fn find() -> Self {
        unsafe extern "C" fn visit(
            object: *mut libc::dl_phdr_info,
            _size: usize,
            found: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader gives a valid object, and `found` is the variable below.
            unsafe {
                let path = (*object).dlpi_name;
                let bytes = if path.is_null() { &[] } else { CStr::from_ptr(path).to_bytes() };
                let file = bytes.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
                let is_opal = file.windows(8).any(|part| part == b"open-pal");
                if is_opal {
                    *found.cast() = path;
                }
                is_opal.into()
            }
        }
        let mut path: *const c_char = std::ptr::null();
        // SAFETY: the path belongs to the library that is calling us. The handle is never closed,
        // since the symbols are kept for good.
        unsafe {
            libc::dl_iterate_phdr(Some(visit), (&raw mut path).cast());
            match path.is_null() {
                true => Self(libc::RTLD_DEFAULT),
                false => Self(libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD)),
            }
        }
    }

    /// # Safety
    /// `T` must be a pointer to what the symbol is.
    pub unsafe fn get<T>(&self, name: &CStr) -> Result<T, String> {
        const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open, and the name ends in a zero.
        let symbol = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        if symbol.is_null() {
            let name = name.to_string_lossy();
            return Err(format!("it knows Open MPI 4.1 and 5.0, and this one has no {name}"));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&symbol) })
    }
}
