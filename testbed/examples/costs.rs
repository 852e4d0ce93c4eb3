//! Prints what the crate's operations cost on an NVIDIA GPU, alone and taking turns with a second
//! process: `cargo run --release -p nearwire-testbed --example costs`.
#![allow(unsafe_code, reason = "copies take raw addresses")]

use std::error::Error;
use std::fs::File;
use std::hint::black_box;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use memmap2::MmapRaw;
use nearwire_ipc::{After, Buffer, Copier, CopyOp, Handle, ImportOptions, Operand, Readiness};
use nearwire_testbed::app::{self, Allocator};

const MIB: u64 = 1 << 20;

/// The median time of `work` in microseconds.
fn median(mut work: impl FnMut()) -> f64 {
    let mut times = [0.0; 61].map(|_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64() * 1e6
    });
    times.sort_by(f64::total_cmp);
    times[30]
}

fn nanoseconds<T>(mut work: impl FnMut() -> T) -> f64 {
    median(|| (0..1000).for_each(|_| drop(black_box(work()))))
}

/// Runs `count` copies of `len` bytes between each pair of buffers, and waits for all.
fn copy(copier: &mut Copier, pairs: &[(Buffer, Buffer)], count: u64, len: u64) {
    for (to, from) in pairs {
        let place = to.place().or(from.place()).expect("one end is on the GPU");
        for at in (0..count).map(|index| index * len) {
            let op = CopyOp::new([to, from].map(|it| Operand::of(it, at)), len, place, 0);
            // SAFETY: the buffers are long enough and never freed.
            unsafe { copier.push(op) };
        }
    }
    copier.flush();
    while !copier.is_idle() {
        if let Some((_, outcome)) = copier.poll() {
            outcome.expect("a copy failed");
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let second = std::env::args().nth(1).is_some();
    let board = match second {
        true => File::from(std::io::stdin().as_fd().try_clone_to_owned()?),
        false => File::from(rustix::fs::memfd_create("board", rustix::fs::MemfdFlags::CLOEXEC)?),
    };
    board.set_len(4096)?;
    let page = MmapRaw::map_raw(&board)?;
    // SAFETY: the page is mapped and aligned, and both processes use this word only atomically.
    let turn = unsafe { AtomicU64::from_ptr(page.as_mut_ptr().cast()) };

    let app = app::cuda()?;
    let gpus = app.gpus();
    let alloc = |allocator, len| gpus.classify(app.alloc(allocator, len)?, len);
    let (a, b) = (alloc(Allocator::Device, 64 * MIB)?, alloc(Allocator::Device, 64 * MIB)?);
    let (up, down) = (alloc(Allocator::Pinned, 64 * MIB)?, alloc(Allocator::Pinned, 64 * MIB)?);
    let managed = alloc(Allocator::Managed, MIB)?;
    let mut bytes = vec![1u8; 64 << 20];
    let host = Buffer::host(bytes.as_mut_ptr() as u64, 64 * MIB);
    let mut copier = Copier::new(gpus.clone());
    let mut child = None;

    if !second {
        println!("{}, {}", app.name(), gpus.describe());
        println!("classify: {:.0} ns", nanoseconds(|| gpus.classify(a.address(), 8)));
        println!("classify host: {:.0} ns", nanoseconds(|| gpus.classify(host.address(), 8)));
        println!("export again: {:.0} ns", nanoseconds(|| gpus.export(&a)));
        let mut readiness = Readiness::new(gpus.clone());
        readiness.check(&a, After::BlockingCopies)?;
        let a = gpus.classify(a.address(), a.len())?;
        let marked = nanoseconds(|| readiness.check(&a, After::BlockingCopies));
        println!("readiness of a marked allocation: {marked:.0} ns");
        let stream = app.create_stream()?;
        println!(
            "readiness on an idle stream: {:.0} ns",
            nanoseconds(|| readiness.check(&a, After::Stream(stream)))
        );
        let start = Instant::now();
        copier.warm_up();
        println!("loading the copy kernel: {:.1?}", start.elapsed());
        for (name, pairs) in [
            ("device to device", &[(a, b)][..]),
            ("pinned to device", &[(a, up)]),
            ("device to pinned", &[(down, b)]),
            ("both at once", &[(a, up), (down, b)]),
            ("host to device", &[(a, host)]),
            ("device to host", &[(host, b)]),
        ] {
            print!("{name} (µs):");
            let sizes = [8, 4096, 65_536, MIB, 4 * MIB, 16 * MIB];
            let windows = sizes[..4].iter().map(|len| (64, *len));
            for (count, len) in sizes.iter().map(|len| (1, *len)).chain(windows) {
                print!(" {count}x{len}={:.1}", median(|| copy(&mut copier, pairs, count, len)));
            }
            println!();
        }
        let mut encoded = [0; Handle::MAX_BYTES];
        let len = gpus.export(&a)?.0.encode(&mut encoded);
        let text: String = encoded[..len].iter().map(|byte| format!("{byte:02x}")).collect();
        child = Some(Command::new(std::env::current_exe()?).arg(text).stdin(board).spawn()?);
    } else {
        let text = std::env::args().nth(1).unwrap_or_default();
        let pairs = (0..text.len() / 2).map(|at| u8::from_str_radix(&text[2 * at..][..2], 16));
        let handle = Handle::decode(&pairs.collect::<Result<Vec<_>, _>>()?)?;
        let (place, options) = (gpus.place(0)?, ImportOptions::default());
        let import = || gpus.import(1, &handle, place, &options, &mut |_| Poll::Pending);
        println!("import again: {:.0} ns", nanoseconds(import));
    }

    for (name, pair) in [
        ("device to device", (a, b)),
        ("pinned to device", (a, up)),
        ("device to pinned", (down, b)),
        ("pinned to managed", (managed, up)),
        ("managed to pinned", (down, managed)),
    ] {
        let mut line = format!("{name}, two processes in turn (µs):");
        for len in [1, 2, 7, 8, 4096, 24_577, 32_767, 32_768, MIB] {
            if pair.0 == managed || pair.1 == managed {
                // Keeps the pages on the GPU, as after a kernel.
                copy(&mut copier, &[(managed, a)], 1, MIB);
                app.touch(managed.address())?;
            }
            let round = median(|| {
                let start = Instant::now();
                // Relaxed: the word orders turns, and guards no memory.
                while turn.load(Ordering::Relaxed) % 2 != u64::from(second) {
                    assert!(
                        start.elapsed() < Duration::from_secs(20),
                        "the other process has gone"
                    );
                }
                copy(&mut copier, &[pair], 1, len);
                turn.fetch_add(1, Ordering::Relaxed);
            });
            line += &format!(" {len}={:.1}", round / 2.0);
        }
        if !second {
            println!("{line}");
        }
    }
    child.map(|mut child| child.wait()).transpose()?;
    Ok(())
}
