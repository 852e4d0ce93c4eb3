//! Which rung a message must take, written from the manual and not from the ladder's code.
#![allow(unsafe_code, reason = "tries a kernel copy without the library")]

use nearwire::{Endpoint, Rung, Setting, from, to};

use crate::buf::Mem;
use crate::rig::{Rig, Settings};
use crate::support::{EAGER_LIMIT, KERNEL_COPY_MIN};

/// Limits so low that small messages reach every rung.
pub const LOW_LIMITS: [(&str, &str); 4] = [
    ("eager_limit", "4KiB"),
    ("kernel_copy_min", "8KiB"),
    ("gpu_bounce_min", "20KiB"),
    ("gpu_ipc_limit", "100KiB"),
];

/// With managed memory at either end, `gpu-bounce` starts here at the latest.
pub const EARLY_BOUNCE_MIN: usize = 256 << 10;

/// One buffer of a transfer.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    pub mem: Mem,
    /// The mean length of its runs.
    pub run: usize,
    /// Whether a peer can be told its layout.
    pub travels: bool,
}

impl Side {
    fn contiguous(mem: Mem) -> Self {
        Self { mem, run: usize::MAX, travels: true }
    }
}

#[derive(Debug)]
pub struct Rules {
    pub inline: usize,
    pub eager: usize,
    pub kernel_copy_min: usize,
    pub bounce_min: usize,
    pub ipc_limit: usize,
    off: Vec<Rung>,
    one_process: bool,
    takes_turns: bool,
}

impl Rules {
    /// The rules between the processes of a cast, or within its only one.
    pub fn new(rig: &Rig, settings: Settings) -> Self {
        let value = |name: &str| {
            let chosen = settings.iter().rfind(|(key, _)| *key == name).map(|(_, value)| *value);
            chosen
                .or((name == "kernel_copy_min").then_some(KERNEL_COPY_MIN))
                .or((name == "eager_limit").then_some(EAGER_LIMIT))
                .unwrap_or_else(|| default_value(name))
        };
        let is_off = |rung: &Rung| value("rungs").split(',').any(|it| it == format!("-{rung}"));
        let mut off: Vec<_> = Rung::ALL.iter().copied().filter(is_off).collect();
        off.extend((!kernel_copy_is_allowed(rig)).then_some(Rung::KernelCopy));
        Self {
            inline: longest_inline(),
            eager: bytes(value("eager_limit")),
            kernel_copy_min: bytes(value("kernel_copy_min")),
            bounce_min: bytes(value("gpu_bounce_min")),
            ipc_limit: bytes(value("gpu_ipc_limit")),
            off,
            one_process: rig.size == 1,
            takes_turns: rig.takes_turns(),
        }
    }

    /// The lengths on both sides of every limit.
    pub fn edges(&self) -> Vec<usize> {
        let last_below = [
            self.inline,
            self.eager,
            self.kernel_copy_min - 1,
            self.bounce_min - 1,
            self.ipc_limit,
        ];
        let finite = last_below.into_iter().filter(|len| *len != usize::MAX);
        finite.flat_map(|len| [len, len + 1]).collect()
    }

    /// The rung of a tagged message.
    pub fn message(&self, source: Mem, target: Mem, len: usize) -> Rung {
        self.message_between([source, target].map(Side::contiguous), len, len)
    }

    /// The same for any layouts, where the target has `room`.
    pub fn message_between(&self, sides @ [source, _]: [Side; 2], len: usize, room: usize) -> Rung {
        let by_heap =
            source.mem == Mem::Heap && source.run >= 256 && !self.off.contains(&Rung::SharedHeap);
        if len != 0 && (!source.mem.is_host() || len > self.eager || by_heap && len > 16 << 10) {
            self.transfer_between(sides, len.min(room))
        } else if len <= self.inline && !self.off.contains(&Rung::Inline) {
            Rung::Inline
        } else {
            Rung::Staged
        }
    }

    /// The rung of a put, a get, or a message that waited for its receive.
    pub fn transfer(&self, source: Mem, target: Mem, len: usize) -> Rung {
        self.transfer_between([source, target].map(Side::contiguous), len)
    }

    /// The same for a source and a target with any layouts.
    pub fn transfer_between(&self, sides: [Side; 2], len: usize) -> Rung {
        let plain = |it: Side| it.mem == Mem::Heap || it.mem == Mem::Pinned && it.run != usize::MAX;
        let (on, ends) = (
            |rung| !self.off.contains(&rung),
            sides.map(|it| if plain(it) { Mem::Host } else { it.mem }),
        );
        let run = sides[0].run.min(sides[1].run);
        let opens = |is: fn(Mem) -> bool| sides.iter().any(|it| is(it.mem) && it.travels);
        let handles = on(Rung::GpuIpc) && !self.one_process && len <= self.ipc_limit;
        let on_host = ends.iter().filter(|mem| mem.is_host()).count();
        let exportable = opens(Mem::is_exportable);
        let packs = run != usize::MAX && on_host == 1 && ends.contains(&Mem::Host);
        let is_early = ends.contains(&Mem::Managed) || !self.takes_turns;
        let long = len >= self.bounce_min || is_early && len >= EARLY_BOUNCE_MIN;
        if self.one_process && on(Rung::Local) && !packs && sides.iter().all(|it| it.travels) {
            Rung::Local
        } else if on_host == 2
            && opens(|mem| mem == Mem::Heap)
            && run >= 256
            && on(Rung::SharedHeap)
        {
            Rung::SharedHeap
        } else if on_host == 2
            && len >= self.kernel_copy_min
            && run >= 16 << 10
            && opens(|_| true)
            && on(Rung::KernelCopy)
        {
            Rung::KernelCopy
        } else if handles && exportable && !ends.contains(&Mem::Host) {
            Rung::GpuIpc
        } else if handles && on_host == 0 && long && on(Rung::GpuBounce) {
            Rung::GpuBounce
        } else {
            Rung::Staged
        }
    }
}

pub fn default_value(name: &str) -> &'static str {
    let name = format!("NEARWIRE_{}", name.to_uppercase());
    Setting::all().iter().find(|setting| setting.name() == name).unwrap().default_value()
}

fn bytes(text: &str) -> usize {
    let units = [("KiB", 10), ("MiB", 20), ("GiB", 30), ("", 0)];
    let scaled = |(unit, shift)| Some(text.strip_suffix(unit)?.parse::<usize>().ok()? << shift);
    if text == "unlimited" { usize::MAX } else { units.into_iter().find_map(scaled).unwrap() }
}

/// No setting gives this limit, so it is found with host messages.
fn longest_inline() -> usize {
    let mut endpoint = Endpoint::open().unwrap();
    let lens: Vec<usize> = (1..4096).collect();
    lens.partition_point(|len| {
        endpoint.send(&vec![0_u8; *len], to(0)).unwrap();
        endpoint.recv_vec::<u8>(from(0)).unwrap().1.rung() == Rung::Inline
    })
}

/// Whether this machine lets the ranks read each other's memory.
fn kernel_copy_is_allowed(rig: &Rig) -> bool {
    static MARK: u8 = 1;
    let peer = (rig.rank + 1) % rig.size;
    let address: usize = rig.gather(&(&raw const MARK as usize).to_string())[peer].parse().unwrap();
    let mut byte = 0_u8;
    let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: address as _, iov_len: 1 };
    let pid = rig.pid_of(peer).as_raw_nonzero().get();
    // SAFETY: it writes at most the one local byte.
    let read = unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) };
    rig.meet();
    read == 1
}
