//! Reaching into a peer's shared heap.

use std::io;
use std::task::{Poll, ready};

use nearwire_ipc::Extent;
use nearwire_shm::linux::heap::FarSegment;

use crate::link::env::Env;
use crate::link::peers::Peer;
use crate::{Error, ErrorKind};

/// Why a side could not copy, and how widely that holds.
pub type Failure = (Error, Extent);

/// The segments that we have mapped.
#[derive(Default)]
pub struct FarHeap(Vec<(u8, FarSegment)>);

impl FarHeap {
    /// Where this process has a range of a peer's heap. The segment is mapped on first use, and
    /// stays so while the peer is attached. After `Pending` it must be called again.
    #[inline]
    pub fn locate(
        &mut self,
        peer: &Peer,
        segment: u8,
        address: u64,
        len: u64,
        env: &mut Env,
    ) -> Poll<Result<u64, Failure>> {
        let at = match self.0.iter().position(|(index, _)| *index == segment) {
            Some(at) => at,
            None => {
                let opened = peer.connection.line.open_heap(segment);
                env.restless |= opened.is_pending();
                self.0.push((segment, ready!(opened).map_err(unmapped)?));
                self.0.len() - 1
            }
        };
        Poll::Ready(self.0[at].1.locate(address, len).ok_or_else(|| {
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
