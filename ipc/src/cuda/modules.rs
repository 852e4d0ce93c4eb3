//! Loading and launching kernels, and what they may touch.

use std::ffi::{CStr, CString, c_void};

use super::api::attribute::{
    ACCESS_FLAGS, CONTEXT, MAPPING_SIZE, MAPPING_START, RANGE_SIZE, RANGE_START,
};
use super::api::{self, Api};
use crate::driver::Span;
use crate::error::Result;
use crate::program::Module;
use crate::symbols::output;
use crate::{Error, Side, Stream};

impl Api {
    pub(super) fn load_module(&self, text: String, names: &[&CStr]) -> Result<Module> {
        let text = CString::new(text).map_err(|why| Error::new(why.to_string()))?;
        // SAFETY: the text ends with a zero.
        let handle = output(|module| unsafe { self.cuModuleLoadData(module, text.as_ptr()) })?;
        let find = |name: &&CStr| {
            // SAFETY: so does each name.
            output(|kernel| unsafe { self.cuModuleGetFunction(kernel, handle, name.as_ptr()) })
        };
        let kernels = names.iter().map(find).collect::<Result<_>>();
        Ok(Module { handle, kernels: kernels.inspect_err(|_| _ = self.cuModuleUnload(handle))? })
    }

    /// # Safety
    /// The parameter must have the layout that the kernel declares, or begin with that. The
    /// memory that it names must stay valid and within this context's reach.
    pub(super) unsafe fn launch(
        &self,
        kernel: u64,
        [x, y, threads]: [u32; 3],
        stream: Stream,
        parameter: *const c_void,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The driver copies the parameter.
        Ok(unsafe {
            self.cuLaunchKernel(kernel, x, y, 1, threads, 1, 1, 0, stream.0, &parameter, 0)
        }?)
    }

    /// Whether a kernel of the context `own` may use a range. A plain copy can reach another context or
    /// refuse a freed pointer, but a kernel's fault would ruin the context. `known` is the last
    /// mapping found usable, which holds for one launch, as its buffers are all alive.
    pub(super) fn may_touch(&self, own: u64, mut address: u64, len: u64, known: &mut Span) -> bool {
        let end = address.saturating_add(len);
        while !known.holds(address, end - address) {
            if known.holds(address, 1) {
                address = known.end();
            }
            let names =
                [ACCESS_FLAGS, CONTEXT, RANGE_START, RANGE_SIZE, MAPPING_START, MAPPING_SIZE];
            let Ok([access, context, start, size, piece, piece_size]) =
                self.attributes(&names, address)
            else {
                return false;
            };
            let start_of_both = start.max(piece);
            let end_of_both = start.saturating_add(size).min(piece.saturating_add(piece_size));
            let usable =
                Span { start: start_of_both, len: end_of_both.saturating_sub(start_of_both) };
            let ours = context == 0 || context == own;
            if access as u32 != api::READ_WRITE || !ours || !usable.holds(address, 1) {
                return false;
            }
            *known = usable;
        }
        true
    }

    /// Where a kernel of that context finds `span` bytes, if it may touch them.
    pub(super) fn reach(&self, own: u64, side: Side, span: u64) -> Option<u64> {
        match side {
            Side::Device(at) => self.may_touch(own, at, span, &mut Span::default()).then_some(at),
            Side::Managed(at) => Some(at),
            Side::Pinned(at) => {
                output(|found| self.cuMemHostGetDevicePointer_v2(found, at, 0)).ok()
            }
            Side::Host(_) | Side::Mixed(_) => None,
        }
    }
}
