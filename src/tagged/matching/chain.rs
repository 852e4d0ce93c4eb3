//! The order of a queue's entries, in which the oldest that matches is found quickly however many
//! there are. The entries themselves are the caller's, and are known by small numbers.
//!
//! Messages mostly meet their receives in order, so the oldest entries are tried first and
//! nothing is hashed. Only a search that misses them in a long queue indexes the entries that are new
//! since the last such search.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

/// Chains no longer than this are searched from end to end.
const SHORT: usize = 16;
/// The entries that are tried first. An MPI keeps a few receives posted for ever.
const FRONT: usize = 4;
/// The link that closes the ring, and the end of every bucket. Entry `n` has link `n + 1`.
const END: u32 = 0;
const INDEXED: u32 = 4;

/// A matching space, then a source and a tag, each `None` for an entry that is not known by it.
pub(super) type Bucket = (u32, Option<usize>, Option<u64>);

/// What a search needs to know of the entries.
pub(super) trait Entries {
    fn bucket(&self, entry: usize) -> Bucket;
    /// Lower for older entries.
    fn order(&self, entry: usize) -> u64;
}

#[derive(Clone, Copy, Debug, Default)]
struct Link {
    previous: u32,
    next: u32,
    /// The next link of the same slot, if this one is indexed.
    sibling: u32,
    /// Zero, or what [`hash`] gave.
    hash: u32,
}

/// Which of the source and the tag a bucket has.
#[inline(always)]
fn shape((_, source, tag): Bucket) -> usize {
    usize::from(source.is_some()) << 1 | usize::from(tag.is_some())
}

/// From the lowest bit: the shape, [`INDEXED`], and the slot.
#[inline(always)]
fn hash(bucket @ (space, source, tag): Bucket) -> u32 {
    let mixed = FxBuildHasher.hash_one((space, source.unwrap_or(0), tag.unwrap_or(0)));
    (mixed as u32) << 3 | INDEXED | shape(bucket) as u32
}

#[derive(Debug, Default)]
pub(super) struct Chain {
    links: Vec<Link>,
    len: usize,
    /// The newest link that is indexed. Every older one is too.
    indexed_to: u32,
    /// The first and the last link of each slot, which some buckets share. It holds no keys, so
    /// that it stays in the cache.
    slots: Vec<(u32, u32)>,
    /// By link: the one whose `sibling` it is, if there is one.
    elders: Vec<u32>,
    /// The indexed entries of each shape.
    shapes: [u32; 4],
}

impl Chain {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The oldest entry that `matches`, if that is near the front.
    #[inline(always)]
    pub fn find_in_front(&self, matches: impl Fn(usize) -> bool) -> Option<usize> {
        let mut at = END;
        for _ in 0..FRONT {
            at = self.links.get(at as usize)?.next;
            let entry = (at as usize).checked_sub(1)?;
            if matches(entry) {
                return Some(entry);
            }
        }
        None
    }

    /// Adds the newest entry.
    #[inline(always)]
    pub fn push(&mut self, entry: usize) {
        self.link(entry + 1, END);
    }

    /// Puts an entry back among its elders and its juniors. The search goes inward from an elder and
    /// a junior, or from the ends.
    pub fn insert(&mut self, entry: usize, around: [Option<usize>; 2], entries: &impl Entries) {
        let [mut elder, mut junior] = around.map(|it| it.map_or(END, |it| it as u32 + 1));
        let is_junior = |at: u32| entries.order(at as usize - 1) > entries.order(entry);
        let next = loop {
            elder = self.links.get(elder as usize).map_or(END, |link| link.next);
            if elder == END || is_junior(elder) {
                break elder;
            }
            match self.links[junior as usize].previous {
                previous if is_junior(previous) => junior = previous,
                _ => break junior,
            }
        };
        self.forget_index();
        self.link(entry + 1, next);
    }

    #[inline(always)]
    fn link(&mut self, at: usize, next: u32) {
        if at >= self.links.len() {
            self.grow(at);
        }
        let links = &mut self.links[..];
        let previous = std::mem::replace(&mut links[next as usize].previous, at as u32);
        links[at] = Link { previous, next, sibling: END, hash: 0 };
        links[previous as usize].next = at as u32;
        self.len += 1;
    }

    #[cold]
    fn grow(&mut self, at: usize) {
        self.links.resize(2 * at, Link::default());
    }

    #[inline(always)]
    pub fn remove(&mut self, entry: usize) {
        let links = &mut self.links[..];
        let Link { previous, next, hash, .. } = links[entry + 1];
        links[previous as usize].next = next;
        links[next as usize].previous = previous;
        self.len -= 1;
        if hash != 0 {
            self.unindex(entry as u32 + 1);
        }
    }

    #[inline(always)]
    fn slot_of(&self, hash: u32) -> usize {
        (hash >> 3) as usize & (self.slots.len() - 1)
    }

    #[inline(never)]
    fn unindex(&mut self, at: u32) {
        let Link { previous, sibling, hash, .. } = self.links[at as usize];
        if self.indexed_to == at {
            self.indexed_to = previous;
        }
        self.shapes[hash as usize % 4] -= 1;
        let slot = self.slot_of(hash);
        let (first, last) = &mut self.slots[slot];
        let elder = if *first == at { END } else { self.elders[at as usize] };
        match elder {
            END => *first = sibling,
            _ => self.links[elder as usize].sibling = sibling,
        }
        self.elders[sibling as usize] = elder;
        if *last == at {
            *last = elder;
        }
    }

    /// The oldest entry that `matches`. Unless there are no `buckets`, every such entry is in them.
    #[inline(always)]
    pub fn find<I: IntoIterator<Item = Bucket>>(
        &mut self,
        entries: &impl Entries,
        buckets: impl FnOnce() -> I,
        matches: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        match self.find_in_front(&matches) {
            None if self.len > FRONT => self.search(entries, buckets().into_iter(), matches),
            found => found,
        }
    }

    #[inline(never)]
    fn search(
        &mut self,
        entries: &impl Entries,
        buckets: impl Iterator<Item = Bucket>,
        matches: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let mut buckets = buckets.peekable();
        if self.len <= SHORT || buckets.peek().is_none() {
            return self.entries().skip(FRONT).find(|entry| matches(*entry));
        }
        self.index(entries);
        let oldest_of = |bucket| {
            let hash = hash(bucket);
            let mut siblings = self.follow(self.slots[self.slot_of(hash)].0, |link| link.sibling);
            siblings.find(|entry| self.links[entry + 1].hash == hash && matches(*entry))
        };
        let found = buckets.filter(|bucket| self.shapes[shape(*bucket)] != 0).filter_map(oldest_of);
        found.reduce(|a, b| std::cmp::min_by_key(a, b, |entry| entries.order(*entry)))
    }

    #[inline(always)]
    fn index(&mut self, entries: &impl Entries) {
        if self.len > self.slots.len() {
            self.forget_index();
            self.slots = vec![(END, END); (self.len + self.len / 2).next_power_of_two()];
        }
        self.elders.resize(self.links.len(), END);
        while let at @ 1.. = self.links[self.indexed_to as usize].next {
            let hash = hash(entries.bucket(at as usize - 1));
            (self.links[at as usize].hash, self.indexed_to) = (hash, at);
            self.shapes[hash as usize % 4] += 1;
            let slot = self.slot_of(hash);
            match &mut self.slots[slot] {
                ends @ (END, _) => *ends = (at, at),
                (_, last) => {
                    self.elders[at as usize] = *last;
                    self.links[std::mem::replace(last, at) as usize].sibling = at;
                }
            }
        }
    }

    #[cold]
    fn forget_index(&mut self) {
        while self.indexed_to != END {
            let link = &mut self.links[self.indexed_to as usize];
            let hash = std::mem::take(&mut link.hash);
            (link.sibling, self.indexed_to) = (END, link.previous);
            let slot = self.slot_of(hash);
            self.slots[slot] = (END, END);
        }
        self.shapes = [0; 4];
    }

    /// Every entry, from the oldest.
    pub fn entries(&self) -> impl Iterator<Item = usize> {
        self.follow(self.links.first().map_or(END, |ring| ring.next), |link| link.next)
    }

    #[inline(always)]
    fn follow(&self, mut at: u32, next: impl Fn(&Link) -> u32) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let entry = (at as usize).checked_sub(1)?;
            at = next(&self.links[at as usize]);
            Some(entry)
        })
    }
}
