//! Shared bytes that loom watches.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use rustc_hash::FxHashMap;

use super::machine::{self, Machine};
use super::mutant;
use crate::layout::SLOT;
use crate::{Layout, Memory};

/// A [`Memory`] for models, zeroed at first. Clones and slices view the same bytes.
///
/// Atomic words and plain bytes overlay, so a load finds whatever payload was last written
/// there, and a plain access that races with any other fails the model.
///
/// It differs from mapped pages in that:
/// - races between plain accesses are judged by 64-byte line, not by byte;
/// - only the first word of a line can be used atomically after it was used plainly;
/// - a store is a swap, since loom would otherwise let it fall inside another thread's
///   read-modify-write. So it does not end a release sequence.
#[derive(Clone)]
pub struct Region {
    storage: Rc<Storage>,
    start: usize,
    len: usize,
}

struct Storage {
    /// The values of the words that have no atomic, if they have been accessed.
    plain: RefCell<FxHashMap<usize, u64>>,
    words: Stock<Word>,
    lines: Stock<UnsafeCell<()>>,
}

/// Loom's objects must be made before threads share them, and each one slows every execution.
/// So a few are made ahead, and get their addresses on first use.
struct Stock<T> {
    items: Vec<T>,
    addresses: RefCell<Vec<usize>>,
}

impl<T: Default> Stock<T> {
    fn new(count: usize) -> Self {
        Self { items: (0..count).map(|_| T::default()).collect(), addresses: RefCell::default() }
    }

    fn find(&self, address: usize) -> Option<&T> {
        self.addresses.borrow().iter().position(|it| *it == address).map(|at| &self.items[at])
    }

    fn get(&self, address: usize) -> &T {
        self.find(address).unwrap_or_else(|| {
            let mut addresses = self.addresses.borrow_mut();
            let item = self.items.get(addresses.len());
            addresses.push(address);
            item.expect("too much of a region is in use; make it with `Region::sparse`")
        })
    }
}

#[derive(Default)]
struct Word {
    /// A thread that loom has paused at an atomic access holds a borrow.
    atomic: RefCell<AtomicU64>,
    /// The processors that have loaded it since it was written, and the one that did so last.
    loaders: Cell<u8>,
    last_loader: Cell<usize>,
}

/// The newest value. To loom's scheduler this is a write, but it stores and orders nothing.
fn touch(atomic: &AtomicU64) -> u64 {
    // Relaxed: no model's word has this value, so the exchange fails.
    atomic.compare_exchange(u64::MAX, u64::MAX, Relaxed, Relaxed).unwrap_or_else(|found| found)
}

impl Word {
    fn load(&self, order: Ordering) -> u64 {
        let machine = Machine::current();
        let here = machine.here();
        touch(&machine.processors[here].loads);
        let value = self.atomic.borrow().load(order);
        self.loaders.set(self.loaders.get() | 1 << here);
        self.last_loader.set(here);
        value
    }

    /// Loom tries a write before only the last access to its word. In "load, then exchange" that
    /// is the writer's own load, and another thread's earlier load would never get to see the
    /// write. This shows loom those conflicts.
    fn before_write(&self) {
        let machine = Machine::current();
        let hidden = self.loaders.take() & !(1 << machine.here() | 1 << self.last_loader.get());
        for (index, processor) in machine.processors.iter().enumerate() {
            if hidden & 1 << index != 0 {
                touch(&processor.loads);
            }
        }
    }
}

impl Region {
    /// `len` bytes, all of which may be used.
    pub fn new(len: usize) -> Self {
        Self::sparse(len, len.div_ceil(8), len.div_ceil(SLOT))
    }

    /// `len` bytes, of which `words` words are used atomically or begin a line, and `lines`
    /// lines are used plainly. The fewer, the faster a model runs.
    pub fn sparse(len: usize, words: usize, lines: usize) -> Self {
        let (words, lines) = (Stock::new(words), Stock::new(lines));
        Self {
            storage: Rc::new(Storage { plain: RefCell::default(), words, lines }),
            start: 0,
            len,
        }
    }

    /// An inbox, usually of [`Layout::tiny`].
    pub fn inbox(layout: &Layout) -> Self {
        let lines = layout.staging().len() / SLOT + layout.lanes * layout.slots;
        // The doorbell and the notice, then the control words of each lane.
        Self::sparse(layout.bytes(), 6 + layout.lanes * 6 + lines, lines)
    }

    /// What the kernel would find in a word.
    pub(super) fn newest(&self, at: usize) -> u64 {
        touch(&self.word(at).atomic.borrow())
    }

    fn span(&self, at: usize, len: usize) -> Range<usize> {
        assert!(len <= self.len && at <= self.len - len, "access outside a view");
        self.start + at..self.start + at + len
    }

    fn word(&self, at: usize) -> &Word {
        let address = self.span(at, 8).start;
        assert!(address.is_multiple_of(8), "misaligned word");
        let plain = self.storage.plain.borrow().contains_key(&address);
        assert!(!plain, "only the first word of a line can be plain and then atomic");
        self.storage.words.get(address)
    }

    fn modify<T>(&self, at: usize, change: impl FnOnce(&AtomicU64) -> T) -> T {
        machine::step();
        let word = self.word(at);
        word.before_write();
        change(&word.atomic.borrow())
    }

    /// Passes each word that overlaps a span to `visit`, with its atomic if it has one, the bytes
    /// of it that are in the span, and where in the span those begin.
    fn each_word(
        &self,
        span: &Range<usize>,
        mut visit: impl FnMut(Place<'_>, Range<usize>, usize),
    ) {
        let Storage { plain, words, .. } = &*self.storage;
        for address in (span.start & !7..span.end).step_by(8).filter(|_| !span.is_empty()) {
            let (from, to) = (span.start.max(address), span.end.min(address + 8));
            let (part, at) = (from - address..to - address, from - span.start);
            let first = address.is_multiple_of(SLOT).then(|| words.get(address));
            match first.or_else(|| words.find(address)) {
                Some(word) => visit(Place::Atomic(&word.atomic), part, at),
                None => {
                    visit(Place::Plain(plain.borrow_mut().entry(address).or_default()), part, at)
                }
            }
        }
    }

    fn lines(&self, span: &Range<usize>) -> impl Iterator<Item = &UnsafeCell<()>> {
        let lines = if span.is_empty() { 0..0 } else { span.start / SLOT..span.end.div_ceil(SLOT) };
        lines.map(|line| self.storage.lines.get(line))
    }
}

enum Place<'a> {
    Atomic(&'a RefCell<AtomicU64>),
    Plain(&'a mut u64),
}

impl Memory for Region {
    fn len(&self) -> usize {
        self.len
    }
    fn slice(&self, at: usize, len: usize) -> Self {
        Self { storage: Rc::clone(&self.storage), start: self.span(at, len).start, len }
    }
    #[track_caller]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(mutant::access(order))
    }
    #[track_caller]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.swap(at, value, order);
    }
    #[track_caller]
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        let order = mutant::access(order);
        self.modify(at, |word| word.swap(value, order))
    }
    #[track_caller]
    fn fetch_or(&self, at: usize, bits: u64, order: Ordering) -> u64 {
        let order = mutant::access(order);
        self.modify(at, |word| word.fetch_or(bits, order))
    }
    #[track_caller]
    fn fetch_and(&self, at: usize, bits: u64, order: Ordering) -> u64 {
        let order = mutant::access(order);
        self.modify(at, |word| word.fetch_and(bits, order))
    }
    #[track_caller]
    fn compare_exchange(
        &self,
        at: usize,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        let (success, failure) = (mutant::access(success), mutant::access(failure));
        self.modify(at, |word| word.compare_exchange(old, new, success, failure))
    }
    #[allow(unsafe_code, reason = "loom's plain read of an atomic is an unsafe function")]
    fn read(&self, at: usize, out: &mut [u8]) {
        let span = self.span(at, out.len());
        self.lines(&span).for_each(|line| line.with(|_| ()));
        self.each_word(&span, |place, part, at| {
            let value = match place {
                // SAFETY: it touches only loom's records, and panics if it races with a store.
                Place::Atomic(atomic) => unsafe { atomic.borrow().unsync_load() },
                Place::Plain(value) => *value,
            };
            out[at..at + part.len()].copy_from_slice(&value.to_ne_bytes()[part]);
        });
    }
    fn write(&self, at: usize, bytes: &[u8]) {
        let span = self.span(at, bytes.len());
        if !span.is_empty() {
            machine::step();
        }
        self.lines(&span).for_each(|line| line.with_mut(|_| ()));
        self.each_word(&span, |place, part, at| {
            let patch = |value: &mut u64| {
                bytemuck::bytes_of_mut(value)[part.clone()]
                    .copy_from_slice(&bytes[at..at + part.len()]);
            };
            match place {
                Place::Atomic(atomic) => atomic
                    .try_borrow_mut()
                    .expect("Causality violation: a plain write races with an atomic access")
                    .with_mut(patch),
                Place::Plain(value) => patch(value),
            }
        });
    }
    #[track_caller]
    fn fence(order: Ordering) {
        if let Some(order) = mutant::fence(order) {
            loom::sync::atomic::fence(order);
        }
    }
    #[track_caller]
    fn light_fence() {
        if !mutant::removes_light_fence() {
            machine::light_fence();
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.span(0, self.len)).finish()
    }
}
