//! The host side of the kernels in `copy.ptx` and `scatter.ptx`.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use super::api::attribute::{
    ACCESS_FLAGS, CONTEXT, MAPPING_SIZE, MAPPING_START, RANGE_SIZE, RANGE_START,
};
use super::api::{self, Api};
use super::scatter;
use crate::driver::{CopyKernel, Span};
use crate::error::Result;
use crate::symbols::output;
use crate::{CopyOp, Side, Stream};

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

/// The text of the module, with a zero at its end. Each kernel has a twin that differs only in its
/// name and the length of its parameter.
fn module_text() -> String {
    let with_twin = |ptx: &str, bytes: [usize; 2]| {
        let [long, short] = bytes.map(|bytes| format!("(.param .align 8 .b8 launch[{bytes}])"));
        format!("{ptx}{}", ptx.replace(&long, &format!("_short{short}")))
    };
    let copy =
        with_twin(include_str!("copy.ptx"), [WINDOW, SHORT_WINDOW as usize].map(|it| 16 + 24 * it));
    let scatter = with_twin(include_str!("scatter.ptx"), scatter::BYTES);
    format!("{}{copy}{scatter}\0", include_str!("report.ptx"))
}

impl Kernel {
    pub fn load(api: &'static Api) -> Result<Kernel> {
        let context = output(|context| api.cuCtxGetCurrent(context))?;
        let text = module_text();
        // SAFETY: the text ends with a zero.
        let module =
            output(|module| unsafe { api.cuModuleLoadData(module, text.as_ptr().cast()) })?;
        let mut kernel =
            Kernel { api, context, module, copy: [0; 2], scatter: [0; 2], flag: 0, launches: 0 };
        let find = |function: &mut u64, name: &CStr| {
            // SAFETY: the name ends with a zero.
            unsafe { api.cuModuleGetFunction(function, module, name.as_ptr()) }
        };
        find(&mut kernel.copy[0], c"nearwire_copy")
            .and(find(&mut kernel.copy[1], c"nearwire_copy_short"))
            .and(find(&mut kernel.scatter[0], c"nearwire_scatter"))
            .and(find(&mut kernel.scatter[1], c"nearwire_scatter_short"))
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

    /// Where a kernel of this context finds `span` bytes, if it may touch them.
    fn reach(&self, side: Side, span: u64) -> Option<u64> {
        match side {
            Side::Device(at) => self.may_touch(at, span, &mut Span::default()).then_some(at),
            Side::Managed(at) => Some(at),
            Side::Pinned(at) => {
                output(|found| self.api.cuMemHostGetDevicePointer_v2(found, at, 0)).ok()
            }
            Side::Host(_) | Side::Mixed(_) => None,
        }
    }

    /// # Safety
    /// The parameter must have the layout that the function declares, or begin with that. The
    /// memory that it names must stay valid and within this context's reach.
    unsafe fn run<T>(
        &self,
        function: u64,
        [x, y]: [u32; 2],
        stream: Stream,
        parameter: &T,
    ) -> Result<()> {
        let arguments = [ptr::from_ref(parameter).cast()];
        // SAFETY: the caller's promise. The driver copies the parameter.
        Ok(unsafe {
            self.api.cuLaunchKernel(
                function,
                x,
                y,
                1,
                THREADS,
                1,
                1,
                0,
                stream.0,
                arguments.as_ptr(),
                0,
            )
        }?)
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
            let function = self.copy[usize::from(count <= SHORT_WINDOW)];
            // SAFETY: the caller keeps the ranges alive, and this context can reach them.
            unsafe { self.run(function, [columns, count as u32], stream, &launch) }?;
            self.launches += 1;
        }
        Ok(count as usize)
    }

    unsafe fn scatter(&mut self, stream: Stream, copy: &CopyOp, counted: bool) -> Result<bool> {
        let [to, from] = copy.cursors;
        let reached =
            self.reach(copy.to, to.span(copy.len)).zip(self.reach(copy.from, from.span(copy.len)));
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
            unsafe { self.run(function, [blocks, 1], stream, &launch) }?;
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
