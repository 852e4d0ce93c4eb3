//! Keeps the tables of `docs/ladder.md` true.

use nearwire::Rung;

use crate::buf::Mem;
use crate::rig::Gpu;
use crate::rules::{Rules, default_value};

const PAGE: &str = include_str!("../../docs/ladder.md");

/// The rows of the table whose first cell is `corner`, with its heading first.
fn table(corner: &str) -> Vec<Vec<&'static str>> {
    let lines = PAGE.lines().skip_while(|line| !line.starts_with(&format!("| {corner} |")));
    let rows = lines.take_while(|line| line.starts_with('|')).filter(|it| !it.starts_with("|--"));
    let cells = |row: &'static str| row.trim_matches('|').split('|');
    rows.map(|row| cells(row).map(|cell| cell.trim().trim_matches('`')).collect()).collect()
}

fn group(mem: Mem) -> &'static str {
    match mem {
        Mem::Host | Mem::Heap => "host",
        Mem::Pinned => "pinned",
        Mem::Device | Mem::ExportablePool | Mem::Vmm | Mem::Pieces => "exportable",
        Mem::Managed | Mem::Pool | Mem::PrivateVmm | Mem::HostVmm => "unexportable",
    }
}

fn the_table_of_kinds_gives_the_rungs_of_real_messages(gpu: Gpu) {
    let table = table("source");
    gpu.ranks(2, |rig| {
        let settings = [("kernel_copy_min", "128KiB"), ("gpu_bounce_min", "128KiB")];
        let (mut endpoint, rules) = (rig.open(&settings), Rules::new(rig, &settings));
        let lens = [8, rules.eager + 1, rules.bounce_min];
        let bufs = Mem::ALL.map(|mem| rig.alloc(mem, lens[2]));
        for (seed, (source, target)) in (0..).zip(Mem::pairs()) {
            let names = |cell: &str, mem| cell.split(", ").any(|name| name == group(mem));
            let row = table.iter().find(|row| names(row[0], source) && names(row[1], target));
            let row = row.unwrap_or_else(|| panic!("no row for {source:?} to {target:?}"));
            for (len, cell) in lens.into_iter().zip(&row[2..5]) {
                let part = bufs[[source, target][rig.rank] as usize].part(0, len);
                let rung = rig.pass(&mut endpoint, part, seed).rung();
                let forbidden = *cell == Rung::KernelCopy.name()
                    && rules.message(source, target, len) == Rung::Staged;
                let wanted = if forbidden { Rung::Staged.name() } else { cell };
                assert_eq!(rung.name(), wanted, "{source:?} to {target:?}, {len} bytes");
            }
        }
    });
}

#[test]
fn the_page_lists_the_rungs_in_order() {
    let listed: Vec<_> = table("rung")[1..].iter().map(|row| row[0]).collect();
    assert_eq!(listed, Rung::ALL.iter().map(|rung| rung.name()).collect::<Vec<_>>());
}

#[test]
fn the_page_gives_the_default_limits() {
    let rows = &table("setting")[1..];
    assert_eq!(rows.len(), 4);
    for row in rows {
        assert_eq!(row[1], default_value(row[0].strip_prefix("NEARWIRE_").unwrap()), "{}", row[0]);
    }
}

on_both_drivers!(the_table_of_kinds_gives_the_rungs_of_real_messages);
