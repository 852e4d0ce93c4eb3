//! Simulated handles and descriptors, and the opening of them.

use std::fs::File;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nearwire_ipc::Kind;
use nearwire_ipc::driver::Opaque;

use super::PeerAccess;
use super::backing::{self, Backing, Name};
use super::faults::Call;
use super::memory::Owner;
use super::state::State;
use crate::Result;

const INVALID: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const SYSTEM_CALL: u32 = 304;

#[derive(Debug)]
pub(super) struct Pool {
    pub ordinal: u32,
    pub exportable: bool,
    pub imported: bool,
    exported: bool,
    nonce: u64,
    /// An imported pool keeps what it has mapped until it is closed.
    held: Vec<Arc<Backing>>,
}

/// What a handle or a descriptor says: a segment, and the process or the pool that it is from.
#[derive(Clone, Copy, Debug)]
struct Ticket {
    name: Name,
    from: u64,
}

impl Ticket {
    fn to_bytes(self) -> Opaque {
        let words = [self.name.id, self.name.nonce, self.from, 0, 0, 0, 0, 0].map(u64::to_le_bytes);
        std::array::from_fn(|at| words[at / 8][at % 8])
    }

    fn from_bytes(bytes: &Opaque) -> Ticket {
        let word = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
        Ticket { name: Name { id: word(0), nonce: word(1) }, from: word(2) }
    }

    fn to_descriptor(self) -> Option<OwnedFd> {
        // SAFETY: the name ends with a zero.
        let raw = unsafe { libc::memfd_create(c"nearwire-sim".as_ptr(), libc::MFD_CLOEXEC) };
        // SAFETY: a descriptor that was just made has no other owner.
        let file = (raw >= 0).then(|| unsafe { File::from_raw_fd(raw) })?;
        file.write_all_at(&self.to_bytes(), 0).ok().map(|()| file.into())
    }

    fn from_descriptor(descriptor: BorrowedFd<'_>) -> Option<Ticket> {
        let mut bytes = [0; 64];
        File::from(descriptor.try_clone_to_owned().ok()?).read_exact_at(&mut bytes, 0).ok()?;
        Some(Ticket::from_bytes(&bytes))
    }
}

impl State {
    pub fn create_pool(&mut self, ordinal: u32, exportable: bool) -> u64 {
        let (handle, nonce) = (self.new_handle(), backing::nonce());
        let pool =
            Pool { ordinal, exportable, imported: false, exported: false, nonce, held: Vec::new() };
        self.pools.insert(handle, pool);
        handle
    }

    fn ticket(&self, call: Call, address: u64, kind: Kind) -> Result<Ticket> {
        let region = self.memory.find(address).filter(|region| region.kind == kind);
        let name = region.and_then(|region| region.exportable());
        name.map(|name| Ticket { name, from: self.process })
            .ok_or_else(|| self.error(call, INVALID))
    }

    /// Attaches a segment that the GPU `ordinal` can reach.
    fn attach(&self, call: Call, name: Name, ordinal: u32) -> Result<Arc<Backing>> {
        let backing = Backing::open(name).ok_or_else(|| self.error(call, INVALID))?;
        let reachable = self.config.peer_access != PeerAccess::Absent;
        if backing.gpu != self.config.visible[ordinal as usize] && !reachable {
            return Err(self.error(call, 217));
        }
        Ok(backing)
    }

    /// Maps another process's allocation, or counts one more open of it.
    fn map_once(
        &mut self,
        call: Call,
        backing: Arc<Backing>,
        kind: Kind,
        ordinal: u32,
        pool: u64,
    ) -> Result<u64> {
        for region in self.memory.regions.values_mut() {
            if let (Owner::Import(opens), Some(mapped)) = (&mut region.owner, &region.backing)
                && (mapped.name, region.ordinal, region.pool) == (backing.name, ordinal, pool)
            {
                *opens += 1;
                return Ok(region.span.start);
            }
        }
        let mapped = self.memory.map(vec![backing], kind, ordinal, pool, Owner::Import(1));
        mapped.ok_or_else(|| self.error(call, OUT_OF_MEMORY))
    }

    pub fn export_legacy(&mut self, address: u64) -> Result<Opaque> {
        self.begin_in_context(Call::ExportLegacy)?;
        self.ticket(Call::ExportLegacy, address, Kind::Device).map(Ticket::to_bytes)
    }

    pub fn open_legacy(&mut self, handle: &Opaque) -> Result<u64> {
        let call = Call::OpenLegacy;
        let (ordinal, ticket) = (self.begin_in_context(call)?, Ticket::from_bytes(handle));
        if ticket.from == self.process {
            return Err(self.error(call, 201));
        }
        self.map_once(call, self.attach(call, ticket.name, ordinal)?, Kind::Device, ordinal, 0)
    }

    pub fn export_piece(&mut self, address: u64) -> Result<OwnedFd> {
        let call = Call::ExportPiece;
        self.begin_in_context(call)?;
        self.ticket(call, address, Kind::Vmm)?
            .to_descriptor()
            .ok_or_else(|| self.error(call, SYSTEM_CALL))
    }

    pub fn open_piece(&mut self, descriptor: BorrowedFd<'_>) -> Result<u64> {
        let call = Call::OpenPiece;
        let ordinal = self.begin_in_context(call)?;
        let ticket =
            Ticket::from_descriptor(descriptor).ok_or_else(|| self.error(call, INVALID))?;
        let (backing, handle) = (self.attach(call, ticket.name, ordinal)?, self.new_handle());
        self.pieces.insert(handle, backing);
        Ok(handle)
    }

    pub fn map_pieces(&mut self, pieces: &[(u64, u64)]) -> Result<u64> {
        let call = Call::MapPieces;
        let ordinal = self.begin_in_context(call)?;
        let whole = |(piece, len): &(u64, u64)| {
            self.pieces.get(piece).filter(|backing| backing.len == *len).cloned()
        };
        let backings = pieces
            .iter()
            .map(whole)
            .collect::<Option<_>>()
            .ok_or_else(|| self.error(call, INVALID))?;
        let mapped = self.memory.map(backings, Kind::Vmm, ordinal, 0, Owner::Import(1));
        mapped.ok_or_else(|| self.error(call, OUT_OF_MEMORY))
    }

    pub fn export_pool(&mut self, pool: u64) -> Result<OwnedFd> {
        let call = Call::ExportPool;
        self.begin_in_context(call)?;
        let Some(pool) = self.pools.get_mut(&pool).filter(|pool| pool.exportable) else {
            return Err(self.error(call, INVALID));
        };
        pool.exported = true;
        let ticket = Ticket { name: Name { id: u64::MAX, nonce: 0 }, from: pool.nonce };
        ticket.to_descriptor().ok_or_else(|| self.error(call, SYSTEM_CALL))
    }

    pub fn export_pointer(&mut self, address: u64) -> Result<Opaque> {
        let call = Call::ExportPointer;
        self.begin_in_context(call)?;
        let pool = self.memory.find(address).and_then(|region| self.pools.get(&region.pool));
        let pool = pool.filter(|pool| pool.exported).ok_or_else(|| self.error(call, INVALID))?;
        Ok(Ticket { from: pool.nonce, ..self.ticket(call, address, Kind::Pool)? }.to_bytes())
    }

    pub fn open_pool(&mut self, descriptor: BorrowedFd<'_>) -> Result<u64> {
        let ordinal = self.begin_in_context(Call::OpenPool)?;
        let ticket = Ticket::from_descriptor(descriptor)
            .ok_or_else(|| self.error(Call::OpenPool, INVALID))?;
        let (handle, nonce) = (self.new_handle(), ticket.from);
        let pool = Pool {
            ordinal,
            exportable: false,
            imported: true,
            exported: false,
            nonce,
            held: Vec::new(),
        };
        self.pools.insert(handle, pool);
        Ok(handle)
    }

    pub fn open_pointer(&mut self, handle: u64, data: &Opaque) -> Result<u64> {
        let call = Call::OpenPointer;
        let (ordinal, ticket) = (self.begin_in_context(call)?, Ticket::from_bytes(data));
        let backing = self.attach(call, ticket.name, ordinal)?;
        let Some(pool) =
            self.pools.get_mut(&handle).filter(|pool| pool.imported && pool.nonce == ticket.from)
        else {
            return Err(self.error(call, INVALID));
        };
        if pool.held.iter().all(|held| held.name != backing.name) {
            pool.held.push(backing.clone());
        }
        self.map_once(call, backing, Kind::Pool, ordinal, handle)
    }

    /// Closes an import of one kind, and says whether there was one.
    pub fn close(&mut self, address: u64, kind: Kind) -> bool {
        self.memory.unmap(address, |region| {
            region.kind == kind && matches!(region.owner, Owner::Import(_))
        })
    }
}
