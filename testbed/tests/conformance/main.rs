//! One suite for every driver. Each case runs in a process of its own, under a deadline.
//!
//! The cases for a real card need no cargo: run this binary with `--ignored cuda`.
#![allow(unsafe_code, reason = "copies take raw addresses")]

mod classify;
mod copies;
mod imports;
mod lifetimes;
mod peer;
mod readiness;
mod rig;

/// Makes a module of tests for each driver. A case marked `alone` has a real card to itself.
macro_rules! suite {
    ($($(#[$attribute:meta])* $driver:ident: $start:expr;)* => $cases:tt) => {
        $(suite! { @driver [$(#[$attribute])*] $driver $start, $cases })*
    };
    (@driver $attributes:tt $driver:ident $start:expr, { $($module:ident::$case:ident $($alone:ident)?,)* }) => {
        mod $driver {
            $(suite! { @case $attributes $driver $start, $module $case $($alone)? })*
        }
    };
    (@case [$($attribute:tt)*] $driver:ident $start:expr, $module:ident $case:ident $($alone:ident)?) => {
        #[test]
        $($attribute)*
        fn $case() {
            let name = concat!(stringify!($driver), "::", stringify!($case));
            crate::rig::run(name, !stringify!($($alone)?).is_empty(), $start, crate::$module::$case);
        }
    };
}

suite! {
    sim: || nearwire_testbed::sim::SimDriver::builder().build();
    sim_rocm: || nearwire_testbed::sim::SimDriver::builder().rocm().build();
    #[ignore = "needs ROCm's headers: run ipc/scripts/test-hip"]
    hip5: || crate::rig::hip_stand_in(5);
    #[ignore = "needs ROCm's headers: run ipc/scripts/test-hip"]
    hip6: || crate::rig::hip_stand_in(6);
    #[ignore = "needs ROCm's headers: run ipc/scripts/test-hip"]
    hip7: || crate::rig::hip_stand_in(7);
    #[ignore = "needs an NVIDIA GPU"]
    cuda: || nearwire_testbed::app::cuda().unwrap();
    => {
        classify::every_allocator_has_its_kind,
        classify::a_range_is_checked_against_its_allocation,
        classify::freed_memory_is_forgotten_and_its_id_never_returns,
        classify::the_library_allocates_and_pins,
        classify::the_default_pool_can_be_made_exportable,
        copies::every_pair_of_kinds_is_copied,
        copies::any_length_and_alignment_is_copied_exactly,
        copies::a_window_of_small_copies_shares_calls,
        copies::completion_means_that_the_bytes_have_landed,
        copies::a_thread_without_a_context_is_left_without,
        copies::a_freed_pointer_fails_its_own_copy_only,
        imports::an_interior_range_is_pulled_and_pushed,
        imports::a_range_may_span_many_pieces,
        imports::small_neighbours_are_opened_and_closed_apart,
        imports::a_handle_that_lies_is_refused,
        imports::descriptors_are_served_only_while_an_operation_holds_the_buffer,
        lifetimes::a_reused_address_gives_the_new_bytes,
        lifetimes::a_mapping_that_is_needed_again_earns_a_longer_lease,
        lifetimes::a_busy_pool_lets_go_of_an_allocation_that_lies_idle,
        lifetimes::freed_memory_returns_once_its_lease_has_ended alone,
        lifetimes::the_cache_is_bounded_but_never_closes_what_is_in_use,
        lifetimes::without_the_cache_the_last_user_closes,
        lifetimes::everything_survives_a_reset,
        readiness::a_named_stream_is_waited_for,
        readiness::a_blocking_copy_that_returned_counts_as_ready,
        readiness::the_default_stream_is_waited_for_while_a_blocking_stream_is_captured,
        readiness::a_context_is_marked_only_in_a_process_that_has_made_no_graph alone,
        readiness::a_spinning_kernel_gets_its_message alone,
        readiness::setting_up_does_not_wait_for_other_streams alone,
    }
}
