//! Going through a case's states: all of them, or those of seeded walks.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::case::Case;
use crate::properties::Verdict;
use crate::world::{Model, Step};

const STUCK: &str = "a stream never ends";

/// Returns the number of states. They are told apart by a hash of 64 bits.
pub fn exhaust(case: &Case) -> Verdict<usize> {
    let mut model = Model::new(case);
    loop {
        if let Some(states) = search(&mut model)? {
            return Ok(states);
        }
    }
}

/// Gives up when it finds another shared word.
fn search(model: &mut Model<'_>) -> Verdict<Option<usize>> {
    let (start, shared) = (model.start()?, model.shared);
    let mut known = FxHashMap::from_iter([(FxBuildHasher.hash_one(&start), 0)]);
    // For each state, how it was first reached. Edges lead backwards, and leave out the events.
    let (mut origins, mut edges, mut ends) = (vec![(0, (0, Step::Host))], Vec::new(), Vec::new());
    let mut open = vec![(0_u32, start)];
    while let Some((from, world)) = open.pop() {
        ends.extend(world.is_over().then_some(from));
        for step in model.steps(&world) {
            let mut next = world.clone();
            let verdict = model.take(&mut next, step);
            if model.shared != shared && model.interleaves_accesses() {
                return Ok(None);
            }
            if let Err(why) = verdict {
                return Err(why
                    + "\n"
                    + &trace(model, &origins, from)
                    + &model.describe(&world, step));
            }
            let to = *known.entry(FxBuildHasher.hash_one(&next)).or_insert_with(|| {
                open.push((origins.len() as u32, next));
                origins.push((from, step));
                origins.len() as u32 - 1
            });
            edges.extend((!matches!(step.1, Step::Event(_))).then_some((to, from)));
        }
    }
    // Only idle turns make cycles, so under a fair schedule a state that can end does.
    edges.sort_unstable();
    let mut can_end = vec![false; origins.len()];
    while let Some(state) = ends.pop() {
        if !std::mem::replace(&mut can_end[state as usize], true) {
            let into = &edges[edges.partition_point(|it| it.0 < state)..];
            ends.extend(into.iter().take_while(|it| it.0 == state).map(|it| it.1));
        }
    }
    match can_end.iter().position(|it| !it) {
        Some(state) => Err(format!("{STUCK}\n{}", trace(model, &origins, state as u32))),
        None => Ok(Some(origins.len())),
    }
}

fn trace(model: &mut Model<'_>, origins: &[(u32, (usize, Step))], state: u32) -> String {
    let states = std::iter::successors(Some(state), |it| Some(origins[*it as usize].0));
    let steps: Vec<_> = states.take_while(|it| *it != 0).map(|it| origins[it as usize].1).collect();
    let (mut world, mut text) = (model.start().unwrap(), String::new());
    for step in steps.into_iter().rev() {
        text += &model.describe(&world, step);
        let _ = model.take(&mut world, step);
    }
    text
}

/// Returns the steps of all walks. Each favours one rank at a time, so that some get far ahead.
pub fn sample(case: &Case, seeds: std::ops::Range<u64>) -> Verdict<usize> {
    const MOST_STEPS: usize = 200_000;
    let (mut model, mut total) = (Model::new(case), 0);
    model.shares_all = true;
    for seed in seeds {
        let mut state = seed;
        let mut below = |end: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % end
        };
        let scale = 1 << (7 + below(7));
        let (mut world, mut favourite, event_at) = (model.start()?, 0, below(scale));
        for count in 0.. {
            if world.is_over() {
                total += count;
                break;
            }
            let (events, mut steps): (Vec<_>, Vec<_>) =
                model.steps(&world).into_iter().partition(|it| matches!(it.1, Step::Event(_)));
            if steps.is_empty() || count == MOST_STEPS {
                return Err(format!("{STUCK} with seed {seed}"));
            }
            if below(40) == 0 {
                favourite = below(case.size());
            }
            if count == event_at && !events.is_empty() {
                steps = events;
            } else if below(8) != 0 && steps.iter().any(|it| it.0 == favourite) {
                steps.retain(|it| it.0 == favourite);
            }
            let step = steps[below(steps.len())];
            model.take(&mut world, step).map_err(|why| format!("{why} with seed {seed}"))?;
        }
    }
    Ok(total)
}
