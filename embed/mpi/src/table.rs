//! The calls that the layer stands in front of, and the roles of their arguments.
#![allow(unsafe_code, reason = "defines the MPI's symbols")]

use nearwire_groups::Pattern::*;

use crate::call::{Call, Entry, Role};
use crate::passing::{enter, from_above};
use crate::symbols::words;
use crate::{attached, collectives, layer, messages, probes, requests, sharing, unserved};

/// Defines a call under both of its names. `$below` takes the `Call`.
macro_rules! define {
    ($below:expr, [$($name:tt)*] $($role:ident)*) => {
        define!($below, "MPI_" [$($name)*] $($role)*);
    };
    ($below:expr, $prefix:literal [$($name:tt)*] $($role:ident)*) => {
        #[allow(non_snake_case, reason = "each argument is named after its role")]
        const _: () = {
            static ENTRY: Entry =
                Entry::new(concat!($prefix $(, stringify!($name))*), &[$(Role::$role),*]);

            #[unsafe(export_name = concat!($prefix $(, stringify!($name))*))]
            unsafe extern "C-unwind" fn usual($($role: usize),*) -> i32 {
                let call = &mut Call { entry: &ENTRY, words: words(&[$($role),*]) };
                from_above(call, #[inline(always)] |call| $below(call))
            }

            #[unsafe(export_name = concat!("P", $prefix $(, stringify!($name))*))]
            unsafe extern "C-unwind" fn profiling($($role: usize),*) -> i32 {
                $below(&mut Call { entry: &ENTRY, words: words(&[$($role),*]) })
            }
        };
    };
}

/// Rows of `server: [Name...](roles);`.
macro_rules! calls {
    ($($serve:path: [$($name:ident)+] $roles:tt;)*) => {$({
        #[inline(always)]
        fn below(call: &mut Call) -> i32 {
            enter(call, #[inline(always)] |layer, call| $serve(layer, call))
        }
        $(calls!(@ below, [$name] $roles);)+
    })*};
    (@ $below:ident, $($prefix:literal)? [$($name:tt)*] ($($role:ident)*) $($more:ident)*) => {
        define!($below, $($prefix)? [$($name)*] $($role)* $($more)*);
    };
}

/// The same for calls that also come with large counts.
macro_rules! counted {
    ($($serve:path: [$($name:ident)+] $roles:tt;)*) => {$({
        #[inline(always)]
        fn below(call: &mut Call) -> i32 {
            enter(call, #[inline(always)] |layer, call| $serve(layer, call))
        }
        $(
            calls!(@ below, [$name] $roles);
            calls!(@ below, [$name _c] $roles);
        )+
    })*};
}

/// Rows of `pattern: Blocking Nonblocking(roles);`, which also define the persistent form.
macro_rules! collectives {
    ($($pattern:ident: $name:ident $started:ident $roles:tt;)*) => {$({
        fn blocking(call: &mut Call) -> i32 {
            enter(call, |layer, call| collectives::blocking(layer, call, $pattern))
        }
        fn other(call: &mut Call) -> i32 {
            enter(call, |layer, call| collectives::by_the_mpi(layer, call, $pattern))
        }
        calls!(@ blocking, [$name] $roles);
        calls!(@ blocking, [$name _c] $roles);
        calls!(@ other, [$started] $roles Request);
        calls!(@ other, [$started _c] $roles Request);
        calls!(@ other, [$name _init] $roles Info Persistent);
        calls!(@ other, [$name _init_c] $roles Info Persistent);
        // Open MPI 4 has it as an extension.
        calls!(@ other, "MPIX_" [$name _init] $roles Info Persistent);
    })*};
}

define!(layer::start, [Init] A B);
define!(layer::start, [Init_thread] A B C D);

const _: () = {
    collectives! {
        Broadcast: Bcast Ibcast(Target Count Datatype Root Comm);
        Gather: Gather Igather(Source SourceCount SourceType Target TargetCount TargetType Root Comm);
        Gather: Gatherv Igatherv
            (Source SourceCount SourceType Target TargetCounts TargetPlaces TargetType Root Comm);
        Scatter: Scatter Iscatter(Source SourceCount SourceType Target TargetCount TargetType Root Comm);
        Scatter: Scatterv Iscatterv
            (Source SourceCounts SourcePlaces SourceType Target TargetCount TargetType Root Comm);
        Allgather: Allgather Iallgather(Source SourceCount SourceType Target TargetCount TargetType Comm);
        Allgather: Allgatherv Iallgatherv
            (Source SourceCount SourceType Target TargetCounts TargetPlaces TargetType Comm);
        Alltoall: Alltoall Ialltoall(Source SourceCount SourceType Target TargetCount TargetType Comm);
        Alltoall: Alltoallv Ialltoallv
            (Source SourceCounts SourcePlaces SourceType Target TargetCounts TargetPlaces TargetType Comm);
        Alltoall: Alltoallw Ialltoallw
            (Source SourceCounts SourcePlaces SourceTypes Target TargetCounts TargetPlaces TargetTypes Comm);
        Reduce: Reduce Ireduce(Source Target Count Datatype Op Root Comm);
        Allreduce: Allreduce Iallreduce(Source Target Count Datatype Op Comm);
        ReduceScatter: Reduce_scatter Ireduce_scatter(Source Target TargetCounts Datatype Op Comm);
        ReduceScatter: Reduce_scatter_block Ireduce_scatter_block(Source Target Count Datatype Op Comm);
        Scan: Scan Iscan(Source Target Count Datatype Op Comm);
        ExclusiveScan: Exscan Iexscan(Source Target Count Datatype Op Comm);
        Allgather: Neighbor_allgather Ineighbor_allgather
            (Source SourceCount SourceType Target TargetCount TargetType Comm);
        Allgather: Neighbor_allgatherv Ineighbor_allgatherv
            (Source SourceCount SourceType Target TargetCounts TargetPlaces TargetType Comm);
        Alltoall: Neighbor_alltoall Ineighbor_alltoall
            (Source SourceCount SourceType Target TargetCount TargetType Comm);
        Alltoall: Neighbor_alltoallv Ineighbor_alltoallv
            (Source SourceCounts SourcePlaces SourceType Target TargetCounts TargetPlaces TargetType Comm);
        Alltoall: Neighbor_alltoallw Ineighbor_alltoallw
            (Source SourceCounts SourcePlaces SourceTypes Target TargetCounts TargetPlaces TargetTypes Comm);
    }

    counted! {
        collectives::local: [Reduce_local](Source Target Count Datatype Op);

        messages::plain: [Send Ssend Rsend](Source Count Datatype SourcePeer Tag Comm);
        messages::plain: [Isend Issend Irsend](Source Count Datatype SourcePeer Tag Comm Request);
        messages::plain: [Recv](Target Count Datatype TargetPeer Tag Comm Status);
        messages::plain: [Irecv](Target Count Datatype TargetPeer Tag Comm Request);
        messages::plain: [Recv_init](Target Count Datatype TargetPeer Tag Comm Persistent);
        messages::plain: [Sendrecv]
            (Source SourceCount SourceType SourcePeer A Target TargetCount TargetType TargetPeer B Comm Status);
        messages::plain: [Isendrecv]
            (Source SourceCount SourceType SourcePeer A Target TargetCount TargetType TargetPeer B Comm Request);
        messages::persistent: [Send_init Ssend_init Rsend_init]
            (Source Count Datatype SourcePeer Tag Comm Persistent);
        messages::copied: [Bsend](Source Count Datatype SourcePeer Tag Comm);
        messages::copied: [Ibsend](Source Count Datatype SourcePeer Tag Comm Request);
        messages::copied: [Bsend_init](Source Count Datatype SourcePeer Tag Comm Persistent);
        messages::copied: [Sendrecv_replace](Both Count Datatype A B C D Comm Status);
        messages::copied: [Isendrecv_replace](Both Count Datatype A B C D Comm Request);
        attached::attach: [Buffer_attach](Bytes Number);
        attached::attach: [Comm_attach_buffer](Comm Bytes Number);
        attached::attach: [Session_attach_buffer](A Bytes Number);
        attached::detach: [Buffer_detach](Answer Size);
        attached::detach: [Comm_detach_buffer](Comm Answer Size);
        attached::detach: [Session_detach_buffer](A Answer Size);
        probes::receive: [Mrecv](Target Count Datatype Message Status);
        probes::receive: [Imrecv](Target Count Datatype Message Request);

        sharing::allocate: [Win_allocate_shared](Size Number Info Comm Answer A);
        sharing::query: [Win_shared_query](Win Index Size A Answer);

        unserved::window: [Win_create](Bytes Size Number Info Comm A);
        unserved::one_sided: [Put Get](Source Count Datatype A B Number C Win);
        unserved::one_sided: [Rput Rget](Source Count Datatype A B Number C Win D);
        unserved::one_sided: [Accumulate](Source Count Datatype A B Number C Op Win);
        unserved::one_sided: [Raccumulate](Source Count Datatype A B Number C Op Win D);
        unserved::one_sided: [Get_accumulate]
            (Source SourceCount SourceType Target TargetCount TargetType A B Number C Op Win);
        unserved::one_sided: [Rget_accumulate]
            (Source SourceCount SourceType Target TargetCount TargetType A B Number C Op Win D);
        unserved::packing: [Pack](Source Count Datatype Bytes Number A Comm);
        unserved::packing: [Unpack](Bytes Number A Target Count Datatype Comm);
        unserved::packing: [Pack_external](A Source Count Datatype Bytes B C);
        unserved::packing: [Unpack_external](A Bytes B C Target Count Datatype);
        unserved::file: [File_read File_read_all File_read_shared File_read_ordered
            File_write File_write_all File_write_shared File_write_ordered
            File_iread File_iread_all File_iread_shared File_iwrite File_iwrite_all File_iwrite_shared]
            (File Source Count Datatype A);
        unserved::file: [File_read_at File_read_at_all File_write_at File_write_at_all
            File_iread_at File_iread_at_all File_iwrite_at File_iwrite_at_all]
            (File A Source Count Datatype B);
        unserved::file: [File_read_all_begin File_read_ordered_begin
            File_write_all_begin File_write_ordered_begin](File Source Count Datatype);
        unserved::file: [File_read_at_all_begin File_write_at_all_begin](File A Source Count Datatype);
    }

    calls! {
        layer::finish: [Finalize]();
        collectives::barrier: [Barrier](Comm);

        probes::claim: [Mprobe](TargetPeer Tag Comm Message Status);
        probes::claim: [Improbe](TargetPeer Tag Comm Flag Message Status);

        requests::start: [Start](Request);
        requests::start: [Startall](Number Request);
        requests::complete: [Wait](Request Status);
        requests::complete: [Test](Request Flag Status);
        requests::complete: [Waitall](Number Request Status);
        requests::complete: [Testall Request_get_status_all](Number Request Flag Status);
        requests::complete: [Waitany](Number Request Index Status);
        requests::complete: [Testany Request_get_status_any](Number Request Index Flag Status);
        requests::complete: [Waitsome Testsome Request_get_status_some](Number Request Size Indices Status);
        requests::inspect: [Request_get_status](Key Flag Status);
        requests::free: [Request_free](Request);
        requests::cancel: [Cancel](Request);

        sharing::split: [Comm_split_type](Comm A Key Info Answer);
        sharing::attribute: [Win_get_attr](Win Key Answer Flag);
        sharing::free: [Win_free](A);

        unserved::window: [Win_attach](Win Bytes Size);
        unserved::one_sided: [Fetch_and_op](Source Target Datatype A B Op Win);
        unserved::one_sided: [Compare_and_swap](Source Bytes Target Datatype A B Win);
        unserved::partitioned: [Psend_init Precv_init](Bytes A B C D Tag Comm Info E);
    }
};
