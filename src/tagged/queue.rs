//! A queue in which the oldest entry that matches is found quickly, however long it grows.
//!
//! Messages mostly meet their receives in order, so the oldest entry is tried first and nothing
//! is hashed. Only a search that misses it in a long queue indexes the entries that are new
//! since the last such search.

use rustc_hash::FxHashMap;
use slab::Slab;

/// Queues no longer than this are searched from end to end.
const SHORT: usize = 16;
const NONE: u32 = u32::MAX;

/// A matching space, then a source and a tag, each `None` for an entry that is not known by it.
pub(super) type Bucket = (u32, Option<usize>, Option<u64>);

pub(super) trait Entry {
    fn bucket(&self) -> Bucket;
    /// Lower for older entries.
    fn order(&self) -> u64;
}

#[derive(Debug)]
struct Node<T> {
    item: T,
    previous: u32,
    next: u32,
    /// The next entry of the same bucket, if this one is indexed.
    sibling: u32,
    indexed: bool,
}

/// Names an entry until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place(u32);

#[derive(Debug)]
pub(super) struct Queue<T> {
    nodes: Slab<Node<T>>,
    first: u32,
    last: u32,
    /// The oldest entry that is not indexed. No later one is either.
    unindexed: u32,
    /// The first and the last entry of each bucket.
    buckets: FxHashMap<Bucket, (u32, u32)>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::new(),
            first: NONE,
            last: NONE,
            unindexed: NONE,
            buckets: FxHashMap::default(),
        }
    }
}

impl<T: Entry> Queue<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }

    #[inline(always)]
    pub fn get(&self, place: Place) -> &T {
        &self.node(place.0).item
    }

    /// The entry must keep its bucket and its order.
    pub fn get_mut(&mut self, place: Place) -> &mut T {
        &mut self.node_mut(place.0).item
    }

    #[inline(always)]
    fn node(&self, at: u32) -> &Node<T> {
        &self.nodes[at as usize]
    }

    #[inline(always)]
    fn node_mut(&mut self, at: u32) -> &mut Node<T> {
        &mut self.nodes[at as usize]
    }

    /// Adds the newest entry.
    #[inline(always)]
    pub fn push(&mut self, item: T) -> Place {
        let at = self.link(item, self.last, NONE);
        if self.unindexed == NONE {
            self.unindexed = at;
        }
        Place(at)
    }

    /// Puts an entry back among its elders and its juniors.
    pub fn insert(&mut self, item: T) {
        let next = self.places().find(|place| self.get(*place).order() > item.order());
        let previous = next.map_or(self.last, |next| self.node(next.0).previous);
        self.link(item, previous, next.map_or(NONE, |next| next.0));
        self.buckets.clear();
        self.nodes.iter_mut().for_each(|(_, node)| (node.indexed, node.sibling) = (false, NONE));
        self.unindexed = self.first;
    }

    #[inline(always)]
    fn link(&mut self, item: T, previous: u32, next: u32) -> u32 {
        let at =
            self.nodes.insert(Node { item, previous, next, sibling: NONE, indexed: false }) as u32;
        self.join(previous, at, at, next);
        at
    }

    /// Makes `after` follow `previous`, and `before` precede `next`.
    #[inline(always)]
    fn join(&mut self, previous: u32, after: u32, before: u32, next: u32) {
        match previous {
            NONE => self.first = after,
            _ => self.node_mut(previous).next = after,
        }
        match next {
            NONE => self.last = before,
            _ => self.node_mut(next).previous = before,
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, Place(at): Place) -> T {
        let Node { item, previous, next, sibling, indexed } = self.nodes.remove(at as usize);
        self.join(previous, next, previous, next);
        if indexed {
            self.unindex(item.bucket(), at, sibling);
        } else if self.unindexed == at {
            self.unindexed = next;
        }
        item
    }

    fn unindex(&mut self, bucket: Bucket, at: u32, sibling: u32) {
        let std::collections::hash_map::Entry::Occupied(mut ends) = self.buckets.entry(bucket)
        else {
            return;
        };
        let (first, last) = ends.get_mut();
        if *first == at {
            *first = sibling;
            if sibling == NONE {
                ends.remove();
            }
            return;
        }
        let mut elder = *first;
        while self.nodes[elder as usize].sibling != at {
            elder = self.nodes[elder as usize].sibling;
        }
        self.nodes[elder as usize].sibling = sibling;
        if *last == at {
            *last = elder;
        }
    }

    /// The oldest entry that `matches`. Unless there are no `buckets`, every such entry is in them.
    #[inline(always)]
    pub fn find<I: IntoIterator<Item = Bucket>>(
        &mut self,
        buckets: impl FnOnce() -> I,
        matches: impl Fn(&T) -> bool,
    ) -> Option<Place> {
        if self.is_empty() {
            return None;
        }
        if matches(&self.node(self.first).item) {
            return Some(Place(self.first));
        }
        self.search(buckets().into_iter(), matches)
    }

    #[inline(never)]
    fn search(
        &mut self,
        buckets: impl Iterator<Item = Bucket>,
        matches: impl Fn(&T) -> bool,
    ) -> Option<Place> {
        let mut buckets = buckets.peekable();
        if self.nodes.len() <= SHORT || buckets.peek().is_none() {
            return self.places().skip(1).find(|place| matches(self.get(*place)));
        }
        self.index();
        let oldest_of = |bucket| {
            let first = self.buckets.get(&bucket)?.0;
            self.chain(first, |node| node.sibling).find(|place| matches(self.get(*place)))
        };
        buckets.filter_map(oldest_of).min_by_key(|place| self.get(*place).order())
    }

    fn index(&mut self) {
        while self.unindexed != NONE {
            let at = self.unindexed;
            let node = &mut self.nodes[at as usize];
            (node.indexed, self.unindexed) = (true, node.next);
            let (_, last) = self.buckets.entry(node.item.bucket()).or_insert((at, at));
            if *last != at {
                self.nodes[std::mem::replace(last, at) as usize].sibling = at;
            }
        }
    }

    /// Every entry, from the oldest.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.chain(self.first, |node| node.next)
    }

    fn chain(&self, first: u32, next: fn(&Node<T>) -> u32) -> impl Iterator<Item = Place> {
        let some = |at: u32| (at != NONE).then_some(Place(at));
        std::iter::successors(some(first), move |place| some(next(self.node(place.0))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An order, and a tag unless it takes any.
    type Item = (u64, Option<u64>);

    impl Entry for Item {
        fn bucket(&self) -> Bucket {
            (0, None, self.1)
        }
        fn order(&self) -> u64 {
            self.0
        }
    }

    proptest! {
        #[test]
        fn it_finds_what_a_plain_list_finds(steps in prop::collection::vec((0..10_u8, 0..12_u64, 0..3_u64), 0..400)) {
            let (mut queue, mut list) = (Queue::default(), Vec::<Item>::new());
            for (order, (action, tag, parity)) in (0..).zip(steps) {
                if action < 6 {
                    let item = (order, (tag != 0).then_some(tag));
                    queue.push(item);
                    list.push(item);
                    continue;
                }
                let matches = |item: &Item| item.1.is_none_or(|own| own == tag) && item.0 % 3 != parity;
                let found = queue.find(|| [(0, None, Some(tag)), (0, None, None)], matches).map(|at| queue.remove(at));
                let wanted = list.iter().position(matches);
                prop_assert_eq!(found, wanted.map(|at| list[at]));
                match found.zip(wanted) {
                    Some((item, _)) if action == 9 => queue.insert(item),
                    Some((_, at)) => drop(list.remove(at)),
                    None => {}
                }
            }
            prop_assert_eq!(queue.places().map(|at| *queue.get(at)).collect::<Vec<_>>(), list);
        }
    }
}
