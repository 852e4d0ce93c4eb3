//! A channel's kernel: the protocol, on the threads of a real block.
#![no_std]
#![feature(abi_ptx, asm_experimental_arch)]

#[allow(dead_code, unused_imports, reason = "the host uses the rest")]
#[path = "../../src/protocol/mod.rs"]
mod protocol;

use core::arch::asm;

use protocol::element::Vector;
use protocol::plan::{Header, flag, has};
use protocol::{Block, Fence, Launch, NOTES, PARAMETERS, THREADS};

const PARAMETER_WORDS: usize = PARAMETERS[cfg!(feature = "long") as usize];
/// About 50 µs.
const PATIENCE: u32 = 128;
/// The word of a header that has its flags.
const FLAGS: u32 = Header::WORDS - 1;

/// One that `BURSTS` reads the plan where the launch has put it. The other has the generic address
/// of a copy, which is quicker when threads read different words.
struct Thread<const BURSTS: bool> {
    words: u64,
    /// Its index in the team that makes a copy, and the size of that.
    team: (u32, u32),
}

/// Runs an instruction that gives one value. None is pure, so none is moved out of its loop.
macro_rules! ask {
    ($class:ident, $text:literal $(, $value:expr)*) => {{
        let answer;
        // SAFETY: it touches only memory that the plan names, for which the host vouches.
        unsafe { asm!($text, out($class) answer $(, in(reg64) $value)*) };
        answer
    }};
}

/// Runs one that gives none.
macro_rules! run {
    ($text:literal $(, $value:expr)*) => {
        // SAFETY: as for `ask`.
        unsafe { asm!($text $(, in(reg64) $value)*) }
    };
}

/// Calls `$body` with a load and a store of `$unit` bytes. A `match` would become a table in memory.
macro_rules! by_unit {
    ($unit:expr, $body:expr) => {
        if $unit & 16 != 0 {
            by_unit!(@ "v2.u64 {{{0}, {1}}}, [{2}];", "v2.u64 [{2}], {{{0}, {1}}};", $body)
        } else if $unit & 8 != 0 {
            by_unit!(@ "u64 {0}, [{2}]; // {1}", "u64 [{2}], {0}; // {1}", $body)
        } else if $unit & 4 != 0 {
            by_unit!(@ "u32 {0}, [{2}]; // {1}", "u32 [{2}], {0}; // {1}", $body)
        } else if $unit & 2 != 0 {
            by_unit!(@ "u16 {0}, [{2}]; // {1}", "u16 [{2}], {0}; // {1}", $body)
        } else {
            by_unit!(@ "u8 {0}, [{2}]; // {1}", "u8 [{2}], {0}; // {1}", $body)
        }
    };
    (@ $load:literal, $store:literal, $body:expr) => {
        $body(
            |from: u64| {
                let (low, high): (u64, u64);
                // SAFETY: as for `ask`.
                unsafe { asm!(concat!("ld.global.", $load), out(reg64) low, out(reg64) high, in(reg64) from) };
                (low, high)
            },
            |to: u64, (low, high): (u64, u64)| {
                // SAFETY: as for `ask`.
                unsafe { asm!(concat!("st.global.", $store), in(reg64) low, in(reg64) high, in(reg64) to) }
            },
        )
    };
}

/// Copies every `step`th unit from `at` on, with four loads in flight while there are so many.
#[inline(always)]
fn copy_adjacent(
    load: impl Fn(u64) -> (u64, u64),
    store: impl Fn(u64, (u64, u64)),
    [to, from]: [u64; 2],
    [mut at, step, len]: [u32; 3],
) {
    let (get, put) =
        (|at| load(from + u64::from(at)), |at, value| store(to + u64::from(at), value));
    while at + 3 * step < len {
        let values = (get(at), get(at + step), get(at + 2 * step), get(at + 3 * step));
        put(at, values.0);
        put(at + step, values.1);
        put(at + 2 * step, values.2);
        put(at + 3 * step, values.3);
        at += 4 * step;
    }
    while at < len {
        put(at, get(at));
        at += step;
    }
}

#[inline(always)]
fn call(load: impl Fn(u64) -> (u64, u64), from: u64) -> (u64, u64) {
    load(from)
}

#[inline(always)]
fn give(store: impl Fn(u64, (u64, u64)), to: u64, value: (u64, u64)) {
    store(to, value);
}

/// Cuts fewer than 16 bytes into aligned units, and gives the offset and the length of each.
#[inline(always)]
fn in_units(len: u32, mut each: impl FnMut(u32, u32)) {
    macro_rules! units {
        ($($unit:literal)*) => {$(
            if len & $unit != 0 {
                each(len & !(2 * $unit - 1), $unit);
            }
        )*};
    }
    units!(8 4 2 1);
}

#[inline(always)]
fn copy_one(load: impl Fn(u64) -> (u64, u64), store: impl Fn(u64, (u64, u64)), ends: [u64; 2]) {
    store(ends[0], load(ends[1]));
}

/// The compiler would copy the whole parameter for each thread.
#[inline(always)]
fn parameter(at: u32) -> u64 {
    ask!(
        reg64,
        "{{ .reg .b64 at; mov.u64 at, nearwire_channel_param_0; add.u64 at, at, {1}; ld.param.u64 {0}, [at]; }}",
        u64::from(8 * at)
    )
}

/// A word of the block's shared memory, which has its notes and then its copy of the plan.
#[inline(always)]
fn shared(at: usize) -> u64 {
    let start: u64 = ask!(reg64, "mov.u64 {}, nearwire_channel_shared;");
    start + 8 * at as u64
}

impl<const BURSTS: bool> Block for Thread<BURSTS> {
    fn block(&self) -> (u32, u32) {
        (ask!(reg32, "mov.u32 {}, %ctaid.x;"), ask!(reg32, "mov.u32 {}, %nctaid.x;"))
    }

    fn thread(&self) -> (u32, u32) {
        (ask!(reg32, "mov.u32 {}, %tid.x;"), THREADS)
    }

    /// The first thread of each warp does one.
    fn chores(&self, count: usize) -> impl Iterator<Item = usize> + use<BURSTS> {
        let (warp, lane) = (self.thread().0 as usize / 32, self.thread().0 % 32);
        (lane == 0 && warp < count).then_some(warp).into_iter()
    }

    fn any(&mut self, vote: bool) -> bool {
        let votes: u32 = ask!(
            reg32,
            "{{ .reg .pred yes; setp.ne.u64 yes, {1}, 0; barrier.red.popc.u32 {0}, 0, yes; }}",
            u64::from(vote)
        );
        votes != 0
    }

    fn sync(&mut self) {
        run!("barrier.sync 0;");
    }

    /// The compiler drops the code for the flags that are known here.
    #[inline(always)]
    fn header(&self, at: u32) -> u64 {
        let word = parameter(at);
        match (at == FLAGS, BURSTS) {
            (false, _) => word,
            (true, true) if cfg!(feature = "long") => {
                word & !flag::BELLS & !flag::FOLDS | flag::LAST
            }
            (true, true) => word & !flag::BELLS | flag::LAST,
            (true, false) => word & !flag::BURSTS,
        }
    }

    fn word(&self, at: u32) -> u64 {
        match BURSTS {
            true => parameter(Header::WORDS + at),
            false => ask!(reg64, "ld.u64 {}, [{}];", self.words + u64::from(8 * at)),
        }
    }

    fn note(&mut self, at: usize, value: u64) {
        run!("st.shared.u64 [{}], {};", shared(at), value);
    }

    fn noted(&self, at: usize) -> u64 {
        ask!(reg64, "ld.shared.u64 {}, [{}];", shared(at))
    }

    fn load(&mut self, address: u64) -> u64 {
        ask!(reg64, "ld.acquire.sys.global.u64 {}, [{}];", address)
    }

    fn peek(&mut self, address: u64) -> u64 {
        ask!(reg64, "ld.relaxed.gpu.global.u64 {}, [{}];", address)
    }

    #[inline(always)]
    fn load_vector(&mut self, address: u64, len: u32) -> Vector {
        if len == 16 {
            return by_unit!(16, |load, _| call(load, address)).into();
        }
        let (mut low, mut high) = (0, 0);
        in_units(
            len,
            #[inline(always)]
            |at, unit| {
                let (value, _) = by_unit!(unit, |load, _| call(load, address + u64::from(at)));
                let value = value << (8 * at % 64);
                (low, high) = if at < 8 { (low | value, high) } else { (low, high | value) };
            },
        );
        [low, high]
    }

    #[inline(always)]
    fn store_vector(&mut self, address: u64, len: u32, [low, high]: Vector) {
        let put = |unit: u32, at: u32, value| {
            by_unit!(unit, |_, store| give(store, address + u64::from(at), value))
        };
        if len == 16 {
            put(16, 0, (low, high));
        }
        in_units(len, |at, unit| {
            put(unit, at, ((if at < 8 { low } else { high }) >> (8 * at % 64), 0))
        });
    }

    fn opaque(&self, value: u32) -> u32 {
        ask!(reg32, "cvt.u32.u64 {}, {};", u64::from(value))
    }

    fn store(&mut self, address: u64, value: u64) {
        run!("st.relaxed.sys.global.u64 [{}], {};", address, value);
    }

    fn swap(&mut self, address: u64, value: u64) -> u64 {
        ask!(reg64, "atom.relaxed.gpu.global.exch.b64 {}, [{}], {};", address, value)
    }

    fn add(&mut self, address: u64, value: u64) -> u64 {
        ask!(reg64, "atom.relaxed.gpu.global.add.u64 {}, [{}], {};", address, value)
    }

    fn fence(&mut self, fence: Fence) {
        match fence {
            // A thread reaches a barrier only after its stores, which need the loaded values.
            Fence::Loads => {}
            Fence::Gpu => run!("fence.acq_rel.gpu;"),
            Fence::System => run!("fence.sc.sys;"),
        }
    }

    #[inline(always)]
    fn in_teams(&mut self, count: u32, copy: impl Fn(&mut Self, u32)) {
        let (shift, thread) = (THREADS.ilog2() - (count - 1).min(2), self.thread().0);
        self.team = (thread & ((1 << shift) - 1), 1 << shift);
        if thread >> shift < count {
            copy(self, thread >> shift);
        }
    }

    #[inline(always)]
    fn copy_units(&mut self, count: u32, unit: u32, ends: impl Fn(&Self, u32) -> [u64; 2]) {
        let mut at = self.team.0;
        while at < count {
            let ends = ends(self, at);
            by_unit!(unit, |load, store| copy_one(load, store, ends));
            at += self.team.1;
        }
    }

    #[inline(always)]
    fn copy(&mut self, ends @ [to, from]: [u64; 2], len: u32) {
        // A short copy takes the unit that leaves no tail, since that would be a second round trip.
        let alignment = (to | from) as u32 | 16 | if len <= self.team.1 { len } else { 0 };
        let (unit, thread) = (alignment & alignment.wrapping_neg(), self.team.0);
        let body = len & !(unit - 1);
        let range = [thread * unit, self.team.1 * unit, body];
        by_unit!(unit, |load, store| copy_adjacent(load, store, ends, range));
        self.copy_units(len - body, 1, |_, at| {
            [to + u64::from(body + at), from + u64::from(body + at)]
        });
    }
}

#[repr(C)]
pub struct Parameter([u64; PARAMETER_WORDS]);

/// # Safety
/// The parameter must be a plan, and the block must have `THREADS` threads.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn nearwire_channel(_: Parameter) {
    // SAFETY: it only declares memory of the block's own.
    unsafe {
        asm!(".shared .align 16 .b64 nearwire_channel_shared[{}];", const NOTES + PARAMETER_WORDS)
    };
    let mut launch = Launch::default();
    let mut first = Thread::<true> { words: 0, team: (0, 0) };
    while launch.burst(&mut first, PATIENCE) {}
    let (words, team) = (Header::body(&first, 0), first.thread());
    let (mut second, has_burst) = (Thread::<false> { words, team }, launch.ending().is_some());
    if !has_burst {
        if words == 0 || has(&second, flag::STAGE) {
            // A warp reads one word of a parameter at a time, so each takes every 16th.
            let at = team.0 % 32 * (THREADS / 32) + team.0 / 32;
            if at < Header::words(&second, 0) as u32 {
                second.note(NOTES + at as usize, parameter(Header::WORDS + at));
            }
            second.sync();
            second.words = ask!(reg64, "cvta.shared.u64 {}, {};", shared(NOTES));
        }
        while launch.ending().is_none() {
            launch.step(&mut second, PATIENCE);
        }
    }
    first.team = team;
    launch.fold(&mut first);
    if has_burst { launch.end(&mut first) } else { launch.end(&mut second) }
}
