//! The one table from which `Group` and `Channel` get their collectives.
#![allow(clippy::too_many_arguments, reason = "they are Python's keywords")]

use nearwire_groups::Pattern;
use pyo3::prelude::*;

use super::{Arguments, CollectiveRequest, Given};
use crate::channel::Channel;
use crate::group::Group;

/// No argument is converted here, since the other ranks must hear of one that is bad.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        $name:ident $start:ident $pattern:ident [$($needed:ident)*] [$($op:ident)?] [$($named:ident)*];
    )*) => {
        #[pymethods]
        impl Group {$(
            $(#[$doc])*
            #[pyo3(signature = (
                $($needed,)* $($op = None,)? *, $($named = None,)*
                timeout = None, ready = None, stream = None
            ))]
            fn $name<'py>(
                &self,
                py: Python<'py>,
                $($needed: Given<'_, 'py>,)* $($op: Given<'_, 'py>,)? $($named: Given<'_, 'py>,)*
                timeout: Given<'_, 'py>,
                ready: Given<'_, 'py>,
                stream: Given<'_, 'py>,
            ) -> PyResult<()> {
                let given = Arguments { $($needed,)* $($op,)? $($named,)* ..Arguments::of(Pattern::$pattern) };
                self.run(py, &given, [timeout, ready, stream])
            }

            $(#[$doc])*
            /// This only starts it.
            #[pyo3(signature = (
                $($needed,)* $($op = None,)? *, $($named = None,)*
                timeout = None, ready = None, stream = None
            ))]
            fn $start<'py>(
                &self,
                py: Python<'py>,
                $($needed: Given<'_, 'py>,)* $($op: Given<'_, 'py>,)? $($named: Given<'_, 'py>,)*
                timeout: Given<'_, 'py>,
                ready: Given<'_, 'py>,
                stream: Given<'_, 'py>,
            ) -> PyResult<CollectiveRequest> {
                let given = Arguments { $($needed,)* $($op,)? $($named,)* ..Arguments::of(Pattern::$pattern) };
                self.start(py, &given, [timeout, ready, stream])
            }
        )*}

        #[pymethods]
        impl Channel {$(
            $(#[$doc])*
            /// This only enqueues it.
            #[pyo3(signature = ($($needed,)* $($op = None,)? *, $($named = None,)* stream = None))]
            fn $name<'py>(
                &self,
                py: Python<'py>,
                $($needed: Given<'_, 'py>,)* $($op: Given<'_, 'py>,)? $($named: Given<'_, 'py>,)*
                stream: Given<'_, 'py>,
            ) -> PyResult<()> {
                let given = Arguments { $($needed,)* $($op,)? $($named,)* ..Arguments::of(Pattern::$pattern) };
                self.collective(py, &given, stream)
            }
        )*}
    };
}

collectives! {
    /// No rank goes on until all have come.
    barrier ibarrier Barrier [] [] [];
    /// Every rank gets the root's elements.
    broadcast ibroadcast Broadcast [buffer root] [] [out];
    /// The root gets each rank's elements, in that rank's part.
    gather igather Gather [buffer root] [] [out counts];
    /// Each rank gets its part of the root's elements.
    scatter iscatter Scatter [buffer root] [] [out counts];
    /// Every rank gets each rank's elements, in that rank's part.
    allgather iallgather Allgather [buffer] [] [out counts];
    /// Each rank gets its part of every rank's elements, in the part for that rank.
    alltoall ialltoall Alltoall [buffer] [] [out counts out_counts];
    /// The root gets the reduction of all ranks' elements, by default their sum.
    reduce ireduce Reduce [buffer root] [op] [out];
    /// Every rank gets the reduction of all ranks' elements, by default their sum.
    allreduce iallreduce Allreduce [buffer] [op] [out];
    /// Each rank gets its part of the reduction.
    reduce_scatter ireduce_scatter ReduceScatter [buffer] [op] [out counts];
    /// Each rank gets the reduction over the ranks up to itself.
    scan iscan Scan [buffer] [op] [out];
    /// Each rank but the first gets the reduction over the ranks before it.
    exclusive_scan iexclusive_scan ExclusiveScan [buffer] [op] [out];
}
