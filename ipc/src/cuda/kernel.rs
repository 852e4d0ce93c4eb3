//! The host side of the kernels in `copy.ptx` and `scatter.ptx`.

use std::sync::atomic::{AtomicU64, Ordering};

use super::api::{self, Api};
use super::scatter;
use crate::driver::{CopyKernel, Span};
use crate::error::Result;
use crate::program::Module;
use crate::symbols::output;
use crate::{CopyOp, Stream};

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
    /// Each kernel, and its short twin.
    copy: [u64; 2],
    scatter: [u64; 2],
    /// Pinned memory where each launch stores its number when it has finished.
    flag: u64,
    launches: u64,
}

/// The text of the module. Each kernel has a twin that differs only in its
/// name and the length of its parameter.
fn module_text() -> String {
    let with_twin = |ptx: &str, bytes: [usize; 2]| {
        let [long, short] = bytes.map(|bytes| format!("(.param .align 8 .b8 launch[{bytes}])"));
        format!("{ptx}{}", ptx.replace(&long, &format!("_short{short}")))
    };
    let copy =
        with_twin(include_str!("copy.ptx"), [WINDOW, SHORT_WINDOW as usize].map(|it| 16 + 24 * it));
    let scatter = with_twin(include_str!("scatter.ptx"), scatter::BYTES);
    format!("{}{copy}{scatter}", include_str!("report.ptx"))
}

impl Kernel {
    pub fn load(api: &'static Api) -> Result<Kernel> {
        let context = output(|context| api.cuCtxGetCurrent(context))?;
        let names = [
            c"nearwire_copy",
            c"nearwire_copy_short",
            c"nearwire_scatter",
            c"nearwire_scatter_short",
        ];
        let Module { handle: module, kernels } = api.load_module(module_text(), &names)?;
        let (copy, scatter) = ([kernels[0], kernels[1]], [kernels[2], kernels[3]]);
        let mut kernel = Kernel { api, context, module, copy, scatter, flag: 0, launches: 0 };
        api.cuMemHostAlloc(&mut kernel.flag, 64, api::PIN_FLAGS)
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
                || !self.api.may_touch(self.context, to, copy.len, &mut known_to)
                || !self.api.may_touch(self.context, from, copy.len, &mut known_from)
            {
                break;
            }
            *entry = [to, from, copy.len];
            most_units = most_units.max(copy.len / unit);
            count += 1;
        }
        if let Some(most_columns) = MAX_BLOCKS.checked_div(count) {
            let columns = most_units.div_ceil(2 * u64::from(THREADS)).min(most_columns) as u32;
            let function = self.copy[usize::from(count <= SHORT_WINDOW)];
            // SAFETY: the caller keeps the ranges alive, and this context can reach them.
            unsafe {
                self.api.launch(
                    function,
                    [columns, count as u32, THREADS],
                    stream,
                    (&raw const launch).cast(),
                )
            }?;
            self.launches += 1;
        }
        Ok(count as usize)
    }

    unsafe fn scatter(&mut self, stream: Stream, copy: &CopyOp, counted: bool) -> Result<bool> {
        let [to, from] = copy.cursors;
        let reach = |side, span| self.api.reach(self.context, side, span);
        let reached = reach(copy.to, to.span(copy.len)).zip(reach(copy.from, from.span(copy.len)));
        let Some(addresses) = reached else { return Ok(false) };
        let mut done = 0;
        while done < copy.len {
            let ends = [to.after(addresses.0, done), from.after(addresses.1, done)];
            let mut launch = scatter::Launch::new(ends, copy.len - done);
            done += launch.len;
            if counted && done == copy.len {
                (launch.flag, launch.number) = (self.flag, self.launches + 1);
            }
            let blocks = (launch.len / launch.unit).div_ceil(THREADS.into()).min(MAX_BLOCKS) as u32;
            let function = self.scatter[usize::from(launch.is_short())];
            // SAFETY: the caller keeps both ends alive, and this context can reach all of their spans.
            unsafe {
                self.api.launch(function, [blocks, 1, THREADS], stream, (&raw const launch).cast())
            }?;
        }
        self.launches += u64::from(counted);
        Ok(true)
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
