//! A simulated process's address space.

use std::collections::BTreeMap;
use std::sync::Arc;

use nearwire_ipc::Kind;
use nearwire_ipc::driver::Span;

use super::backing::{Backing, Mapping, Name};

/// Device addresses are multiples of this.
const ALIGN: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    App,
    Library,
    /// Another process's memory, opened this many times.
    Import(usize),
}

/// An allocation, a VMM piece, an import or a registration.
#[derive(Clone, Debug)]
pub(super) struct Region {
    pub span: Span,
    pub reservation: Span,
    pub kind: Kind,
    pub id: u64,
    pub ordinal: u32,
    pub pool: u64,
    pub owner: Owner,
    /// Whether blocking copies of it finish before they return.
    pub blocking: bool,
    /// `None` for a registration.
    pub backing: Option<Arc<Backing>>,
}

impl Region {
    pub fn is_on_device(&self) -> bool {
        !matches!(self.kind, Kind::Pinned | Kind::Managed)
    }

    /// The segment behind memory that this process may export.
    pub fn exportable(&self) -> Option<Name> {
        self.backing.as_ref()?.name.filter(|_| !matches!(self.owner, Owner::Import(_)))
    }
}

#[derive(Debug)]
pub(super) struct Memory {
    arena: Mapping,
    pub regions: BTreeMap<u64, Region>,
    /// Segments that were freed here, with their GPU and length, while importers may hold them.
    freed: Vec<(Name, u32, u64)>,
    ids: u64,
}

impl Memory {
    pub fn new(addresses: u64) -> Memory {
        Memory {
            arena: Mapping::arena(addresses),
            regions: BTreeMap::new(),
            freed: Vec::new(),
            ids: 0,
        }
    }

    pub fn arena(&self) -> Span {
        Span { start: self.arena.start, len: self.arena.len }
    }

    pub fn find(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.span.holds(address, 1).then_some(region)
    }

    /// Sets or clears `SYNC_MEMOPS`. Pool memory accepts it to no effect.
    pub fn mark(&mut self, address: u64, on: bool) -> bool {
        let found = self.regions.range_mut(..=address).next_back();
        let Some((_, region)) = found.filter(|(_, it)| it.span.holds(address, 1)) else {
            return false;
        };
        region.blocking = on && matches!(region.kind, Kind::Device | Kind::Managed);
        region.kind != Kind::Vmm
    }

    /// The bytes allocated on a GPU, with those that were freed but are still open elsewhere.
    pub fn used(&mut self, ordinal: u32) -> u64 {
        self.freed.retain(|(name, _, len)| name.is_held(*len));
        let held = self.freed.iter().filter(|(_, on, _)| *on == ordinal).map(|(.., len)| *len);
        let own = self.regions.values().filter(|region| {
            region.ordinal == ordinal
                && region.is_on_device()
                && !matches!(region.owner, Owner::Import(_))
        });
        held.chain(own.map(|region| region.span.len)).sum()
    }

    /// The lowest free device address, so that a freed one comes straight back.
    fn first_fit(&self, len: u64) -> Option<u64> {
        let mut start = self.arena.start;
        for region in
            self.regions.range(self.arena.start..self.arena().end()).map(|(_, region)| region)
        {
            if start.checked_add(len)? <= region.reservation.start {
                break;
            }
            start = region.reservation.end().next_multiple_of(ALIGN);
        }
        self.arena().holds(start, len).then_some(start)
    }

    /// Maps backings one after another, and returns the first address.
    pub fn map(
        &mut self,
        backings: Vec<Arc<Backing>>,
        kind: Kind,
        ordinal: u32,
        pool: u64,
        owner: Owner,
    ) -> Option<u64> {
        let mut len = backings.iter().map(|backing| backing.len).sum();
        if kind == Kind::Vmm {
            // Reserved and unmapped, as the rest of an expandable segment is.
            len += crate::app::VMM_GRANULE;
        }
        let on_host = matches!(kind, Kind::Pinned | Kind::Managed);
        let start = if on_host { backings.first()?.bytes } else { self.first_fit(len)? };
        let (reservation, mut at) = (Span { start, len }, start);
        for backing in backings {
            let span = Span { start: at, len: backing.len };
            self.ids += 1;
            let (id, backing) = (self.ids, Some(backing));
            let region = Region {
                span,
                reservation,
                kind,
                id,
                ordinal,
                pool,
                owner,
                blocking: false,
                backing,
            };
            self.regions.insert(at, region);
            at = span.end();
        }
        Some(start)
    }

    /// Registers host memory, unless a part of it is known already.
    pub fn register(&mut self, span: Span, ordinal: u32) -> bool {
        let before = self.regions.range(..span.end()).next_back();
        if self.arena().overlaps(span)
            || before.is_some_and(|(_, region)| region.span.overlaps(span))
        {
            return false;
        }
        self.ids += 1;
        let (id, kind, owner) = (self.ids, Kind::Pinned, Owner::Library);
        let region = Region {
            span,
            reservation: span,
            kind,
            id,
            ordinal,
            pool: 0,
            owner,
            blocking: false,
            backing: None,
        };
        self.regions.insert(span.start, region);
        true
    }

    /// Unmaps the reservation that starts at an address, if `accept` agrees.
    pub fn unmap(&mut self, start: u64, accept: impl Fn(&Region) -> bool) -> bool {
        let found = self.regions.get_mut(&start);
        let Some(first) = found.filter(|first| first.reservation.start == start && accept(first))
        else {
            return false;
        };
        if let Owner::Import(opens @ 2..) = &mut first.owner {
            *opens -= 1;
        } else {
            self.unmap_where(|region| region.reservation.start == start);
        }
        true
    }

    pub fn unmap_where(&mut self, doomed: impl Fn(&Region) -> bool) {
        self.regions.retain(|_, region| {
            if doomed(region) {
                self.freed.extend(
                    region.exportable().map(|name| (name, region.ordinal, region.span.len)),
                );
            }
            !doomed(region)
        });
    }

    /// Where a mapped range really is, with the machine's GPU for the parts on a device. Only VMM
    /// pieces join up.
    pub fn resolve(&self, mut address: u64, mut len: u64) -> Option<Vec<(Span, Option<u8>)>> {
        let (mut parts, mut reservation) = (Vec::new(), None);
        while len > 0 {
            let region = self.find(address)?;
            if *reservation.get_or_insert(region.reservation) != region.reservation {
                return None;
            }
            let backing = region.backing.as_ref();
            let start = backing.map_or(region.span.start, |backing| backing.bytes) + address
                - region.span.start;
            let part = Span { start, len: len.min(region.span.end() - address) };
            parts
                .push((part, backing.filter(|_| region.is_on_device()).map(|backing| backing.gpu)));
            (address, len) = (address + part.len, len - part.len);
        }
        Some(parts)
    }
}
