//! The export table: an allocation is exported once, and dropped again when it lies idle.
//!
//! Nothing here calls the driver about memory that no operation holds. A query, and the release of
//! a retained VMM handle, can both crash it while another thread frees that memory.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::driver::{Attributes, Driver, Span};
use crate::error::Result;
use crate::gpus::walk_pieces;
use crate::handle::{Form, Piece};
use crate::{Buffer, Error, Gpus, Handle, Kind, Place, lock, proof};

/// Marks the tokens of pools. The token of a VMM piece is its id.
const POOL_TOKEN: u64 = 1 << 63;

/// By allocation id.
type Table = Mutex<FxHashMap<u64, Export>>;

#[derive(Debug, Default)]
pub(crate) struct Exports {
    table: Arc<Table>,
    /// Held while the driver exports, so that no allocation is exported twice.
    pools: Mutex<Pools>,
}

#[derive(Debug, Default)]
struct Pools {
    /// By the driver's handle, which a new pool may inherit from a destroyed one.
    tokens: FxHashMap<u64, u64>,
    issued: u64,
}

#[derive(Debug)]
struct Export {
    place: Place,
    reservation: Span,
    pool: u64,
    /// Where it starts, if it is a VMM piece.
    piece: Option<u64>,
    form: Result<Form>,
    holds: usize,
    /// Whether it has been asked for since the table last aged.
    used: bool,
}

impl Export {
    fn take(&mut self) -> Result<Form> {
        self.used = true;
        self.holds += usize::from(self.form.as_ref().is_ok_and(Form::needs_descriptors));
        self.form.clone()
    }
}

/// An operation's promise that an exported buffer stays allocated. Importers get descriptors for it
/// only while there is one, and dropping it waits for a descriptor that is being made.
#[derive(Debug, Default)]
pub struct Hold {
    first: Option<(Arc<Table>, u64)>,
    /// The ids of further VMM pieces.
    more: Vec<u64>,
}

impl Hold {
    /// What an importer is told when there is none.
    pub const MISSING: &str = "no operation holds that memory any more";
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if let Some((table, first)) = &self.first {
            let mut table = lock(table);
            for id in self.more.iter().chain([first]) {
                table.entry(*id).and_modify(|it| (it.holds, it.used) = (it.holds - 1, true));
            }
        }
    }
}

impl Exports {
    pub fn len(&self) -> usize {
        lock(&self.table).len()
    }

    /// Drops the exports that nobody has asked for since the last call.
    pub fn age(&self) {
        self.remove(|export| !std::mem::take(&mut export.used));
    }

    pub fn clear(&self) {
        self.remove(|_| true);
    }

    /// Drops the chosen exports, unless an operation holds them.
    fn remove(&self, mut chosen: impl FnMut(&mut Export) -> bool) {
        lock(&self.table).retain(|_, export| export.holds != 0 || !chosen(export));
    }

    fn known(&self, id: u64) -> Option<Result<Form>> {
        lock(&self.table).get_mut(&id).map(Export::take)
    }

    /// Takes over what `Export::take` has counted.
    fn hold(&self, hold: &mut Hold, id: u64, form: &Form) {
        match hold.first {
            _ if !form.needs_descriptors() => {}
            None => hold.first = Some((self.table.clone(), id)),
            Some(_) => hold.more.push(id),
        }
    }
}

impl Pools {
    fn export(&mut self, driver: &dyn Driver, found: &Attributes) -> Result<Form> {
        let address = found.extent.start;
        if let Some(&token) = self.tokens.get(&found.pool)
            && let Ok(data) = driver.export_pointer(address)
        {
            return Ok(Form::Pool { token, data });
        }
        // A pool that refuses has never been exported, so it is a new one whatever its handle.
        drop(driver.export_pool(found.pool)?);
        self.issued += 1;
        let token = POOL_TOKEN | self.issued;
        self.tokens.insert(found.pool, token);
        Ok(Form::Pool { token, data: driver.export_pointer(address)? })
    }
}

impl Gpus {
    /// Makes a handle for a buffer, which must stay allocated for as long as the hold is kept. While
    /// an allocation is in use the driver is asked once, and its refusal is remembered too.
    pub fn export(&self, buffer: &Buffer) -> Result<(Handle, Hold)> {
        let (Some(place), true) = (buffer.place, buffer.exportable) else {
            return Err(Error::new(match buffer.kind {
                Kind::Pool => "this memory's pool has no descriptor handles".into(),
                Kind::Vmm => "this VMM memory has no descriptor handles, or spans GPUs".into(),
                kind => format!("this {kind} memory has no handle that another process could open"),
            }));
        };
        if !buffer.extent.holds(buffer.address, buffer.span()) {
            return self.export_pieces(place, buffer);
        }
        let form = match self.exports.known(buffer.allocation) {
            Some(form) => form?,
            None => self.export_once(place, &self.look_up(place, buffer)?)?,
        };
        let mut hold = Hold::default();
        self.exports.hold(&mut hold, buffer.allocation, &form);
        let handle = Handle {
            gpu: place.gpu,
            allocation: buffer.allocation,
            extent: buffer.extent,
            offset: buffer.address - buffer.extent.start,
            len: buffer.span(),
            form,
        };
        Ok((handle, hold))
    }

    fn export_pieces(&self, place: Place, buffer: &Buffer) -> Result<(Handle, Hold)> {
        let backend = self.backend(place)?;
        let first = backend.query(buffer.address)?.ok_or_else(|| freed(buffer.address))?;
        let mut pieces = Vec::new();
        walk_pieces(backend, &first, buffer.address, buffer.span(), |piece| {
            pieces.push(*piece);
            Ok(())
        })?;
        let named = pieces.iter().map(|piece| Piece { id: piece.id, len: piece.extent.len });
        let handle = Handle {
            gpu: place.gpu,
            allocation: first.id,
            extent: Span { len: named.clone().map(|piece| piece.len).sum(), ..first.extent },
            offset: buffer.address - first.extent.start,
            len: buffer.span(),
            form: Form::Pieces { reservation: first.reservation, pieces: named.collect() },
        };
        if !handle.fits() {
            let count = pieces.len();
            return Err(Error::new(format!("{count} VMM pieces are too many for one handle")));
        }
        let mut hold = Hold::default();
        for piece in &pieces {
            let known = self.exports.known(piece.id);
            let form = known.unwrap_or_else(|| self.export_once(place, piece))?;
            self.exports.hold(&mut hold, piece.id, &form);
        }
        Ok((handle, hold))
    }

    fn export_once(&self, place: Place, found: &Attributes) -> Result<Form> {
        let mut pools = lock(&self.exports.pools);
        if let Some(form) = self.exports.known(found.id) {
            return form;
        }
        self.proofs.note_export(place);
        let life = self.life(place)?;
        let driver = life.enter()?;
        let Attributes { reservation, pool, extent, id, .. } = *found;
        let piece = (found.kind == Kind::Vmm).then_some(extent.start);
        let form = match found.kind {
            Kind::Pool => pools.export(&*driver, found),
            // The descriptor only proves that one can be made; importers ask for their own.
            Kind::Vmm => driver.export_piece(extent.start).map(|_| Form::Pieces {
                reservation,
                pieces: [Piece { id, len: extent.len }].into(),
            }),
            _ => driver.export_legacy(extent.start).map(Form::Legacy),
        };
        let mut export = Export { place, reservation, pool, piece, form, holds: 0, used: true };
        let form = export.take();
        lock(&self.exports.table).insert(id, export);
        form
    }

    fn look_up(&self, place: Place, buffer: &Buffer) -> Result<Attributes> {
        let found = self.backend(place)?.query(buffer.extent.start)?;
        found.filter(|found| found.id == buffer.allocation).ok_or_else(|| freed(buffer.address))
    }

    /// Makes the descriptor that an importer asked for. The thread needs no context.
    pub fn descriptor(&self, token: u64) -> Result<OwnedFd> {
        if proof::is_token(token) {
            return self.proofs.lend(self, token);
        }
        // Locked throughout, so that the hold, and with it the memory, outlasts the driver's call.
        let table = lock(&self.exports.table);
        let held = |export: &&Export| export.holds > 0;
        let export = match token & POOL_TOKEN {
            0 => table.get(&token).filter(held),
            _ => table.values().filter(held).find(
                |export| matches!(export.form, Ok(Form::Pool { token: pool, .. }) if pool == token),
            ),
        };
        let export = export.ok_or_else(|| Error::new(Hold::MISSING))?;
        let life = self.life(export.place)?;
        let driver = life.enter()?;
        export.piece.map_or_else(|| driver.export_pool(export.pool), |it| driver.export_piece(it))
    }

    /// Drops the exports of the allocation that holds, or held, an address. For VMM those are all
    /// the pieces in the reserved range.
    pub fn release(&self, address: u64) {
        self.exports.remove(|export| export.reservation.holds(address, 1));
    }
}

fn freed(address: u64) -> Error {
    Error::bad_buffer(format!("the allocation at {address:#x} has been freed"))
}
