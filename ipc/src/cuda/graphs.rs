//! Finding out whether the process has ever made a graph.
//!
//! No call says whether some stream is being captured without spoiling that capture. But each
//! capture makes a graph, and the driver numbers graphs from one. Only its drawing of a graph shows
//! that number.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, memfd_create};

use super::api::Api;
use crate::symbols::output;

impl Api {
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
