//! A [`Chain`] that owns its entries.

use std::collections::BTreeMap;

use slab::Slab;

use super::chain::{Bucket, Chain, Entries};

pub(super) trait Entry {
    fn bucket(&self) -> Bucket;
    /// Lower for older entries.
    fn order(&self) -> u64;
}

impl<T: Entry> Entries for Slab<T> {
    #[inline(always)]
    fn bucket(&self, entry: usize) -> Bucket {
        self[entry].bucket()
    }

    fn order(&self, entry: usize) -> u64 {
        self[entry].order()
    }
}

/// Names an entry until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place(usize);

#[derive(Debug)]
pub(super) struct Queue<T> {
    items: Slab<T>,
    chain: Chain,
    /// The entries that were put back, by their order.
    returned: BTreeMap<u64, usize>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: Slab::new(), chain: Chain::default(), returned: BTreeMap::new() }
    }
}

impl<T: Entry> Queue<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.chain.is_empty()
    }

    #[inline(always)]
    pub fn get(&self, place: Place) -> &T {
        &self.items[place.0]
    }

    /// The entry must keep its bucket and its order.
    pub fn get_mut(&mut self, place: Place) -> &mut T {
        &mut self.items[place.0]
    }

    /// Adds the newest entry.
    #[inline(always)]
    pub fn push(&mut self, item: T) {
        self.chain.push(self.items.insert(item));
    }

    /// Puts an entry back among its elders and its juniors.
    pub fn insert(&mut self, item: T) {
        let elder = self.returned.range(..item.order()).next_back().map(|it| *it.1);
        let junior = self.returned.range(item.order()..).next().map(|it| *it.1);
        let (order, at) = (item.order(), self.items.insert(item));
        self.returned.insert(order, at);
        self.chain.insert(at, [elder, junior], &self.items);
    }

    #[inline(always)]
    pub fn remove(&mut self, Place(at): Place) -> T {
        self.chain.remove(at);
        if !self.returned.is_empty() {
            self.returned.remove(&self.items[at].order());
        }
        self.items.remove(at)
    }

    /// See [`Chain::find`].
    #[inline(always)]
    pub fn find<I: IntoIterator<Item = Bucket>>(
        &mut self,
        buckets: impl FnOnce() -> I,
        matches: impl Fn(&T) -> bool,
    ) -> Option<Place> {
        self.chain.find(&self.items, buckets, |at| matches(&self.items[at])).map(Place)
    }

    pub fn front(&self) -> Option<&T> {
        self.places().next().map(|place| self.get(place))
    }

    /// Every entry, from the oldest.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.chain.entries().map(Place)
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
