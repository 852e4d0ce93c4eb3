//! How a call comes in, and how it goes on to the MPI.
#![allow(unsafe_code, reason = "passes the application's arguments on")]

use crate::call::{Call, Entry, Role, SOURCE, TARGET};
use crate::failure::{Failure, Outcome};
use crate::layer::Layer;
use crate::relays::Kept;
use crate::symbols::{find, invoke, library_of};

/// What a function returns that only the layer defines. Only a weak reference can lead to it, as
/// mpi4py's do, and this is the code by which that knows a missing function.
const MISSING: i32 = 0xaaaa_aaaa_u32 as i32;

/// A call by its usual name. Another tool that defines that gets it, and calls the profiling name.
#[inline(always)]
pub fn from_above(call: &mut Call, below: impl FnOnce(&mut Call) -> i32) -> i32 {
    let entry = call.entry;
    match entry.tool.get(|| tool(entry)) {
        0 => below(call),
        // SAFETY: it is the same function, with the application's arguments.
        tool => unsafe { invoke(tool, &call.words) },
    }
}

fn tool(entry: &Entry) -> usize {
    let next = find(entry.name);
    if library_of(next) == library_of(find(&format!("P{}", entry.name))) { 0 } else { next }
}

/// Has `serve` take a call, if the layer is at work.
#[inline(always)]
pub fn enter(call: &mut Call, serve: impl FnOnce(&'static Layer, &mut Call) -> Outcome) -> i32 {
    match Layer::active() {
        Some(layer) => serve(layer, call).unwrap_or_else(|why| why.raise(layer, call)),
        None => call.pass_plainly(),
    }
}

impl Call {
    /// The MPI's own function, or zero.
    #[inline(always)]
    pub fn own(&self) -> usize {
        let entry = self.entry;
        entry.own.get(|| find(&format!("P{}", entry.name)))
    }

    fn narrow(&self) -> usize {
        let name = self.entry.name;
        self.entry.narrow.get(|| name.strip_suffix("_c").map_or(0, |it| find(&format!("P{it}"))))
    }

    /// Gives the call to the MPI. One with arrays of counts must go by [`Self::narrowed`] first.
    #[inline(always)]
    pub fn pass(&self, layer: &Layer) -> Outcome {
        match self.own() {
            0 => self.check_counts(layer).map(|()| self.pass_plainly()),
            // SAFETY: it is the same function, and whoever replaces an argument keeps it valid.
            own => Ok(unsafe { invoke(own, &self.words) }),
        }
    }

    /// mpi4py takes the layer's wide functions for the MPI's, so where that lacks them they go to
    /// the narrow ones. A count that fits is the same word, and a position has the same first half.
    #[inline(never)]
    pub fn pass_plainly(&self) -> i32 {
        let function = if self.own() != 0 { self.own() } else { self.narrow() };
        // SAFETY: as in `pass`.
        if function == 0 { MISSING } else { unsafe { invoke(function, &self.words) } }
    }

    #[inline(never)]
    fn check_counts(&self, layer: &Layer) -> Result<(), Failure> {
        let fits = |role| i32::try_from(self.count(role)).is_ok();
        let all_fit = [Role::SourceCount, Role::TargetCount, Role::Number].into_iter().all(fits);
        all_fit.then_some(()).ok_or_else(|| too_large(layer))
    }

    /// Precedes a function that gives a wide number, of which a narrow one writes the first half.
    pub fn clear_if_wide(&self, role: Role) {
        if self.entry.is_wide {
            self.answer(role, 0_isize);
        }
    }

    /// Whether it has arrays that are too wide for this MPI.
    pub fn needs_narrowing(&self) -> bool {
        (self.has(SOURCE.counts) || self.has(TARGET.counts)) && self.own() == 0
    }

    /// Replaces those, given the lengths of the source's and of the target's.
    pub fn narrowed(&mut self, layer: &Layer, lens: [usize; 2], kept: &mut Kept) -> Outcome<()> {
        for (side, len) in [SOURCE, TARGET].into_iter().zip(lens) {
            let has_wide_places = self.has(side.datatypes) && self.is_among_neighbours();
            for role in
                [side.counts, side.places].into_iter().take(2 - usize::from(has_wide_places))
            {
                if self.word(role) != 0 {
                    let narrow = |at| i32::try_from(self.element(role, at, true)?).ok();
                    let array: Option<Vec<_>> = (0..len).map(narrow).collect();
                    let array = array.ok_or_else(|| too_large(layer))?;
                    self.replace(role, array.as_ptr() as usize);
                    kept.arrays.push(array);
                }
            }
        }
        Ok(())
    }

    pub fn is_among_neighbours(&self) -> bool {
        self.entry.name.contains("eighbor")
    }
}

fn too_large(layer: &Layer) -> Failure {
    Failure::new(layer.abi.err_count, "a count is too large for this MPI, whose counts are ints")
}
