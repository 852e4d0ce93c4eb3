//! The rounds in which a channel's ranks climb down its ladder together.

use std::sync::Arc;
use std::task::Poll;

use bytemuck::{Pod, Zeroable};
use nearwire::extension::{Contact, Origin, driver_error, error, system_error, within};
use nearwire::{Address, Error, ErrorKind, MAX_RANKS, Result, Rung};
use nearwire_ipc::{Handle, ImportOptions, Place, Stream};
use nearwire_shm::linux::lent::{Loan, Segment};

use super::area::{Area, GRAIN, STRIPES};
use super::blocking::Blocking;
use super::queue::Queue;
use super::rings::{self, Mapping, Rings};
use super::{Carrier, ChannelOptions, ChannelRung};
use crate::board::Board;
use crate::collective::{Session, Venue};
use crate::group::{Group, check_rank};
use crate::protocol::plan::flag;
use crate::{Member, forming, invalid};

/// More would only queue up on the bus.
const HOST_STRIPES: u64 = 8;

/// What a rank says in the first round.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    gpu: [u8; 16],
    /// From the first rank, the number of the board's loan.
    board: u64,
    memory: u64,
    multiprocessors: u32,
    shares_by_time: u32,
    /// A bit for each rank that it names.
    peers: [u64; MAX_RANKS / 64],
}

pub struct Opening<'a, 'b, 'c> {
    session: &'a mut Session<'b, 'c>,
    options: &'a ChannelOptions,
    offers: Vec<Offer>,
    contacts: &'b [Contact],
    origin: &'b Origin,
    pub place: Place,
    pub board: Arc<Board>,
    pub passed_over: Vec<(ChannelRung, String)>,
}

fn garbled() -> Error {
    error(ErrorKind::Incompatible, "a rank has made another call, or has another version", None)
}

fn read<T: Pod>(said: &[Vec<u8>]) -> Result<Vec<T>> {
    said.iter().map(|it| bytemuck::try_pod_read_unaligned(it).map_err(|_| garbled())).collect()
}

fn find_place(origin: &Origin, gpu: Option<u32>) -> Result<Place> {
    let place = match gpu {
        Some(ordinal) => origin.gpus.place(ordinal).map(Some),
        None => origin.gpus.place_of(Stream::DEFAULT, None),
    };
    place.map_err(driver_error)?.ok_or_else(|| {
        let drivers = origin.gpus.describe();
        invalid(format!(
            "this thread has no GPU context; use the GPU first, or name one ({drivers})"
        ))
    })
}

fn make_offer(
    Venue { board, origin, .. }: &Venue,
    options: &ChannelOptions,
) -> Result<(Offer, Place)> {
    if let Some(why) = &options.refusal {
        return Err(invalid(why));
    }
    let mut peers = [if options.peers.is_none() { u64::MAX } else { 0 }; MAX_RANKS / 64];
    for &rank in options.peers.iter().flatten().chain([&board.rank]) {
        check_rank(rank, board.size)?;
        peers[rank / 64] |= 1 << (rank % 64);
    }
    let place = options.groups_place.map_or_else(|| find_place(origin, options.gpu), Ok)?;
    let life = origin.gpus.life(place).map_err(driver_error)?;
    let driver = life.enter().map_err(driver_error)?;
    let multiprocessors = driver.programs().and_then(|it| it.multiprocessors(place.ordinal()).ok());
    let offer = Offer {
        gpu: place.gpu().0,
        board: 0,
        memory: options.memory,
        multiprocessors: multiprocessors.unwrap_or(0),
        shares_by_time: origin.gpus.shares_by_time(place).into(),
        peers,
    };
    Ok((offer, place))
}

fn borrow(member: &mut Member<'_>, from: &Contact, loan: u64, len: usize) -> Result<Segment> {
    let segment = forming::borrow(member, from, Loan::token_of(loan as u32), len)?;
    segment.ok_or_else(|| error(ErrorKind::Cancelled, "a rank has given up", None))
}

impl<'a, 'b, 'c> Opening<'a, 'b, 'c> {
    /// Tells the others where this rank stands, and maps the board.
    pub fn begin(session: &'a mut Session<'b, 'c>, options: &'a ChannelOptions) -> Result<Self> {
        let venue @ Venue { origin, contacts, .. } = session.venue;
        let (rank, size) = (venue.board.rank, venue.board.size);
        let own = make_offer(venue, options).and_then(|(offer, place)| {
            let made = (rank == 0).then(|| Segment::new(Board::bytes(size)));
            let made = made.transpose().map_err(system_error)?;
            let board = made.as_ref().map_or(0, |(_, loan)| loan.number().into());
            Ok((Offer { board, ..offer }, place, made))
        });
        let said = own.as_ref().map(|it| bytemuck::bytes_of(&it.0).to_vec()).map_err(Error::clone);
        let heard = session.tell(said)?;
        let ((_, place, made), offers) = (own?, read::<Offer>(&heard?)?);
        let (segment, _loan) = match made {
            Some((segment, loan)) => (Ok(segment), Some(loan)),
            None => {
                (borrow(session.member, &contacts[0], offers[0].board, Board::bytes(size)), None)
            }
        };
        let board = segment.map(|segment| Arc::new(Board::new(segment, rank, size)));
        session.tell(nothing(&board))??;
        let passed_over = Vec::new();
        Ok(Self { session, options, offers, contacts, origin, place, board: board?, passed_over })
    }

    /// The ranks that a rank has rings with.
    pub fn peers_of(&self, rank: usize) -> Vec<usize> {
        let names =
            |one: usize, other: usize| self.offers[one].peers[other / 64] >> (other % 64) & 1 != 0;
        (0..self.offers.len()).filter(|other| names(rank, *other) || names(*other, rank)).collect()
    }

    /// Whether all ranks have rings with each other, as collectives need.
    fn is_whole(&self) -> bool {
        (0..self.offers.len()).all(|rank| self.peers_of(rank).len() == self.offers.len())
    }

    fn sharers(&self, rank: usize) -> u32 {
        self.offers.iter().filter(|it| it.gpu == self.offers[rank].gpu).count() as u32
    }

    /// Whether some ranks take turns on a GPU, so that a kernel that spins would hold up its peer.
    pub fn takes_turns(&self) -> bool {
        (0..self.offers.len())
            .any(|rank| self.offers[rank].shares_by_time != 0 && self.sharers(rank) > 1)
    }

    /// Few enough that all ranks' blocks run at once, and leave room for the application's.
    fn most_blocks(&self, rank: usize) -> u64 {
        let offer = &self.offers[rank];
        let at_once = if offer.shares_by_time != 0 { 1 } else { self.sharers(rank) };
        (offer.multiprocessors / at_once.max(2)).max(1).into()
    }

    /// A round. What it holds is this rank's own value, or the first rank's refusal.
    fn agree<T>(&mut self, own: Result<T>) -> Result<Result<T>> {
        Ok(self.session.tell(nothing(&own))?.and(own))
    }

    /// The same, with what each rank says.
    fn tell<T>(&mut self, own: Result<(T, Vec<u8>)>) -> Result<Result<(T, Vec<Vec<u8>>)>> {
        let said = own.as_ref().map(|it| it.1.clone()).map_err(Error::clone);
        Ok(self.session.tell(said)?.and_then(|heard| Ok((own?.0, heard))))
    }

    fn allows(&self, rung: ChannelRung) -> Result<()> {
        match self.options.highest <= rung {
            true => Ok(()),
            false => Err(invalid("it is switched off")),
        }
    }

    fn pass_over(&mut self, rung: ChannelRung, why: &Error) {
        self.passed_over.push((rung, why.to_string()));
    }

    /// Sets up the best rung that works on all ranks.
    pub fn climb(&mut self) -> Result<(ChannelRung, Carrier)> {
        rings::sweep();
        let load =
            |()| Rings::new(&self.origin.gpus, self.place, &self.board).map_err(driver_error);
        let loaded = self.allows(ChannelRung::HostSlots).and_then(load);
        let mut rings = match self.agree(loaded)? {
            Ok(rings) => rings,
            Err(why) if self.options.groups_place.is_some() => return Err(why),
            Err(why) => {
                self.pass_over(ChannelRung::DeviceSlots, &why);
                self.pass_over(ChannelRung::HostSlots, &why);
                return Ok((ChannelRung::Blocking, Carrier::Blocking(Box::new(self.connect()?))));
            }
        };
        let (rung, areas) = match self.on_device(&mut rings)? {
            Ok(areas) => (ChannelRung::DeviceSlots, areas),
            Err(why) => {
                self.pass_over(ChannelRung::DeviceSlots, &why);
                let context = format!("its rings cannot be on the GPU ({why}), nor on the host");
                (
                    ChannelRung::HostSlots,
                    self.on_host(&mut rings)?.map_err(|it| within(it, context))?,
                )
            }
        };
        let rank = self.board.rank;
        let is_near =
            rung == ChannelRung::DeviceSlots && self.sharers(rank) as usize == self.board.size;
        let flags = if is_near { 0 } else { flag::SYSTEM }
            | if self.takes_turns() { flag::BELLS } else { 0 };
        Ok((
            rung,
            Carrier::Slots(Box::new(Queue::new(
                rings,
                &areas,
                flags,
                self.most_blocks(rank),
                self.options.groups_place.is_none(),
            ))),
        ))
    }

    fn areas(&self, part: u64, most_stripes: u64) -> Result<Vec<Area>> {
        let is_whole = self.is_whole();
        let area = |rank: usize| {
            let stripes = (self.most_blocks(rank) / 2).max(4).min(most_stripes);
            let budget = self.offers[rank].memory / part;
            let cell_room = if is_whole { budget / 4 / GRAIN * GRAIN } else { 0 };
            let area = Area::new(self.peers_of(rank), budget - cell_room, stripes);
            area.map(|area| area.with_cells(cell_room))
        };
        (0..self.offers.len()).map(area).collect()
    }

    /// Gives the rings our own area and those of our peers, if that works on all ranks.
    fn map_areas(
        &mut self,
        rings: &mut Rings,
        own: (Mapping, u64),
        mut map: impl FnMut(&mut Self, &Rings, usize) -> Result<(Mapping, u64)>,
    ) -> Result<Result<()>> {
        let (rank, mut areas) = (self.board.rank, Vec::new());
        areas.resize_with(self.board.size, || None);
        areas[rank] = Some(own);
        let mut others = self.peers_of(rank).into_iter().filter(|peer| *peer != rank);
        let mapped =
            others.try_for_each(|peer| map(self, rings, peer).map(|it| areas[peer] = Some(it)));
        Ok(self.agree(mapped)?.map(|()| rings.areas = areas))
    }

    fn on_device(&mut self, rings: &mut Rings) -> Result<Result<Vec<Area>>> {
        let (gpus, rank) = (Arc::clone(&self.origin.gpus), self.board.rank);
        let export = |areas: Vec<Area>| {
            self.allows(ChannelRung::DeviceSlots)?;
            if !self.origin.allows(Rung::GpuIpc) {
                return Err(invalid("NEARWIRE_RUNGS lacks gpu-ipc"));
            }
            // Its memory would go when it closes, while our kernels may still write there.
            let is_here =
                |peer: &&usize| self.contacts[**peer].process == self.contacts[rank].process;
            if let Some(peer) = areas[rank].peers.iter().filter(is_here).find(|it| **it != rank) {
                return Err(invalid(format!("rank {peer} is in the same process")));
            }
            let memory = rings.alloc_area(areas[rank].bytes(), areas[rank].head());
            let memory = memory.map_err(driver_error)?;
            let mut bytes = [0; Handle::MAX_BYTES];
            let len = gpus.export(&memory.buffer()).map_err(driver_error)?.0.encode(&mut bytes);
            Ok(((areas, memory), bytes[..len].to_vec()))
        };
        let exported = self.areas(1, STRIPES).and_then(export);
        let ((areas, memory), handles) = match self.tell(exported)? {
            Ok(told) => told,
            Err(why) => return Ok(Err(why)),
        };
        let options =
            ImportOptions { cache: false, closes_safely: true, ..ImportOptions::default() };
        let import = |this: &mut Self, _: &Rings, peer: usize| {
            let handle = Handle::decode(&handles[peer]).ok();
            let handle = handle.filter(|it| it.len() == areas[peer].bytes()).ok_or_else(garbled)?;
            let (contact, place) = (&this.contacts[peer], this.place);
            let fetch = &mut |token| contact.fetch(token);
            let import = || match gpus.import(contact.process, &handle, place, &options, fetch) {
                Poll::Ready(import) => Some(import),
                Poll::Pending => None,
            };
            let import = this.session.member.until(import)?.map_err(driver_error)?;
            let address = import.address();
            Ok((Mapping::Imported { _import: import }, address))
        };
        let address = memory.buffer().address();
        Ok(self
            .map_areas(rings, (Mapping::Own { _memory: memory }, address), import)?
            .map(|()| areas))
    }

    fn on_host(&mut self, rings: &mut Rings) -> Result<Result<Vec<Area>>> {
        let len = |area: &Area| area.bytes().next_multiple_of(64 << 10) as usize;
        let lend = |areas: Vec<Area>| {
            let (segment, loan) =
                Segment::new(len(&areas[self.board.rank])).map_err(system_error)?;
            let token = u64::from(loan.number()).to_ne_bytes().to_vec();
            Ok(((areas, rings.pin_area(segment).map_err(driver_error)?, loan), token))
        };
        let lent = self.areas(4, HOST_STRIPES).and_then(lend);
        let ((areas, own, _loan), tokens) = match self.tell(lent)? {
            Ok((own, tokens)) => (own, read::<u64>(&tokens)?),
            Err(why) => return Ok(Err(why)),
        };
        let pin = |this: &mut Self, rings: &Rings, peer: usize| {
            let segment =
                borrow(this.session.member, &this.contacts[peer], tokens[peer], len(&areas[peer]))?;
            rings.pin_area(segment).map_err(driver_error)
        };
        Ok(self.map_areas(rings, own, pin)?.map(|()| areas))
    }

    fn connect(&mut self) -> Result<Blocking> {
        let opened = self.origin.open().map(|it| {
            let address = it.address().as_bytes().to_vec();
            (it, address)
        });
        let (mut endpoint, addresses) = self.tell(opened)??;
        let mut peers = vec![0; addresses.len()];
        let connected = self.peers_of(self.board.rank).into_iter().try_for_each(|rank| {
            endpoint.connect(&Address::from_bytes(&addresses[rank])?).map(|it| peers[rank] = it)
        });
        self.agree(connected)??;
        let form = || Group::form(&mut (&mut endpoint).into(), &peers, 0, false);
        let group = self.is_whole().then(form).transpose()?;
        Ok(Blocking { group, endpoint, peers })
    }
}

/// What a rank says in a round that only asks whether all is well.
fn nothing<T>(outcome: &Result<T>) -> Result<Vec<u8>> {
    outcome.as_ref().map(|_| Vec::new()).map_err(Error::clone)
}
