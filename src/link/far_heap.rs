//! Reaching into a peer's shared heap.

use std::io;
use std::task::{Poll, ready};

use nearwire_ipc::Extent;
use nearwire_shm::linux::heap;

use super::core::Core;
use super::direct::Failure;
use crate::{Error, ErrorKind, Rung};

impl Core {
    /// Whether a buffer of ours could go to a peer by `shared-heap`.
    pub fn has_heap_route(&self, lane: usize, address: u64, len: usize) -> bool {
        self.peer(lane).limits.rungs.has(Rung::SharedHeap)
            && heap::segment_of(address, len as u64).is_some()
    }

    /// Where this process has a range of a peer's heap. The segment is mapped on first use, and
    /// stays so while the peer is attached. After `Pending` it must be called again.
    #[inline]
    pub(super) fn locate(
        &mut self,
        lane: usize,
        segment: u8,
        address: u64,
        len: u64,
    ) -> Poll<Result<u64, Failure>> {
        let peer = self.peer_mut(lane);
        let at = match peer.heap.iter().position(|(index, _)| *index == segment) {
            Some(at) => at,
            None => {
                let opened = peer.connection.line.open_heap(segment);
                self.restless |= opened.is_pending();
                let heap = &mut self.peer_mut(lane).heap;
                heap.push((segment, ready!(opened).map_err(unmapped)?));
                heap.len() - 1
            }
        };
        Poll::Ready(self.peer(lane).heap[at].1.locate(address, len).ok_or_else(|| {
            let text = "the buffer is not within the peer's shared heap";
            (Error::new(ErrorKind::System, text), Extent::Pair)
        }))
    }
}

#[cold]
fn unmapped(error: io::Error) -> Failure {
    let text = format!("could not map the peer's shared heap: {error}");
    // Descriptors and address space may be free again for the next message.
    let passing = matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENOMEM) | None);
    (Error::new(ErrorKind::System, text), if passing { Extent::Moment } else { Extent::Pair })
}
