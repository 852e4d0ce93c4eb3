//! Weakens one ordering or removes one fence, chosen at run time, to show that models notice.
//!
//! `LOOM_MUTANT` is `FILE:LINE:FROM:TO`. `FROM` is an ordering, `light` or `heavy`, and `TO` is
//! an ordering or `none`. `scripts/mutants` sets it.

use std::panic::Location;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{LazyLock, Once};

struct Mutant {
    file: String,
    line: u32,
    from: String,
    to: Option<Ordering>,
}

static MUTANT: LazyLock<Option<Mutant>> = LazyLock::new(|| {
    let text = std::env::var("LOOM_MUTANT").ok()?;
    Some(parse(&text).expect("LOOM_MUTANT is not FILE:LINE:FROM:TO"))
});

fn parse(text: &str) -> Option<Mutant> {
    let [file, line, from, to] = text.split(':').collect::<Vec<_>>().try_into().ok()?;
    let to = if to == "none" { None } else { Some(ordering(to)?) };
    Some(Mutant { file: file.into(), line: line.parse().ok()?, from: from.into(), to })
}

fn ordering(name: &str) -> Option<Ordering> {
    let all = [
        ("Relaxed", Relaxed),
        ("Acquire", Acquire),
        ("Release", Release),
        ("AcqRel", AcqRel),
        ("SeqCst", SeqCst),
    ];
    all.into_iter().find(|known| known.0 == name).map(|known| known.1)
}

#[track_caller]
fn at_caller() -> Option<&'static Mutant> {
    let caller = Location::caller();
    MUTANT.as_ref().filter(|it| it.line == caller.line() && caller.file().ends_with(&it.file))
}

/// Tells a mutant that survives from one that no model reaches.
fn apply(mutant: &Mutant) -> Option<Ordering> {
    static SAID: Once = Once::new();
    SAID.call_once(|| eprintln!("the mutant was reached"));
    mutant.to
}

/// The ordering that the caller's fence gets, if it is left at all.
#[track_caller]
pub(super) fn fence(order: Ordering) -> Option<Ordering> {
    at_caller().filter(|it| ordering(&it.from) == Some(order)).map_or(Some(order), apply)
}

/// The ordering that the caller's access gets.
#[track_caller]
pub(super) fn access(order: Ordering) -> Ordering {
    fence(order).unwrap_or(Relaxed)
}

#[track_caller]
pub(super) fn removes_light_fence() -> bool {
    at_caller().is_some_and(|it| it.from == "light" && apply(it).is_none())
}

/// It is called through a closure, which hides its caller, so this removes every one.
pub(super) fn removes_heavy_fence() -> bool {
    MUTANT.as_ref().is_some_and(|it| it.from == "heavy" && apply(it).is_none())
}
