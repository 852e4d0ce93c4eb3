//! The host side of the copy kernel in `copy.ptx`.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use super::api::attribute::{
    ACCESS_FLAGS, CONTEXT, MAPPING_SIZE, MAPPING_START, RANGE_SIZE, RANGE_START,
};
use super::api::{self, Api};
use crate::driver::{CopyKernel, Span};
use crate::error::Result;
use crate::symbols::output;
use crate::{CopyOp, Stream};

const PTX: &str = include_str!("copy.ptx");
/// The length of the list in the kernel's parameter.
const WINDOW: usize = 64;
/// The same for the kernel's short twin, whose smaller parameter launches 0.4 µs sooner.
const SHORT_WINDOW: u64 = 4;
const THREADS: u32 = 512;
/// Enough blocks to fill the largest GPUs. More would only queue up at the counter.
const MAX_BLOCKS: u64 = 512;
/// The longest copy whose ends are so aligned that it must go byte by byte.
const MAX_BYTEWISE: u64 = 256 << 10;

/// The kernel's parameter.
#[repr(C)]
struct Launch {
    flag: u64,
    number: u64,
    /// Destination, source and length.
    copies: [[u64; 3]; WINDOW],
}

#[derive(Debug)]
pub(super) struct Kernel {
    api: &'static Api,
    context: u64,
    module: u64,
    function: u64,
    short_function: u64,
    /// Pinned memory where each launch stores its number when it has finished.
    flag: u64,
    launches: u64,
}

/// Appends a second kernel that differs only in its name and the length of its list, and a zero.
fn with_short_twin(ptx: &str) -> String {
    let parameter = |copies: u64| format!("launch[{}]", 16 + 24 * copies);
    let entry = &ptx[ptx.find(".visible .entry").unwrap_or(0)..];
    let twin = entry
        .replace("nearwire_copy", "nearwire_copy_few")
        .replace(&parameter(WINDOW as u64), &parameter(SHORT_WINDOW));
    format!("{ptx}{twin}\0")
}

impl Kernel {
    pub fn load(api: &'static Api) -> Result<Kernel> {
        let context = output(|context| api.cuCtxGetCurrent(context))?;
        let text = with_short_twin(PTX);
        // SAFETY: the text ends with a zero.
        let module =
            output(|module| unsafe { api.cuModuleLoadData(module, text.as_ptr().cast()) })?;
        let mut kernel =
            Kernel { api, context, module, function: 0, short_function: 0, flag: 0, launches: 0 };
        let find = |function, name: &CStr| {
            // SAFETY: the name ends with a zero.
            unsafe { api.cuModuleGetFunction(function, module, name.as_ptr()) }
        };
        find(&mut kernel.function, c"nearwire_copy")
            .and(find(&mut kernel.short_function, c"nearwire_copy_few"))
            .and_then(|()| api.cuMemHostAlloc(&mut kernel.flag, 64, api::PIN_FLAGS))
            .inspect_err(|_| kernel.unload())?;
        // Relaxed: the first launch comes later on this thread.
        kernel.flag().store(0, Ordering::Relaxed);
        Ok(kernel)
    }

    fn flag(&self) -> &AtomicU64 {
        // SAFETY: the memory is aligned and lives until `unload` or the end of the context, after
        // which the kernel is not used. The device writes it with single 64-bit stores.
        unsafe { AtomicU64::from_ptr(self.flag as *mut u64) }
    }

    /// Whether a kernel of this context may use a range. A plain copy can reach another context or
    /// refuse a freed pointer, but a kernel's fault would ruin the context. `known` is the last
    /// mapping found usable, which holds for one launch, as its buffers are all alive.
    fn may_touch(&self, mut address: u64, len: u64, known: &mut Span) -> bool {
        let end = address.saturating_add(len);
        while !known.holds(address, end - address) {
            if known.holds(address, 1) {
                address = known.end();
            }
            let names =
                [ACCESS_FLAGS, CONTEXT, RANGE_START, RANGE_SIZE, MAPPING_START, MAPPING_SIZE];
            let Ok([access, context, start, size, piece, piece_size]) =
                self.api.attributes(&names, address)
            else {
                return false;
            };
            let start_of_both = start.max(piece);
            let end_of_both = start.saturating_add(size).min(piece.saturating_add(piece_size));
            let usable =
                Span { start: start_of_both, len: end_of_both.saturating_sub(start_of_both) };
            let ours = context == 0 || context == self.context;
            if access as u32 != api::READ_WRITE || !ours || !usable.holds(address, 1) {
                return false;
            }
            *known = usable;
        }
        true
    }
}

impl CopyKernel for Kernel {
    unsafe fn launch(&mut self, stream: Stream, copies: &[CopyOp]) -> Result<usize> {
        let mut launch =
            Launch { flag: self.flag, number: self.launches + 1, copies: [[0; 3]; WINDOW] };
        let (mut count, mut most_units) = (0, 1);
        let (mut known_to, mut known_from) = (Span::default(), Span::default());
        for (copy, entry) in copies.iter().zip(&mut launch.copies) {
            let (to, from) = (copy.to.address(), copy.from.address());
            let unit = match to ^ from {
                apart if apart % 16 == 0 => 16,
                apart if apart % 4 == 0 => 4,
                _ => 1,
            };
            if (unit == 1 && copy.len > MAX_BYTEWISE)
                || !self.may_touch(to, copy.len, &mut known_to)
                || !self.may_touch(from, copy.len, &mut known_from)
            {
                break;
            }
            *entry = [to, from, copy.len];
            most_units = most_units.max(copy.len / unit);
            count += 1;
        }
        if let Some(most_columns) = MAX_BLOCKS.checked_div(count) {
            let columns = most_units.div_ceil(2 * u64::from(THREADS)).min(most_columns) as u32;
            let function = if count <= SHORT_WINDOW { self.short_function } else { self.function };
            let arguments = [ptr::from_ref(&launch).cast()];
            // SAFETY: the argument has the layout that the kernel declares, and the driver copies
            // it. The caller keeps the ranges alive, and this context can reach them.
            unsafe {
                self.api.cuLaunchKernel(
                    function,
                    columns,
                    count as u32,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream.0,
                    arguments.as_ptr(),
                    0,
                )
            }?;
            self.launches += 1;
        }
        Ok(count as usize)
    }

    fn finished(&mut self) -> u64 {
        // Acquire: pairs with the kernel's fence before its store, so the copies have landed.
        self.flag().load(Ordering::Acquire)
    }

    fn unload(&mut self) {
        let _ = self.api.cuModuleUnload(self.module);
        if self.flag != 0 {
            // SAFETY: no launch is running, and the flag is not read again.
            let _ = unsafe { self.api.cuMemFreeHost(self.flag) };
        }
    }
}
