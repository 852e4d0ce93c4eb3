//! The ladder, against a statement of what each rung needs.

use nearwire_fallback::tuning::Way;
use nearwire_fallback::{
    Choice, Class, Copiers, End, Facts, Limits, Route, Routes, Rung, Rungs, Verdict, Why, choose,
};
use proptest::prelude::*;
use proptest::sample::select;

fn end() -> impl Strategy<Value = End> {
    let classes = [Class::Host, Class::Pinned, Class::Managed, Class::Device, Class::Device];
    let whole = (u64::MAX, true);
    let runs = [whole, whole, whole, (255, true), (256, true), (16 << 10, true), (1 << 20, false)];
    let parts = (select(classes.to_vec()), any::<bool>(), select(runs.to_vec()));
    parts.prop_map(|(class, handle, (run_len, addressable))| End {
        class,
        exportable: handle && class == Class::Device,
        in_heap: handle && class.is_host(),
        run_len,
        addressable,
    })
}

fn facts() -> impl Strategy<Value = Facts> {
    let size = || select(&[0, 1, 4095, 4096, 4097, 256 << 10, 1 << 30, u64::MAX][..]);
    // Combining two draws leaves most rungs on, and most routes open.
    let limits = (any::<[u8; 2]>(), any::<bool>(), [size(), size(), size(), size()]).prop_map(
        |([a, b], kernel_push, [inline_max, kernel_copy_min, gpu_ipc_max, gpu_bounce_min])| {
            Limits {
                rungs: Rungs(a | b),
                inline_max,
                kernel_push,
                kernel_copy_min,
                gpu_ipc_max,
                gpu_bounce_min,
            }
        },
    );
    (
        size(),
        end(),
        end(),
        prop::bool::weighted(0.2),
        select(&[None, Some(true), Some(false)][..]),
        any::<[u8; 2]>(),
        limits,
        select(&[Way::Both, Way::Alone, Way::Staged, Way::Streamed][..]),
    )
        .prop_map(|(len, source, target, same_process, takes_turns, [a, b], limits, way)| {
            Facts {
                way,
                len,
                source,
                target,
                same_process,
                shared_gpu: takes_turns == Some(true),
                concurrent_gpu: takes_turns == Some(false),
                refused: Routes(a & b),
                limits,
            }
        })
}

/// The routes that a choice may use.
fn routes(choice: Choice) -> Vec<Route> {
    let source_copies: &[bool] = match choice.copiers {
        Copiers::Initiator | Copiers::Target => &[false],
        Copiers::Source => &[true],
        Copiers::Both | Copiers::Either => &[false, true],
    };
    source_copies.iter().filter_map(|it| Route::of(choice.verdict.rung(), *it)).collect()
}

fn is_valid(route: Route, facts: &Facts) -> bool {
    let Facts { len, source, target, limits, .. } = *facts;
    let kernel = source.class.is_host()
        && target.class.is_host()
        && len >= limits.kernel_copy_min
        && matches!(facts.way, Way::Both | Way::Alone)
        && facts.run_len() >= 16 << 10;
    let heap = facts.run_len() >= 256;
    let pageable_and_gpu = |host: End, gpu: End| host.class == Class::Host && !gpu.class.is_host();
    let needs_packing = facts.run_len() != u64::MAX
        && (pageable_and_gpu(source, target) || pageable_and_gpu(target, source));
    let is_addressed = match route {
        Route::HeapPull | Route::KernelPull | Route::GpuPull => source.addressable,
        Route::HeapPush | Route::KernelPush | Route::GpuPush => target.addressable,
        Route::Local => source.addressable && target.addressable && !needs_packing,
        Route::Bounce => true,
    };
    let handles =
        !facts.same_process && len <= limits.gpu_ipc_max && limits.rungs.has(Rung::GpuIpc);
    let managed = [source.class, target.class].contains(&Class::Managed);
    let bounces =
        len >= limits.gpu_bounce_min || (managed || facts.concurrent_gpu) && len >= 256 << 10;
    !facts.refused.has(route)
        && is_addressed
        && match route {
            Route::Local => facts.same_process,
            Route::HeapPull => heap && source.in_heap && target.class.is_host(),
            Route::HeapPush => heap && target.in_heap && source.class.is_host(),
            Route::KernelPull => kernel,
            Route::KernelPush => kernel && limits.kernel_push,
            Route::GpuPull => handles && source.exportable && target.class != Class::Host,
            Route::GpuPush => handles && target.exportable && source.class != Class::Host,
            Route::Bounce => {
                handles && bounces && !source.class.is_host() && !target.class.is_host()
            }
        }
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn it_picks_the_highest_valid_rung(facts in facts()) {
        let serves = |rung: &&Rung| {
            let mut routes = [false, true].into_iter().filter_map(|it| Route::of(**rung, it));
            facts.limits.rungs.has(**rung) && routes.any(|route| is_valid(route, &facts))
        };
        let choice = choose(&facts);
        prop_assert_eq!(choice.verdict.rung(), *Rung::ALL.iter().find(serves).unwrap_or(&Rung::Staged));
        prop_assert!(routes(choice).into_iter().all(|route| is_valid(route, &facts)));
    }

    #[test]
    fn it_gives_a_reason_for_each_higher_rung(facts in facts()) {
        let verdict = Verdict::from_bits(choose(&facts).verdict.to_bits());
        let higher = Rung::ALL.iter().copied().take_while(|rung| *rung != verdict.rung());
        prop_assert!(higher.eq(verdict.passed_over().map(|(rung, _)| rung)));
        let (hosts, on) = ([facts.source, facts.target].map(|it| it.class.is_host()), facts.limits.rungs);
        for (rung, why) in verdict.passed_over() {
            let holds = match why {
                Why::SwitchedOff => !on.has(rung) || rung == Rung::GpuBounce && !on.has(Rung::GpuIpc),
                Why::NotInHeap => !facts.source.in_heap && !facts.target.in_heap,
                Why::Scattered => facts.run_len() != u64::MAX,
                Why::Slower => matches!(facts.way, Way::Staged | Way::Streamed),
                Why::TwoProcesses => !facts.same_process,
                Why::GpuMemory => hosts.contains(&false),
                Why::HostMemory => hosts.contains(&true),
                Why::NotExportable => !facts.source.exportable && !facts.target.exportable,
                Why::Refused => facts.refused != Routes::default() || facts.same_process,
                Why::TooLarge => facts.len > facts.limits.inline_max.min(facts.limits.gpu_ipc_max),
                Why::TooSmall => facts.len < facts.limits.kernel_copy_min.max(facts.limits.gpu_bounce_min),
                _ => rung == Rung::Inline,
            };
            prop_assert!(holds, "not {rung}: {why}");
        }
    }

    #[test]
    fn refusals_lead_down_to_staged(mut facts in facts(), picks in any::<[usize; 8]>()) {
        for pick in picks {
            let (before, routes) = (choose(&facts).verdict.rung(), routes(choose(&facts)));
            facts.refused.add(routes.get(pick % routes.len().max(1)).copied());
            prop_assert!(choose(&facts).verdict.rung() as u8 >= before as u8);
        }
        prop_assert_eq!(choose(&facts).verdict.rung(), Rung::Staged);
    }
}
