//! Passing records and finished copies to the transfers that they are for.

use bytemuck::bytes_of;
use nearwire_ipc::Extent;
use nearwire_shm::{Mapped, Record};

use super::context::{Job, Purpose};
use super::transfer::{Ending, Initiator, OtherEnd, Phase, Role, Transfer};
use super::{Parts, Slot, Transfers, assist, direct, drain, feed};
use crate::link::wire::{self, Checked, Chunk, Corrupt, Data, End, TO_OWNER, kind};
use crate::{Error, ErrorKind, Result, Rung};

impl Transfers {
    #[inline]
    pub fn on_record(&mut self, record: &Record<Mapped>, parts: &mut Parts<'_>) -> Checked {
        match record.kind {
            kind::DATA => self.on_data(record, parts),
            kind::PIPE | kind::ASSIST => self.on_request(record, parts),
            kind::CHUNK => self.on_chunk(record, parts),
            kind::RETURN => {
                let ended = parts.gpu.pipe_buffers.end_chunk(record.lane, wire::head(record)?);
                ended.ok_or(Corrupt("it returned a buffer that it did not have"))
            }
            kind::STOP => self.on_stop(record, parts),
            kind::END => self.on_end(record, parts),
            kind::REFUSED => assist::on_refused(&mut self.cx(record.lane, parts), record),
            _ => Err(Corrupt("a record is of no known kind")),
        }
    }

    /// Starts the owner's side of a transfer.
    fn on_request(&mut self, record: &Record<Mapped>, parts: &mut Parts<'_>) -> Checked {
        let lane = record.lane;
        if record.kind == kind::PIPE {
            let pipe: wire::Pipe = wire::head(record)?;
            let is_served = self.served.contains_key(&(lane, pipe.id));
            if let Some(transfer) = feed::on_pipe(&mut self.cx(lane, parts), pipe, is_served)? {
                self.serve(transfer, parts);
            }
        } else if let Some(transfer) = assist::on_assist(&self.cx(lane, parts), record)? {
            self.start(transfer, parts);
        }
        #[cfg(feature = "sim")]
        crate::sim::end_if_killed();
        Ok(())
    }

    /// Takes out the transfer that a peer's record names, if that attempt is still going.
    /// It must be passed to `step`.
    #[inline]
    fn take_named(&mut self, lane: usize, id: u64) -> Option<Box<Transfer>> {
        if id & TO_OWNER != 0 {
            return self.place(*self.served.get(&(lane, id & !TO_OWNER))?)?.take();
        }
        self.place(id as u32 as usize)?.take_if(|it| {
            let remote = matches!(
                &it.role,
                Role::Initiator(Initiator { other_end: OtherEnd::Remote(..), .. })
            );
            remote && it.id == id && it.lane == lane
        })
    }

    fn on_data(&mut self, record: &Record<Mapped>, parts: &mut Parts<'_>) -> Checked {
        let Data { id, offset } = wire::head(record)?;
        let Some(mut transfer) = self.take_named(record.lane, id) else { return Ok(()) };
        let landed =
            drain::land_data(&mut self.cx(record.lane, parts), &mut transfer, offset, &record.body);
        self.step(transfer, parts);
        landed
    }

    fn on_chunk(&mut self, record: &Record<Mapped>, parts: &mut Parts<'_>) -> Checked {
        let chunk: Chunk = wire::head(record)?;
        let mut kept = Ok(false);
        if let Some(mut transfer) = self.take_named(record.lane, chunk.id) {
            kept =
                drain::land_chunk(&mut self.cx(record.lane, parts), &mut transfer, &chunk, record);
            self.step(transfer, parts);
        }
        if !kept? {
            parts.records.post(record.lane, kind::RETURN, bytes_of(&chunk.number), &[]);
        }
        Ok(())
    }

    fn on_stop(&mut self, record: &Record<Mapped>, parts: &mut Parts<'_>) -> Checked {
        if let Some(mut transfer) =
            self.take_named(record.lane, wire::head::<u64>(record)? | TO_OWNER)
        {
            transfer.end(Ending::Failed(Error::new(ErrorKind::Withdrawn, "it was stopped")));
            self.step(transfer, parts);
        }
        Ok(())
    }

    fn on_end(&mut self, record: &Record<Mapped>, parts: &mut Parts<'_>) -> Checked {
        let End { id, outcome } = wire::head(record)?;
        let cause = (outcome != End::LANDED)
            .then(|| wire::decode_error(record, parts.peers[record.lane].id));
        let cause = cause.transpose()?;
        let Some(mut transfer) = self.take_named(record.lane, id & !TO_OWNER) else {
            return Ok(());
        };
        let refusable = transfer.rung == Rung::GpuBounce;
        match (cause, &transfer.phase) {
            (None, Phase::Landing) => {
                self.finish(transfer, parts);
                return Ok(());
            }
            (Some(cause), Phase::Feed(..) | Phase::Drain(_) | Phase::Landing) => {
                transfer.end(match outcome {
                    End::REFUSED | End::REFUSED_FOR_PAIR if refusable => {
                        Ending::Refused { cause, for_pair: outcome == End::REFUSED_FOR_PAIR }
                    }
                    _ => Ending::Failed(cause),
                });
            }
            // The answer to an attempt that we have left since.
            _ => {}
        }
        self.step(transfer, parts);
        Ok(())
    }

    /// Takes the device copies that have ended, and returns whether there were any.
    pub fn take_copies(&mut self, parts: &mut Parts<'_>) -> bool {
        let mut moved = false;
        while let Some((token, result)) = parts.gpu.next_copied() {
            moved = true;
            let Job { transfer: index, purpose, import } = self.jobs.remove(token as usize);
            // With the cache off this closes the handle, which must come before the peer hears.
            drop(import);
            match &self.table[index] {
                Slot::Pull(pull)
                    if result.is_ok() && pull.finish(parts.peers, parts.records, parts.env) =>
                {
                    let lane = pull.lane;
                    self.pairs[lane].copies -= 1;
                    self.remove(index, lane, parts);
                }
                _ => self.copied(index, purpose, result, parts),
            }
        }
        moved
    }

    fn copied(
        &mut self,
        index: usize,
        purpose: Purpose,
        result: Result<()>,
        parts: &mut Parts<'_>,
    ) {
        let Some(mut transfer) = self.unfold(index).and_then(Option::take) else { return };
        let cx = &mut self.cx(transfer.lane, parts);
        cx.pair.copies -= 1;
        match (purpose, &mut transfer.phase) {
            (Purpose::Direct, _) => {
                direct::chunk_copied(
                    cx,
                    &mut transfer,
                    result.map_err(|cause| (cause, Extent::Allocation)),
                );
                self.step(transfer, parts);
                return;
            }
            (Purpose::Fill(chunk), Phase::Feed(feed, _)) => feed.filled(chunk),
            (Purpose::Land(piped), Phase::Drain(drain)) => {
                drain.copied();
                piped.into_iter().for_each(|piped| cx.gpu.pipe_buffers.give(piped));
            }
            (Purpose::LandChunk(chunk), Phase::Drain(drain)) => {
                drain.copied();
                cx.records.post(cx.peer.lane, kind::RETURN, bytes_of(&chunk), &[]);
            }
            _ => debug_assert!(false, "a transfer changed phase under its copy"),
        }
        if let Err(cause) = result {
            transfer.copy_failed(cause, false);
        }
        self.step(transfer, parts);
    }
}
