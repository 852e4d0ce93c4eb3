//! Which way of copying host memory is fastest for one pair of ranks, found by timing real messages.
//!
//! The answer depends on the caches that two cores share, on what the program does with its
//! buffers, and on where the scheduler has put the ranks just now. So for each power of two of
//! length a champion carries the messages, and a challenger is tried now and then: seldom enough
//! that the trials cost about a hundredth of the time. Only a clear win takes the title.

use std::time::Duration;

/// How a host message is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Once, with both ranks copying.
    Both,
    /// Once, by the rank that chose.
    Alone,
    /// Twice, through the staging buffers.
    Staged,
    /// The same, and the second copy passes the caches by. A target that is not in them is then
    /// not fetched first.
    Streamed,
}

/// From this length, one copy by both ranks is the first champion, and streaming is tried.
pub const BOTH_FROM: u64 = 256 << 10;
/// The lengths from this power of two share one tuning.
const LAST_CLASS: u32 = 24;
/// The spells whose median is a way's cost. The first ones find the caches as another way left them.
const HEAT: usize = 5;
/// The spells before the first trial, so that a few messages always take the same rung.
const FIRST_REIGN: u32 = 8;
const REIGN: std::ops::RangeInclusive<u32> = 64..=1 << 14;
/// A champion reigns for this many times what a trial has cost.
const THRIFT: f32 = 100.0;
/// A challenger wins with this share of the champion's cost.
const CLEAR_WIN: f32 = 0.96;
/// Costs that differ by this factor are not noise.
const FAR_APART: f32 = 1.5;
/// A way also costs outside its spell: rewriting a buffer that a far core has read is slow. So the
/// pause before a spell counts too, up to this many times the spell. A longer one is the program's.
const PAUSE_COUNTED: u32 = 3;
/// A stream with no pause is timed in spells of this many messages.
const LONGEST_SPELL: u32 = 128;

/// The tuning for one rung and one class of length. Costs are in nanoseconds for each byte.
#[derive(Clone, Debug)]
struct Tuning {
    champion: Way,
    /// The ways that are still to be tried in this round. The last is being tried.
    challengers: Vec<Way>,
    heat: Vec<f32>,
    /// The champion's cost in its last heat, and at the end of the last round.
    cost: f32,
    crowned_at: f32,
    /// The spells of this reign so far, and those that it is due.
    reigned: u32,
    due: u32,
    /// What this round's trials have cost beyond the champion's time, in spells.
    lost: f32,
}

impl Tuning {
    fn new(champion: Way) -> Self {
        let (challengers, heat) = (Vec::new(), Vec::with_capacity(HEAT));
        let (cost, crowned_at) = (f32::INFINITY, f32::INFINITY);
        Self {
            champion,
            challengers,
            heat,
            cost,
            crowned_at,
            reigned: 0,
            due: FIRST_REIGN,
            lost: 0.0,
        }
    }

    fn way(&self) -> Way {
        self.challengers.last().copied().unwrap_or(self.champion)
    }

    fn median(&mut self) -> f32 {
        self.heat.sort_by(f32::total_cmp);
        let median = self.heat[self.heat.len() / 2];
        self.heat.clear();
        median
    }

    fn record(&mut self, cost: f32, candidates: &[Way]) {
        self.heat.push(cost);
        match self.challengers.last() {
            Some(&challenger) => self.judge(challenger, cost),
            None => self.reign(candidates),
        }
    }

    fn reign(&mut self, candidates: &[Way]) {
        self.reigned += 1;
        if self.heat.len() == HEAT {
            self.cost = self.median();
        }
        let changed =
            self.cost > self.crowned_at * FAR_APART || self.crowned_at > self.cost * FAR_APART;
        if self.reigned >= self.due || changed && self.reigned >= *REIGN.start() {
            self.challengers.extend(candidates.iter().filter(|way| **way != self.champion));
            self.heat.clear();
            self.lost = 0.0;
        }
    }

    fn judge(&mut self, challenger: Way, cost: f32) {
        self.lost += (cost / self.cost - 1.0).max(0.0);
        let hopeless =
            self.heat.len() > HEAT / 2 && self.heat.iter().all(|it| *it > self.cost * FAR_APART);
        if !hopeless && self.heat.len() < HEAT {
            return;
        }
        let cost = self.median();
        if cost < self.cost * CLEAR_WIN {
            (self.champion, self.cost) = (challenger, cost);
        }
        self.challengers.pop();
        if self.challengers.is_empty() {
            self.due = ((self.lost * THRIFT) as u32).clamp(*REIGN.start(), *REIGN.end());
            (self.reigned, self.crowned_at) = (0, self.cost);
        }
    }
}

/// Names a tuning: whether it is the shared heap's, and the class of length.
type Event = (bool, u32);

fn event_of(heap: bool, len: u64) -> Event {
    (heap, len.max(1).ilog2().min(LAST_CLASS))
}

/// A time in which transfers from the peer were under way without a pause. Those overlap, so only
/// their sum can be timed.
#[derive(Debug)]
struct Spell {
    since: Duration,
    bytes: u64,
    messages: u32,
    /// What all of them were. `None` once they differ or one has gone otherwise than planned.
    entry: Option<(Event, Way)>,
}

/// Chooses the way to copy for the transfers from one peer.
#[derive(Debug, Default)]
pub struct CopyTuner {
    tunings: Vec<(Event, Tuning)>,
    spell: Option<Spell>,
    under_way: u32,
    /// When the last spell that was timed ended.
    rested: Duration,
}

impl CopyTuner {
    /// The way that [`begin`](Self::begin) would give.
    pub fn way(&mut self, heap: bool, len: u64) -> Way {
        self.tuning(event_of(heap, len)).way()
    }

    /// The way for a transfer that begins now, by `shared-heap` or else by `kernel-copy`.
    /// [`end`](Self::end) must follow.
    pub fn begin(&mut self, heap: bool, len: u64, now: impl FnOnce() -> Duration) -> Way {
        let event = event_of(heap, len);
        let way = self.tuning(event).way();
        let entry = Some((event, way));
        let spell =
            self.spell.get_or_insert_with(|| Spell { since: now(), bytes: 0, messages: 0, entry });
        spell.entry = spell.entry.filter(|_| spell.entry == entry);
        self.under_way += 1;
        way
    }

    /// A transfer has ended. `bytes` is its length, or `None` if its time says nothing of its way.
    pub fn end(&mut self, bytes: Option<u64>, now: impl FnOnce() -> Duration) {
        self.under_way -= 1;
        let Some(spell) = &mut self.spell else { return };
        (spell.bytes, spell.messages) = (spell.bytes + bytes.unwrap_or(0), spell.messages + 1);
        spell.entry = spell.entry.filter(|_| bytes.is_some());
        let over = |spell: &mut Spell| self.under_way == 0 || spell.messages == LONGEST_SPELL;
        let Some(Spell { since, bytes, entry: Some((event, way)), .. }) = self.spell.take_if(over)
        else {
            return;
        };
        let now = now();
        let pause = since.saturating_sub(std::mem::replace(&mut self.rested, now));
        let took = now.saturating_sub(since);
        let nanos = (took + pause.min(took * PAUSE_COUNTED)).as_nanos() as u64;
        let cost = nanos.max(1) as f32 / bytes.max(1) as f32;
        let candidates: &[Way] = match event {
            (true, _) => &[Way::Both, Way::Alone],
            (false, class) if 1 << class < BOTH_FROM => &[Way::Staged, Way::Alone, Way::Both],
            (false, _) => &[Way::Staged, Way::Streamed, Way::Alone, Way::Both],
        };
        let tuning = self.tuning(event);
        if tuning.way() == way {
            tuning.record(cost, candidates);
        }
    }

    fn tuning(&mut self, event @ (heap, class): Event) -> &mut Tuning {
        let at = self.tunings.iter().position(|it| it.0 == event).unwrap_or_else(|| {
            self.tunings.push((event, Tuning::new(Way::first(heap, 1 << class))));
            self.tunings.len() - 1
        });
        &mut self.tunings[at].1
    }
}

impl Way {
    /// Whether it is on the rung `staged`.
    pub fn is_staged(self) -> bool {
        matches!(self, Self::Staged | Self::Streamed)
    }

    /// The way before anything has been measured.
    pub fn first(heap: bool, len: u64) -> Self {
        match (len >= BOTH_FROM, heap) {
            (true, _) => Self::Both,
            (false, true) => Self::Alone,
            (false, false) => Self::Staged,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: u64 = 64 << 10;

    /// Runs windows of transfers whose microseconds are given by way, with noise of up to
    /// `noise` percent. Returns the way of each window and the microseconds of all.
    fn run(
        tuner: &mut CopyTuner,
        (windows, depth): (u64, u64),
        costs: [u64; 3],
        noise: u64,
    ) -> (Vec<Way>, u64) {
        let began = tuner.rested;
        let mut now = began;
        let ways = (0..windows).map(|window| {
            let ways: Vec<_> = (0..depth).map(|_| tuner.begin(false, LEN, || now)).collect();
            let jitter = 100 + window * 7919 % 101 * noise / 100;
            now += Duration::from_nanos(
                ways.iter().map(|way| costs[*way as usize] * jitter * 10).sum(),
            );
            (0..depth).for_each(|_| tuner.end(Some(LEN), || now));
            ways[0]
        });
        (ways.collect(), (now - began).as_micros() as u64)
    }

    #[test]
    fn the_fastest_way_wins_and_trials_cost_little() {
        for costs in [[5, 8, 16], [8, 5, 16], [8, 16, 5], [5, 500, 5000]] {
            for depth in [1, 64] {
                let mut tuner = CopyTuner::default();
                run(&mut tuner, (50, depth), costs, 0);
                let (_, took) = run(&mut tuner, (2_000_000 / depth / 10, depth), costs, 0);
                let allowed = if costs[2] == 5000 { 1_250_000 } else { 1_020_000 };
                assert!(took <= allowed, "{costs:?} in windows of {depth} took {took}");
            }
        }
    }

    #[test]
    fn streaming_wins_where_it_is_fastest_and_only_for_long_messages_outside_the_heap() {
        for (heap, len, is_tried) in
            [(false, BOTH_FROM, true), (false, BOTH_FROM - 1, false), (true, BOTH_FROM, false)]
        {
            let (mut tuner, mut now) = (CopyTuner::default(), Duration::ZERO);
            let is_streamed = |_: &u32| {
                let is_streamed = tuner.begin(heap, len, || now) == Way::Streamed;
                now += Duration::from_micros(if is_streamed { 10 } else { 20 });
                tuner.end(Some(len), || now);
                is_streamed
            };
            let streamed = (0..1000).filter(is_streamed).count();
            assert!(if is_tried { streamed > 950 } else { streamed == 0 }, "{streamed} of {len}");
        }
    }

    #[test]
    fn the_first_messages_take_the_first_way() {
        let (ways, _) = run(&mut CopyTuner::default(), (9, 1), [1, 1, 100], 0);
        assert_eq!((&ways[..8], ways[8]), (&[Way::Staged; 8][..], Way::Both));
    }

    #[test]
    fn it_follows_ranks_that_move_apart_and_together() {
        let mut tuner = CopyTuner::default();
        for (costs, best) in
            [([9, 12, 4], Way::Staged), ([9, 12, 16], Way::Both), ([9, 12, 4], Way::Staged)]
        {
            let (ways, _) = run(&mut tuner, (5000, 1), costs, 0);
            assert!(ways.iter().filter(|way| **way == best).count() > 4300, "{costs:?}");
        }
    }

    #[test]
    fn a_tie_does_not_change_the_champion() {
        let (ways, _) = run(&mut CopyTuner::default(), (5000, 1), [10; 3], 3);
        assert!(ways.iter().filter(|way| **way == Way::Staged).count() > 4200);
    }

    #[test]
    fn mixed_and_failed_transfers_decide_nothing() {
        let mut tuner = CopyTuner::default();
        for round in 0..100 {
            let lens = [LEN, if round % 2 == 0 { LEN } else { 4 * LEN }];
            assert_eq!(lens.map(|len| tuner.begin(false, len, Duration::default))[0], Way::Staged);
            tuner.end((round % 2 == 1).then_some(LEN), Duration::default);
            tuner.end(Some(lens[1]), Duration::default);
        }
    }
}
