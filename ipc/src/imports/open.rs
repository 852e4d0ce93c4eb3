//! Opening a handle that the cache does not hold. `Ok(None)` means that a descriptor is awaited.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use super::mapping::{Mapping, Opened, Unfinished};
use super::table::Key;
use super::{Fetch, Import, ImportOptions};
use crate::backend::Life;
use crate::driver::{Driver, Opaque, Span};
use crate::error::Result;
use crate::handle::{Form, Piece};
use crate::{Error, Extent, Gpus, Handle, lock};

/// The most descriptors asked for at a time.
const MAX_FETCHES: usize = 4;

pub(super) struct Request<'a> {
    pub gpus: &'a Gpus,
    pub key: Key,
    pub handle: &'a Handle,
    pub options: &'a ImportOptions,
}

impl Request<'_> {
    pub fn open(&self, fetch: &mut Fetch<'_>) -> Result<Option<Arc<Mapping>>> {
        let handle = self.handle;
        if let Some(mapping) = self.find_or(&self.key, || Ok(None))? {
            return Ok(Some(mapping));
        }
        let life = self.gpus.life(self.key.place)?;
        let exporter = self.key.exporter;
        if handle.gpu != life.place.gpu {
            let open = |pattern: &Handle| {
                let key = Key::of(exporter, pattern, life.place);
                let mapping = Request { key, handle: pattern, ..*self }
                    .open_proved(&life, &mut |_| {
                        Poll::Ready(Err(std::io::ErrorKind::InvalidData.into()))
                    })?;
                mapping.map(|mapping| Import::of(mapping, pattern)).transpose()
            };
            if !self.gpus.proofs.prove_import(self.gpus, &life, handle.gpu, fetch, open)? {
                return Ok(None);
            }
        }
        self.open_proved(&life, fetch)
    }

    fn open_proved(&self, life: &Life, fetch: &mut Fetch<'_>) -> Result<Option<Arc<Mapping>>> {
        let handle = self.handle;
        let mut table = lock(&self.gpus.imports.table);
        let has_predecessor =
            !matches!(handle.form, Form::Pool { .. }) && table.make_way(self.key.exporter, handle);
        if self.gpus.expects_spinning()
            && !self.options.closes_safely
            && !table.has_room(handle.extent.len, self.options)
        {
            let text = "the cache of peers' memory is full or off, and while a channel is open, or once \
                        a buffer has been stated to be ready, none closes by itself; see release_device";
            return Err(Error::new(text).holding_for(Extent::Moment));
        }
        drop(table);
        // Relaxed: a closer counts itself before it takes the table's lock.
        let has_predecessor = has_predecessor || self.gpus.imports.tally.closers.load(Relaxed) > 0;
        match &handle.form {
            // A driver may refuse a successor until its predecessor has been closed.
            Form::Legacy(data) => self.open_legacy(life, data).map_err(|error| {
                if has_predecessor { error.holding_for(Extent::Moment) } else { error }
            }),
            Form::Pool { token, data } => self.open_pointer(life, *token, data, fetch),
            Form::Pieces { pieces, .. } => self.open_pieces(life, pieces, fetch),
        }
    }

    /// Runs `open` unless the mapping exists, with other threads' opens shut out.
    fn find_or(
        &self,
        key: &Key,
        open: impl FnOnce() -> Result<Option<Arc<Mapping>>>,
    ) -> Result<Option<Arc<Mapping>>> {
        let imports = &self.gpus.imports;
        let _turn = lock(&imports.tally.opening);
        let found = {
            let mut table = lock(&imports.table);
            table.find(key, self.handle, self.options).or_else(|| table.find_uncached(key))
        };
        if let Some(mapping) = found.filter(|mapping| mapping.serves(self.handle)) {
            return Ok(Some(mapping));
        }
        let opened = open()?;
        if let Some(mapping) = &opened {
            lock(&imports.table).insert(mapping, self.options);
        }
        Ok(opened)
    }

    fn mapping(&self, key: Key, life: &Life, opened: Opened, span: Span) -> Option<Arc<Mapping>> {
        let (origin, reservation) = match opened {
            Opened::Pool(_) => Default::default(),
            _ => (self.handle.extent, self.handle.reservation()),
        };
        // The importer of a pool pointer must free it before the exporter does.
        let cached = self.options.cache && !matches!(opened, Opened::Pointer { .. });
        let tally = self.gpus.imports.tally.clone();
        Some(
            Mapping { key, life: life.clone(), opened, span, origin, reservation, cached, tally }
                .counted(),
        )
    }

    fn open_legacy(&self, life: &Life, data: &Opaque) -> Result<Option<Arc<Mapping>>> {
        self.find_or(&self.key, || {
            let driver = life.enter()?;
            let address = driver.open_legacy(data).map_err(blame)?;
            let span = measure(&*driver, address).inspect_err(|_| {
                let _ = driver.close_legacy(address);
            })?;
            Ok(self.mapping(self.key, life, Opened::Legacy, span))
        })
    }

    fn open_pointer(
        &self,
        life: &Life,
        token: u64,
        data: &Opaque,
        fetch: &mut Fetch<'_>,
    ) -> Result<Option<Arc<Mapping>>> {
        let pool_key = Key { id: token, len: 0, ..self.key };
        let mut pool = self.find_or(&pool_key, || Ok(None))?;
        if pool.is_none()
            && let Some(descriptor) = ask(fetch, token)?
        {
            pool = self.find_or(&pool_key, || {
                let pool = life.enter()?.open_pool(descriptor.as_fd(), life.place.ordinal)?;
                Ok(self.mapping(pool_key, life, Opened::Pool(pool), Span::default()))
            })?;
        }
        let Some(pool) = pool else { return Ok(None) };
        let Opened::Pool(raw) = pool.opened else {
            return Err(Error::new("the handle's token does not name a pool"));
        };
        let table = &self.gpus.imports.table;
        self.find_or(&self.key, || {
            let driver = life.enter()?;
            // The exporter may have replaced the pool, so the next message opens it afresh.
            let opened = driver.open_pointer(raw, data);
            let address = opened.inspect_err(|_| lock(table).retire(&pool_key, false))?;
            let span = measure(&*driver, address).inspect_err(|_| {
                let _ = driver.close_pointer(address);
            })?;
            lock(table).add_member(&pool_key, self.handle, span.len, self.options);
            Ok(self.mapping(self.key, life, Opened::Pointer { _pool: pool }, span))
        })
    }

    fn open_pieces(
        &self,
        life: &Life,
        pieces: &[Piece],
        fetch: &mut Fetch<'_>,
    ) -> Result<Option<Arc<Mapping>>> {
        let table = &self.gpus.imports.table;
        let earlier = lock(table).take_unfinished(&self.key);
        let mut range = earlier
            .filter(|range| range.pieces[..] == *pieces && !range.life.is_over())
            .unwrap_or_else(|| Unfinished {
                life: life.clone(),
                pieces: pieces.into(),
                abandoned: None,
                opened: vec![None; pieces.len()],
            });
        let mut awaited = 0;
        for (piece, opened) in pieces.iter().zip(&mut range.opened) {
            if opened.is_none() && awaited < MAX_FETCHES {
                match ask(fetch, piece.id)? {
                    Some(descriptor) => {
                        *opened = Some(life.enter()?.open_piece(descriptor.as_fd())?)
                    }
                    None => awaited += 1,
                }
            }
        }
        if awaited > 0 {
            if range.opened.iter().any(Option::is_some) {
                lock(table).keep_unfinished(self.key, range);
            }
            return Ok(None);
        }
        self.find_or(&self.key, || {
            let opened = range.opened.iter().flatten();
            let list: Vec<_> = opened.zip(pieces).map(|(raw, piece)| (*raw, piece.len)).collect();
            // The driver refuses a length that a piece does not have.
            let start = life.enter()?.map_pieces(&list, life.place.ordinal)?;
            let span = Span { start, len: self.handle.extent.len };
            Ok(self.mapping(self.key, life, Opened::Pieces(pieces.into()), span))
        })
    }
}

pub(crate) fn ask(fetch: &mut Fetch<'_>, token: u64) -> Result<Option<OwnedFd>> {
    match fetch(token) {
        Poll::Pending => Ok(None),
        Poll::Ready(Ok(descriptor)) => Ok(Some(descriptor)),
        Poll::Ready(Err(error)) => {
            Err(Error::new(format!("the exporter gave no descriptor: {error}")))
        }
    }
}

/// What was really opened at an address, whatever the handle claims.
fn measure(driver: &dyn Driver, address: u64) -> Result<Span> {
    let found = driver.query(address)?.filter(|found| found.extent.holds(address, 1));
    let found =
        found.ok_or_else(|| Error::new("the driver does not know the memory that it opened"))?;
    Ok(Span { start: address, len: found.extent.end() - address })
}

/// Marks the failures that come from how the two processes are set up: an unknown device or
/// context, no peer access, too many peers, and whatever is forbidden or unsupported. HIP's
/// code 17 is not among them, since it gives that for every cause.
fn blame(error: Error) -> Error {
    match error.code() {
        Some(100 | 101 | 201 | 217 | 500 | 711 | 800 | 801) => error.holding_for(Extent::Pair),
        _ => error,
    }
}
