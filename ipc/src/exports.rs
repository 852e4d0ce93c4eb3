//! The export table: each allocation is exported once, and watched until it is freed.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::backend::Life;
use crate::driver::{Attributes, Driver, Span};
use crate::error::Result;
use crate::gpus::walk_pieces;
use crate::handle::{Form, Piece};
use crate::{Buffer, Error, Gpus, Handle, Kind, Place, lock};

/// Marks the tokens of pools. The token of a VMM piece is its id.
const POOL_TOKEN: u64 = 1 << 63;

#[derive(Debug, Default)]
pub(crate) struct Exports {
    table: Mutex<FxHashMap<u64, Export>>,
    /// Held while the driver exports, so that no allocation is exported twice.
    pools: Mutex<Pools>,
    sweepers: Mutex<usize>,
    withdrawals: AtomicU64,
}

#[derive(Debug, Default)]
struct Pools {
    /// By the driver's handle, which a new pool may inherit from a destroyed one.
    tokens: FxHashMap<u64, u64>,
    issued: u64,
}

#[derive(Clone, Debug)]
struct Export {
    place: Place,
    address: u64,
    reservation: Span,
    pool: u64,
    piece: Option<Arc<Retained>>,
    form: Result<Form>,
}

/// Our reference to a VMM piece, taken while an operation held it. Finding the piece by its
/// address later crashes the driver if the application is unmapping it just then.
#[derive(Debug)]
struct Retained {
    life: Life,
    piece: u64,
}

impl Drop for Retained {
    fn drop(&mut self) {
        self.life.release(|driver| driver.release_piece(self.piece));
    }
}

/// Stands for somebody who calls [`Gpus::sweep`]. When the last one goes every export is dropped,
/// since nothing would notice any more that its memory has been freed.
#[derive(Debug)]
pub struct Sweeper(Arc<Gpus>);

impl std::ops::Deref for Sweeper {
    type Target = Gpus;

    fn deref(&self) -> &Gpus {
        &self.0
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let mut sweepers = lock(&self.exports.sweepers);
        *sweepers -= 1;
        if *sweepers == 0 {
            self.remove_exports(|_, _| true);
        }
    }
}

impl Exports {
    pub fn len(&self) -> usize {
        lock(&self.table).len()
    }

    fn known(&self, id: u64) -> Option<Result<Form>> {
        lock(&self.table).get(&id).map(|export| export.form.clone())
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
    /// Makes a handle for a buffer. The driver is asked once for each allocation, and its refusal
    /// is remembered too.
    pub fn export(&self, buffer: &Buffer) -> Result<Handle> {
        let (Some(place), true) = (buffer.place, buffer.exportable) else {
            return Err(Error::new(match buffer.kind {
                Kind::Pool => "this memory's pool has no descriptor handles".into(),
                Kind::Vmm => "this VMM memory has no descriptor handles, or spans GPUs".into(),
                kind => format!("this {kind} memory has no handle that another process could open"),
            }));
        };
        if !buffer.extent.holds(buffer.address, buffer.len) {
            return self.export_pieces(place, buffer);
        }
        let form = match self.exports.known(buffer.allocation) {
            Some(form) => form,
            None => {
                let found = self.still_there(place, buffer.extent.start, buffer.allocation)?;
                self.export_once(place, &found)
            }
        };
        Ok(Handle {
            gpu: place.gpu,
            allocation: buffer.allocation,
            extent: buffer.extent,
            offset: buffer.address - buffer.extent.start,
            len: buffer.len,
            form: form?,
        })
    }

    fn export_pieces(&self, place: Place, buffer: &Buffer) -> Result<Handle> {
        let backend = self.backend(place)?;
        let first = backend.query(buffer.address)?.ok_or_else(|| freed(buffer.address))?;
        let mut pieces = Vec::new();
        walk_pieces(backend, &first, buffer.address, buffer.len, |piece| {
            pieces.push(*piece);
            Ok(())
        })?;
        let named = pieces.iter().map(|piece| Piece { id: piece.id, len: piece.extent.len });
        let handle = Handle {
            gpu: place.gpu,
            allocation: first.id,
            extent: Span { len: named.clone().map(|piece| piece.len).sum(), ..first.extent },
            offset: buffer.address - first.extent.start,
            len: buffer.len,
            form: if pieces.len() == 1 { Form::Piece } else { Form::Pieces(named.collect()) },
        };
        if !handle.fits() {
            let count = pieces.len();
            return Err(Error::new(format!("{count} VMM pieces are too many for one handle")));
        }
        for piece in &pieces {
            self.exports.known(piece.id).unwrap_or_else(|| self.export_once(place, piece))?;
        }
        Ok(handle)
    }

    fn export_once(&self, place: Place, found: &Attributes) -> Result<Form> {
        let mut pools = lock(&self.exports.pools);
        if let Some(form) = self.exports.known(found.id) {
            return form;
        }
        let life = self.life(place)?;
        let driver = life.enter()?;
        let address = found.extent.start;
        let mut piece = None;
        let form = match found.kind {
            Kind::Pool => pools.export(&*driver, found),
            // The descriptor only proves that one can be made; importers ask for their own.
            Kind::Vmm => driver.retain_piece(address).and_then(|retained| {
                piece = Some(Arc::new(Retained { life: life.clone(), piece: retained }));
                driver.export_piece(retained).map(|_| Form::Piece)
            }),
            _ => driver.export_legacy(address).map(Form::Legacy),
        };
        let Attributes { reservation, pool, .. } = *found;
        let export = Export { place, address, reservation, pool, piece, form: form.clone() };
        lock(&self.exports.table).insert(found.id, export);
        form
    }

    fn still_there(&self, place: Place, address: u64, id: u64) -> Result<Attributes> {
        let found = self.backend(place)?.query(address)?;
        found.filter(|found| found.id == id).ok_or_else(|| freed(address))
    }

    /// The same check for memory that no operation holds, which may be freed at this very moment.
    fn check_alive(&self, place: Place, address: u64, id: u64) -> Result<()> {
        let alive = self.backend(place)?.id_at(address)? == Some(id);
        if alive { Ok(()) } else { Err(freed(address)) }
    }

    /// Makes the descriptor that an importer asked for, after checking that the memory behind the
    /// token is still the same. The thread needs no context.
    pub fn descriptor(&self, token: u64) -> Result<OwnedFd> {
        let mut candidates = Vec::new();
        {
            let table = lock(&self.exports.table);
            if token & POOL_TOKEN == 0 {
                let piece = table.get(&token).filter(|export| export.form == Ok(Form::Piece));
                candidates.extend(piece.map(|export| (token, export.clone())));
            } else {
                // Only a live allocation shows that the pool has not been destroyed.
                for (id, export) in table.iter() {
                    if matches!(export.form, Ok(Form::Pool { token: pool, .. }) if pool == token) {
                        candidates.push((*id, export.clone()));
                    }
                }
            }
        }
        let mut refusal = Error::new(format!("nothing is exported under the token {token:#x}"));
        for (id, Export { place, address, pool, piece, .. }) in candidates {
            match self.check_alive(place, address, id) {
                Ok(()) => {
                    let life = self.life(place)?;
                    let driver = life.enter()?;
                    let Some(retained) = &piece else { return driver.export_pool(pool) };
                    let descriptor = driver.export_piece(retained.piece)?;
                    // The application may have remapped the address in between.
                    return self.check_alive(place, address, id).map(|()| descriptor);
                }
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// Whether [`sweep`](Gpus::sweep) has anything to check.
    pub fn has_exports(&self) -> bool {
        self.exports.len() > 0
    }

    /// Drops the exports whose memory has been freed, and returns their ids.
    pub fn sweep(&self) -> Vec<u64> {
        let exports: Vec<_> = lock(&self.exports.table)
            .iter()
            .map(|(id, export)| (*id, export.place, export.address))
            .collect();
        let is_freed = |&(id, place, address): &(u64, Place, u64)| {
            let alive = self.check_alive(place, address, id);
            alive.is_err_and(|error| error.is_bad_buffer() || error.is_sticky())
        };
        let freed: FxHashSet<u64> =
            exports.into_iter().filter(is_freed).map(|(id, ..)| id).collect();
        self.remove_exports(|id, _| freed.contains(&id))
    }

    /// Promises to sweep for as long as the result is kept.
    pub fn sweeper(self: &Arc<Self>) -> Sweeper {
        *lock(&self.exports.sweepers) += 1;
        Sweeper(Arc::clone(self))
    }

    fn remove_exports(&self, chosen: impl Fn(u64, &Export) -> bool) -> Vec<u64> {
        // Collected first, because dropping one calls the driver.
        let removed: Vec<_> =
            lock(&self.exports.table).extract_if(|id, it| chosen(*id, it)).collect();
        // Relaxed: a send that must see it comes after this call in some other way.
        self.exports.withdrawals.fetch_add(removed.len() as u64, Relaxed);
        removed.into_iter().map(|(id, _)| id).collect()
    }

    /// How many exports have been dropped. While this stays the same, every handle is still watched.
    #[inline]
    pub fn withdrawals(&self) -> u64 {
        // Relaxed: see `remove_exports`.
        self.exports.withdrawals.load(Relaxed)
    }

    /// Drops the exports of the allocation that holds, or held, an address, and returns their ids.
    /// For VMM those are all the pieces in the reserved range.
    pub fn release(&self, address: u64) -> Vec<u64> {
        self.remove_exports(|_, export| export.reservation.holds(address, 1))
    }
}

fn freed(address: u64) -> Error {
    Error::bad_buffer(format!("the allocation at {address:#x} has been freed"))
}
