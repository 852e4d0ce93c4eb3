//! Cancelling.
//!
//! MPICH posts a receive from any source twice: here, and in its own shared memory. To cancel it,
//! it calls `fi_cancel`, reads the queue once, and takes the receive for cancelled unless that read
//! has brought its end. So when the cancel comes too late, the receive is finished first, and its
//! completion is the next one read.

use super::Ep;
use super::finish::{FROM_ANY, Op};
use crate::abi::*;
use crate::domain::Shared;
use crate::failure::{Result, code};

#[derive(Clone, Copy, Debug)]
pub enum Cancel {
    Done,
    /// With the operation that had the context, unless it has ended.
    TooLate(Option<usize>),
}

impl Ep {
    /// Cancels a receive that no message has matched, or a send of which the peer has seen nothing.
    pub fn cancel(&mut self, shared: &mut Shared, context: usize) -> Result<Cancel> {
        if self.cancel_untagged(shared, context)? {
            return Ok(Cancel::Done);
        }
        let ops = self.ops.iter().filter(|(_, op)| op.is_cancelled_by(context));
        let found: Vec<_> = ops.map(|(index, _)| index).collect();
        for &index in &found {
            if self.endpoint.cancel_unmatched(index as u64).map_err(code)? {
                return Ok(Cancel::Done);
            }
        }
        Ok(Cancel::TooLate(found.first().copied()))
    }

    /// Follows a cancel that came too late. `FI_EAGAIN` while its receive has yet to end.
    pub fn report_next(&self, shared: &mut Shared, context: usize, op: Option<usize>) -> Result {
        if let Some(Op::Receive(report, _) | Op::Scatter(report, _)) =
            op.and_then(|index| self.ops.get(index))
            && report.context == context
            && report.flags & FROM_ANY != 0
        {
            return Err(FI_EAGAIN);
        }
        if let Some(queue) = self.rx.queue {
            shared.queues[queue].put_first(context, FI_RECV | FI_TAGGED);
        }
        Ok(())
    }
}
