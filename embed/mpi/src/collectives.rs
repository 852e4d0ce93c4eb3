//! Collectives: to a group, or else to the MPI, with GPU memory mirrored on the host.
//!
//! All ranks must take the same way. So the choice rests on what the standard makes them share: the
//! communicator, and a reduction's operation and type. A rank that has a reason of its own to avoid
//! the group says so in the group, which sends all of them to the MPI.

use std::sync::Once;
use std::time::Duration;

use nearwire::ErrorKind;
use nearwire_groups::{Collective, Group, Member, Op, Patience, Pattern, Type};

use crate::abi::SUCCESS;
use crate::buffers::{Buffer, Bytes, Part, Parts, Ranges};
use crate::call::{Call, Role, SOURCE, Side, TARGET};
use crate::comms::Comm;
use crate::datatypes::Datatype;
use crate::failure::{Failure, Outcome};
use crate::layer::{Event, Layer};
use crate::pairs::Padded;
use crate::relays::{Kept, Relay};
use crate::unserved;

/// How long the first call that loses a rank leaves the launcher to end the job. The error usually
/// aborts this rank, and a launcher that hears of that first blames it, and not the true death.
/// Open MPI's waits a second before its SIGTERM, and another before its SIGKILL.
const LAUNCHER_TIME: Duration = Duration::from_secs(3);

/// The buffers that matter on this rank.
struct Sides {
    source: Option<Buffer>,
    target: Option<Buffer>,
    is_in_place: bool,
}

/// For how many ranks this one has a part in its source, and in its target. `None` if the call is
/// erroneous, here and in [`Sides`].
#[inline(always)]
fn shares(layer: &Layer, call: &Call, pattern: Pattern, comm: &Comm) -> Option<[usize; 2]> {
    let (abi, root, all) = (layer.abi, call.int(Role::Root), comm.remote_size.unwrap_or(comm.size));
    let (is_root, is_leaf) = match comm.remote_size {
        Some(_) if root == abi.root || root == abi.proc_null => (root == abi.root, false),
        _ if root as usize >= all => return None,
        remote => (remote.is_none() && root as usize == comm.rank, true),
    };
    let (root, leaf) = (usize::from(is_root), usize::from(is_leaf));
    let is_in_place = call.word(Role::Source) == abi.in_place;
    let [gives, takes] = match pattern {
        Pattern::Allgather | Pattern::Alltoall if call.is_among_neighbours() => {
            let [gives, takes] = comm.degrees(layer)?;
            [if pattern == Pattern::Allgather { gives.min(1) } else { gives }, takes]
        }
        Pattern::Broadcast => [0, root | leaf],
        Pattern::Gather => [leaf, root * all],
        Pattern::Scatter => [root * all, leaf],
        Pattern::Allgather => [1, all],
        Pattern::Alltoall => [all, all],
        Pattern::Reduce => [leaf, root],
        Pattern::ReduceScatter => [comm.size; 2],
        Pattern::ExclusiveScan => [1, usize::from(comm.rank != 0 || is_in_place)],
        _ => [1, 1],
    };
    let keeps_own = pattern == Pattern::Scatter && call.word(Role::Target) == abi.in_place;
    Some([if is_in_place { 0 } else { gives }, if keeps_own { 0 } else { takes }])
}

impl Sides {
    #[inline(always)]
    fn of(layer: &Layer, call: &Call, pattern: Pattern, comm: &Comm) -> Option<Self> {
        let [gives, takes] = shares(layer, call, pattern, comm)?;
        let is_marked = |side: Side| call.word(side.address) == layer.abi.in_place;
        let (optional, other, has_other) = match pattern {
            Pattern::Scatter => (TARGET, SOURCE, gives != 0),
            _ => (SOURCE, TARGET, takes != 0),
        };
        let is_in_place = is_marked(optional);
        if if has_other { is_marked(other) } else { is_in_place } {
            return None;
        }
        if pattern == Pattern::ReduceScatter {
            // The counts cut the source, or in place the target.
            let terms = Buffer::of(layer, call, TARGET, takes)?;
            let own = match &terms.parts {
                Parts::One(all) => Part { count: all.count / takes, ..*all },
                Parts::ByRank(parts) => Part { offset: 0, ..parts[comm.rank] },
            };
            let target = Some(Buffer { address: terms.address, parts: Parts::One(own) });
            let address = call.word(if is_in_place { Role::Target } else { Role::Source });
            return Some(Self { source: Some(Buffer { address, ..terms }), target, is_in_place });
        }
        let source = if gives == 0 { None } else { Some(Buffer::of(layer, call, SOURCE, gives)?) };
        let target = if takes == 0 { None } else { Some(Buffer::of(layer, call, TARGET, takes)?) };
        Some(Self { source, target, is_in_place })
    }
}

/// Runs a collective. `None` if all ranks have found that it is the MPI's to run, or to refuse.
#[inline(always)]
fn run(layer: &Layer, group: &Group, collective: Collective<'_>) -> Option<Outcome> {
    let mut progress = || layer.progress();
    match group.run(Member::beside(Patience::new(None), &mut progress), collective) {
        Ok(()) => {
            layer.count(Event::Grouped);
            Some(Ok(SUCCESS))
        }
        Err(why) if matches!(why.kind(), ErrorKind::InvalidInput | ErrorKind::BadBuffer) => None,
        Err(why) => {
            static FIRST_LOSS: Once = Once::new();
            if why.kind() == ErrorKind::PeerLost {
                FIRST_LOSS.call_once(|| std::thread::sleep(LAUNCHER_TIME));
            }
            Some(Err(Failure::of(layer, &why)))
        }
    }
}

pub fn barrier(layer: &Layer, call: &mut Call) -> Outcome {
    let group = Comm::get(layer, call.handle(layer.abi, Role::Comm)).and_then(|it| it.group(layer));
    let Some(outcome) = group.and_then(|it| run(layer, it, Collective::barrier())) else {
        return call.pass(layer);
    };
    // The MPI's own barrier would have read what peers sent before it, and programs count on that.
    layer.progress();
    outcome
}

pub fn blocking(layer: &Layer, call: &mut Call, pattern: Pattern) -> Outcome {
    in_group(layer, call, pattern).unwrap_or_else(|| by_the_mpi(layer, call, pattern))
}

#[inline(always)]
fn reduction(layer: &Layer, call: &Call) -> Option<(Op, Type)> {
    let op = layer.abi.op(call.handle(layer.abi, Role::Op))?;
    let (class, element) = Datatype::get(layer, call.handle(layer.abi, Role::Datatype))?.element?;
    class.allows(op).then_some((op, element))
}

#[inline(always)]
fn in_group(layer: &Layer, call: &Call, pattern: Pattern) -> Option<Outcome> {
    let reduction = match pattern {
        Pattern::Allgather | Pattern::Alltoall if call.is_among_neighbours() => return None,
        _ if pattern.reduces() => Some(reduction(layer, call)?),
        _ => None,
    };
    let comm = Comm::get(layer, call.handle(layer.abi, Role::Comm))?;
    // A group makes zero or one of a logical operation's only term, which an MPI leaves as it is.
    if matches!(reduction, Some((Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor, _)))
        && (comm.size == 1 || matches!(pattern, Pattern::Scan | Pattern::ExclusiveScan))
    {
        return None;
    }
    let sides = Sides::of(layer, call, pattern, comm)?;
    let group = comm.group(layer)?;
    let message = |buffer: &Option<Buffer>| match buffer {
        None => Some((Bytes::default(), None)),
        Some(buffer) if reduction.is_some() => Some(terms(buffer)),
        Some(buffer) => buffer.message(),
    };
    let refuse = || run(layer, group, Collective::invalid("the MPI takes this call"));
    let (Some((mut source, cuts)), Some((mut target, mut parts))) =
        (message(&sides.source), message(&sides.target))
    else {
        return refuse();
    };
    // Some MPIs call this an error, and some do not.
    let is_aliased =
        call.word(Role::Source) == call.word(Role::Target) && call.word(Role::Source) != 0;
    if is_aliased && source.len != 0 && target.len != 0 {
        return refuse();
    }
    let mut copies = None;
    if matches!(reduction, Some((Op::MinLocation | Op::MaxLocation, value)) if value.size() > 4) {
        let given = Padded::replace(layer, &sides.source, &mut source);
        copies = given.zip(Padded::replace(layer, &sides.target, &mut target));
        if copies.is_none() {
            return refuse();
        }
    }
    let (source, target) = (source.raw(layer), target.raw(layer));
    let mut collective = match pattern {
        Pattern::Scatter if sides.is_in_place => Collective::raw(pattern, None, source),
        Pattern::ReduceScatter => Collective::raw(pattern, Some(source), target),
        _ if sides.is_in_place || pattern == Pattern::Broadcast => {
            Collective::raw(pattern, None, target)
        }
        _ => Collective::raw(pattern, Some(source), target),
    };
    match cuts {
        Some(cuts) if pattern == Pattern::Alltoall => collective = collective.source_parts(cuts),
        Some(cuts) => parts = Some(cuts),
        None => {}
    }
    if let Some(parts) = parts {
        collective = collective.parts(parts);
    }
    if let Some((op, element)) = reduction {
        collective = collective.op(op).element(element);
    }
    let outcome = run(layer, group, collective.root(call.int(Role::Root) as usize));
    if let (Some(Ok(_)), Some((_, taken))) = (&outcome, copies) {
        taken.write_back();
    }
    outcome
}

/// A reduction's message, which for pairs spans their padding.
#[inline(always)]
fn terms(buffer: &Buffer) -> (Bytes, Ranges) {
    let len = |part: &Part| part.count.saturating_mul(part.datatype.extent as usize);
    match &buffer.parts {
        Parts::One(part) => (Bytes::run(buffer.address, len(part)), None),
        Parts::ByRank(parts) => {
            let ranges =
                nearwire_groups::part_ranges::<u8>(&parts.iter().map(len).collect::<Vec<_>>());
            (Bytes::run(buffer.address, ranges.last().map_or(0, |it| it.end)), Some(ranges))
        }
    }
}

#[inline(never)]
pub fn by_the_mpi(layer: &Layer, call: &mut Call, pattern: Pattern) -> Outcome {
    // Even an MPI that was built for GPUs may reduce with the CPU.
    let mirrors =
        layer.guards() || layer.has_gpu && pattern.reduces() && !call.has(Role::Persistent);
    // Its blocking all-to-alls are made of persistent sends.
    let may_go_wrong = layer.repairs() && pattern == Pattern::Alltoall && !call.has(Role::Request);
    if !mirrors && !may_go_wrong && !call.needs_narrowing() {
        return call.pass(layer);
    }
    let Some(comm) = Comm::get(layer, call.handle(layer.abi, Role::Comm)) else {
        return call.pass(layer);
    };
    let (sides, mut kept) = (Sides::of(layer, call, pattern, comm), Kept::default());
    if call.needs_narrowing() {
        call.narrowed(layer, shares(layer, call, pattern, comm).unwrap_or_default(), &mut kept)?;
    }
    if let Some(Sides { mut source, mut target, is_in_place }) = sides {
        let has_peers = comm.size > 1 || comm.remote_size.is_some();
        if may_go_wrong && has_peers && !call.is_among_neighbours() {
            source.iter().try_for_each(|source| check_lower_bounds(layer, source))?;
        }
        if is_in_place && pattern == Pattern::ReduceScatter {
            target = source.take();
        }
        if mirrors {
            mirror(layer, call, [source, target], &mut kept)?;
        }
    }
    kept.around(layer, call, |call| call.pass(layer))
}

pub fn local(layer: &Layer, call: &mut Call) -> Outcome {
    let mut kept = Kept::default();
    if layer.has_gpu {
        mirror(layer, call, [SOURCE, TARGET].map(|it| Buffer::of(layer, call, it, 1)), &mut kept)?;
    }
    kept.around(layer, call, |call| call.pass(layer))
}

/// Replaces each buffer that is on a GPU with its image on the host.
fn mirror(
    layer: &Layer,
    call: &mut Call,
    buffers: [Option<Buffer>; 2],
    kept: &mut Kept,
) -> Outcome<()> {
    for (role, buffer) in [Role::Source, Role::Target].into_iter().zip(buffers) {
        let Some(buffer) = buffer.filter(|it| it.gpu(layer).is_some()) else { continue };
        if call.has(Role::Persistent) {
            return Err(unserved::refusal(layer, "a persistent collective"));
        }
        // Two mirrors of MPI_BOTTOM must not have one address, which an MPI takes to mean in place.
        let avoided = call.word(Role::Source).wrapping_sub(buffer.address);
        let (relay, shift) =
            Relay::mirror(layer, buffer.bytes_or_fail(layer)?, role == Role::Target, avoided)?;
        call.replace(role, buffer.address.wrapping_add(shift));
        kept.relays.push(relay);
    }
    if !kept.relays.is_empty() {
        layer.count(Event::Mirrored);
    }
    Ok(())
}

fn check_lower_bounds(layer: &Layer, source: &Buffer) -> Outcome<()> {
    let is_one_run = |it: &Part| it.datatype.times(1).is_some_and(|shape| shape.as_run().is_some());
    if source.parts().iter().any(|it| it.len() != 0 && it.datatype.low != 0 && is_one_run(it)) {
        let text = "with libfabric, Open MPI 4 may send the wrong bytes of a contiguous datatype that \
                    has a lower bound; use Open MPI 5, or `nearwire mpi --via btl`";
        return Err(Failure::new(layer.abi.err_unsupported, text));
    }
    Ok(())
}
