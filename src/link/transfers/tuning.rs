//! Steering host transfers onto the way that is fastest for their pair of ranks.

use nearwire_fallback::tuning::Way;
use nearwire_fallback::{Choice, Facts, Rung, choose};

use super::context::Cx;

/// Where a transfer stands with its pair's tuner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trial {
    Untimed,
    Timed(Way),
    /// It was timed on `staged`, and has left that because its sender was away.
    Impatient,
}

/// Asks the ladder, and where that leaves a choice of ways, the pair's tuner.
#[inline]
pub fn steer(cx: &mut Cx<'_>, outbound: bool, trial: &mut Trial, facts: Facts) -> Choice {
    let choice = choose(&facts);
    let heap = match choice.verdict.rung() {
        Rung::SharedHeap => true,
        Rung::KernelCopy if cx.env.settings.kernel_copy_min.is_none() => false,
        _ => return choice,
    };
    let way = match *trial {
        // A put's end does not say when it has landed, so puts are not timed. Nor are layouts,
        // whose times say nothing of other messages.
        Trial::Untimed if outbound || facts.run_len() != u64::MAX => Way::first(heap, facts.len),
        Trial::Untimed => {
            let way = cx.pair.tuner.begin(heap, facts.len, || cx.env.port.now());
            *trial = Trial::Timed(way);
            way
        }
        Trial::Timed(_) | Trial::Impatient => Way::Both,
    };
    if way == facts.way { choice } else { choose(&Facts { way, ..facts }) }
}
