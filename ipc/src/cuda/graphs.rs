//! Keeping things alive with a graph, and finding out whether the process has ever made one.
//!
//! No call says whether some stream is being captured without spoiling that capture. But each
//! capture makes a graph, and the driver numbers graphs from one. Only its drawing of a graph shows
//! that number.

use std::ffi::{CString, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, memfd_create};

use super::api::Api;
use crate::error::Result;
use crate::symbols::output;

impl Api {
    pub(super) fn keep_with_graph(&self, graph: u64, token: Arc<()>) -> Result<()> {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        unsafe extern "C" fn destroy(token: *mut c_void) {
            // SAFETY: the driver calls this once, with what it was given below.
            drop(unsafe { Arc::from_raw(token.cast::<()>()) });
        }
        let token = Arc::into_raw(token).cast_mut().cast();
        // SAFETY: `destroy` calls no driver, and this library stays loaded once it has a thread.
        let object = output(|object| unsafe {
            self.cuUserObjectCreate(object, token, destroy, 1, NO_DESTRUCTOR_SYNC)
                .inspect_err(|_| destroy(token))
        })?;
        let kept = self.cuGraphRetainUserObject(graph, object, 1, 0);
        Ok(kept.and(self.cuUserObjectRelease(object, 1))?)
    }

    /// True unless a new graph's number shows that all the earlier ones were made here.
    pub(super) fn has_made_graphs(&self) -> bool {
        static OURS: AtomicU64 = AtomicU64::new(0);
        let Ok(graph) = output(|graph| self.cuGraphCreate(graph, 0)) else { return true };
        // Relaxed: two threads that swap their counts both get the cautious answer.
        let label = format!("\"graph_{}\"", OURS.fetch_add(1, Relaxed) + 1);
        let drawing = self.draw(graph);
        let _ = self.cuGraphDestroy(graph);
        !drawing.is_some_and(|drawing| drawing.contains(&label))
    }

    fn draw(&self, graph: u64) -> Option<String> {
        let file = File::from(memfd_create(c"nearwire-graph", MemfdFlags::CLOEXEC).ok()?);
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
        // SAFETY: the path ends with a zero.
        unsafe { self.cuGraphDebugDotPrint(graph, path.as_ptr(), 0) }.ok()?;
        std::io::read_to_string(file).ok()
    }
}
