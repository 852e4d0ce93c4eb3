//! A driver that fails.

use nearwire_testbed::sim::{Call, Live};

use super::*;

const LEN: u64 = 3 * 1001;

/// Takes the exporter's bytes to the importer's device, its host, and its device again.
fn transfer(
    exporter: &Process,
    importer: &Process,
    source: u64,
    sinks: [u64; 2],
) -> Result<(), Error> {
    let sink = importer.gpus.classify(sinks[0], LEN)?;
    let (place, mut host) = (sink.place().unwrap(), vec![0u8; LEN as usize]);
    let import = importer.import(exporter, &exporter.gpus.classify(source, LEN)?, place)?;
    let mut copier = Copier::new(importer.gpus.clone());
    wait_until_ready(&mut Readiness::new(importer.gpus.clone()), &sink)?;
    copier.warm_up();
    let host = host.as_mut_ptr() as u64;
    let on_host = |offset| Side::Host(host + offset);
    push(&mut copier, place, device(sinks[0]), device(import.address()), LEN, 3);
    finish(&mut copier, 3)?;
    push(&mut copier, place, on_host, device(sinks[0]), LEN, 3);
    finish(&mut copier, 3)?;
    push(&mut copier, place, device(sinks[1]), on_host, LEN, 3);
    finish(&mut copier, 3)
}

/// Returns whether a transfer has an `n`th call.
fn fail_one_call(allocator: Allocator, gpus: u8, failing: usize, n: u64, code: u32) -> bool {
    let processes = [(); 2].map(|()| start(SimDriver::builder().gpus(gpus)));
    let [exporter, importer] = &processes;
    exporter.sim.select(u32::from(gpus) - 1).unwrap();
    let source = match allocator {
        Allocator::Vmm => exporter.sim.alloc_pieces(4 * MIB, 2 * MIB).unwrap() + 2 * MIB - 100,
        _ => exporter.sim.alloc(allocator, LEN).unwrap(),
    };
    exporter.sim.write(source, &[7; LEN as usize]).unwrap();
    let sinks = [(); 2].map(|()| importer.sim.alloc(Allocator::Device, LEN).unwrap());
    importer.sim.write_plain(sinks[0], &[1; LEN as usize]).unwrap();

    processes[failing].sim.fail_nth(n, code);
    let upkeeps = processes.each_ref().map(|process| process.gpus.upkeep());
    let outcome = transfer(exporter, importer, source, sinks);
    drop(upkeeps);
    let failed = processes[failing].sim.failed_calls();
    let case = format!("{allocator}, {gpus} GPUs, call {n} of process {failing}: {failed:?}");
    match outcome {
        // A ruined context can no longer be read.
        Ok(()) => assert!(code == 700 || importer.holds(sinks[1], 7, LEN), "{case}"),
        Err(error) => {
            assert!(error.to_string().contains(&format!("code {code}")), "{case}: {error}")
        }
    }
    for process in &processes {
        assert_eq!(process.sim.live(), Live::default(), "{case}");
    }
    !failed.is_empty()
}

#[test]
fn whichever_call_fails_the_bytes_arrive_or_the_cause_is_named_and_nothing_leaks() {
    for allocator in Allocator::ALL.iter().copied().filter(|allocator| allocator.is_exportable()) {
        for (gpus, failing, code) in
            [(1, 0, 999), (1, 1, 999), (1, 1, 700), (2, 0, 999), (2, 1, 999), (2, 1, 2)]
        {
            let calls =
                (0..).take_while(|n| fail_one_call(allocator, gpus, failing, *n, code)).count();
            assert!(calls > [3, 50][failing], "only {calls} calls were tried");
        }
    }
}

#[test]
fn a_route_that_always_fails_costs_only_speed() {
    use Call::*;
    for call in [
        Pin,
        CopyList,
        CopyRows,
        LoadKernel,
        Launch,
        CreateEvent,
        QueryEvent,
        QueryStream,
        WriteWord,
        MakeCopiesBlock,
    ] {
        let [exporter, importer] = two();
        let source = exporter.filled(Allocator::Device, 7, LEN).address();
        let sinks = [0, 0].map(|byte| importer.filled(Allocator::Device, byte, LEN).address());
        importer.sim.fail_always(call, 801);
        if matches!(call, CreateEvent | QueryEvent) {
            // Copies this short would need no event otherwise.
            importer.sim.fail_always(WriteWord, 801);
        }
        transfer(&exporter, &importer, source, sinks).unwrap();
        assert!(importer.holds(sinks[1], 7, LEN), "{call:?}");
        assert!(importer.sim.failed_calls().contains(&call), "{call:?} was never made");
    }
}

#[test]
fn a_refused_export_is_remembered_for_its_allocation_only() {
    let process = start(SimDriver::builder());
    let [refused, other] = [1, 2].map(|byte| process.filled(Allocator::Device, byte, 100));
    process.sim.fail_once(Call::ExportLegacy, 304);
    for _ in 0..3 {
        assert_eq!(process.gpus.export(&refused).unwrap_err().code(), Some(304));
        process.gpus.export(&other).unwrap();
    }
    assert_eq!(process.sim.calls(Call::ExportLegacy), 2);
}

#[test]
fn a_range_of_too_many_pieces_is_refused() {
    let process = start(SimDriver::builder());
    let address = process.sim.alloc_pieces(500 * MIB, 2 * MIB).unwrap();
    let export = |len| process.gpus.export(&process.gpus.classify(address, len).unwrap());
    assert!(export(500 * MIB).unwrap_err().to_string().contains("250 VMM pieces"));
    assert_eq!(export(400 * MIB).unwrap().0.len(), 400 * MIB);
}

#[test]
fn copies_in_flight_come_back_when_the_context_is_lost() {
    let ends: [fn(&SimDriver); 2] = [|sim| sim.fail_sticky(719), SimDriver::shut_down];
    for end in ends {
        let [exporter, importer] = two();
        let sink = importer.filled(Allocator::Device, 0, 1000);
        let place = sink.place().unwrap();
        let import =
            importer.import(&exporter, &exporter.filled(Allocator::Vmm, 1, 1000), place).unwrap();
        let memory = importer.gpus.alloc(place, 1000).unwrap();
        let mut copier = Copier::new(importer.gpus.clone());
        push(&mut copier, place, device(sink.address()), device(import.address()), 1000, 100);
        copier.flush();
        end(&importer.sim);
        assert!(finish(&mut copier, 100).unwrap_err().is_sticky());
        drop((copier, import, memory));
        importer.gpus.close_imports();
        assert_eq!(importer.sim.live(), Live::default());
    }
}
