//! The parameter of the kernel in `scatter.ptx`.

use nearwire_layout::{End, Form, Layout};

/// The rows of the parameter's table, which a launch may not take past 4 KiB.
const ROWS: usize = 120;
/// The bytes of the parameter, and of that of the kernel's short twin, which holds any grid.
pub(super) const BYTES: [usize; 2] =
    [size_of::<Launch>(), size_of::<Launch>() - 32 * (ROWS - Layout::MAX_DIMENSIONS)];

#[repr(C)]
pub(super) struct Launch {
    pub flag: u64,
    pub number: u64,
    pub len: u64,
    /// The bytes that a thread moves at once.
    pub unit: u64,
    /// The destination, and the source.
    ends: [Head; 2],
    /// For each end, an axis's count and stride, or a piece's end and limit.
    table: [[[u64; 2]; 2]; ROWS],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Head {
    /// That of a grid's first byte, or of a list's lowest.
    address: u64,
    /// The bytes of the message that come before the launch.
    offset: u64,
    /// Zero for a list.
    item: u64,
    /// The axes, or the index of the last piece.
    count: u64,
}

impl Launch {
    /// The first `len` bytes of a copy, or as many as the table has the pieces for.
    pub fn new(ends: [End; 2], len: u64) -> Launch {
        let (heads, table) = (Default::default(), [[[0; 2]; 2]; ROWS]);
        let mut launch = Launch { flag: 0, number: 0, len, unit: 0, ends: heads, table };
        let mut alignment = 16;
        for (end, (address, cursor)) in ends.into_iter().enumerate() {
            let (offset, rows) =
                (cursor.offset(), launch.table.iter_mut().map(|row| &mut row[end]));
            alignment |= address | offset | cursor.shape().map_or(0, |shape| shape.alignment);
            launch.ends[end] = match cursor.shape().map(|shape| &shape.form) {
                None => Head { address, offset, item: 1, count: 0 },
                Some(Form::Strided { first, item, axes }) => {
                    rows.zip(axes).for_each(|(row, it)| *row = [it.count, it.stride as u64]);
                    Head { address: address + first, offset, item: *item, count: axes.len() as u64 }
                }
                Some(Form::Pieces(pieces)) => {
                    let rest = &pieces[pieces.partition_point(|it| it.end <= offset)..];
                    let last = rest.len().min(ROWS) - 1;
                    rows.zip(rest).for_each(|(row, it)| *row = [it.end, it.limit]);
                    launch.len = launch.len.min(rest[last].end - offset);
                    Head { address, offset, item: 0, count: last as u64 }
                }
            };
        }
        launch.unit = 1 << (alignment | launch.len).trailing_zeros();
        launch
    }

    /// Whether the short twin's parameter holds it.
    pub fn is_short(&self) -> bool {
        let rows = |end: &Head| end.count + u64::from(end.item == 0);
        self.ends.iter().all(|end| rows(end) <= Layout::MAX_DIMENSIONS as u64)
    }
}
