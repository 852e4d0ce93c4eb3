//! Kinds, bounds and identities.

use nearwire_ipc::Kind;
use nearwire_testbed::app::Allocator;

use crate::rig::{MIB, Rig};

pub fn every_allocator_has_its_kind(rig: &mut Rig) {
    let (host, mut exports) = ([0u8; 100], 0);
    assert_eq!(rig.gpus.classify(host.as_ptr() as u64, 100).unwrap().kind(), Kind::Host);
    for allocator in rig.allocators() {
        let whole = rig.filled(allocator, 1, 72_000);
        let inner = rig.gpus.classify(whole.address() + 4097, 1000).unwrap();
        let kind = rig.kind_of(allocator);
        let exportable = allocator.is_exportable() || kind == Kind::Device;
        exports += u64::from(exportable);
        assert_eq!((whole.kind(), inner.kind()), (kind, kind));
        assert_eq!(inner.allocation(), whole.allocation(), "{allocator}");
        assert_eq!(inner.place(), Some(rig.place()), "{allocator}");
        assert_eq!(inner.is_exportable(), exportable, "{allocator}");
        assert_eq!(rig.gpus.export(&inner).is_ok(), allocator.is_exportable(), "{allocator}");
    }
    assert_eq!(rig.gpus.counts().exports, exports);
}

pub fn a_range_is_checked_against_its_allocation(rig: &mut Rig) {
    for allocator in rig.allocators() {
        let address = rig.app.alloc(allocator, 2 * MIB).unwrap();
        assert_eq!(
            rig.gpus.classify(address + 2 * MIB - 1, 1).unwrap().kind(),
            rig.kind_of(allocator)
        );
        for len in [2 * MIB, u64::MAX] {
            let too_long = rig.gpus.classify(address + 1, len);
            match allocator {
                Allocator::Pinned => assert_eq!(too_long.unwrap().kind(), Kind::Host),
                _ => assert!(too_long.unwrap_err().is_bad_buffer(), "{allocator}"),
            }
        }
        rig.app.free(address).unwrap();
    }
}

pub fn freed_memory_is_forgotten_and_its_id_never_returns(rig: &mut Rig) {
    for allocator in rig.allocators() {
        let old = rig.filled(allocator, 1, 2 * MIB);
        let exported = rig.gpus.export(&old).is_ok();
        rig.app.free(old.address()).unwrap();
        let stated = rig.gpus.classify_device(old.address(), 1);
        assert!(
            stated.as_ref().is_err_and(|error| error.is_bad_buffer()),
            "{allocator}: {stated:?}"
        );

        let new = rig.filled(allocator, 2, 2 * MIB);
        assert_ne!(new.allocation(), old.allocation(), "{allocator}");
        if exported {
            rig.gpus.export(&new).unwrap();
            [old, new].iter().for_each(|buffer| rig.gpus.release(buffer.address() + 5));
            assert_eq!(rig.gpus.counts().exports, 0, "{allocator}");
        }
        rig.tend(1.0);
        rig.app.free(new.address()).unwrap();
    }
}

pub fn the_library_allocates_and_pins(rig: &mut Rig) {
    let memory = rig.gpus.alloc(rig.place(), 1000).unwrap();
    let buffer = memory.buffer();
    assert_eq!(rig.gpus.export(&buffer).unwrap().0.len(), 1000);
    drop(memory);
    assert!(rig.gpus.classify_device(buffer.address(), 1).is_err());
    assert_eq!(rig.gpus.alloc(rig.place(), 1 << 44).unwrap_err().code(), Some(2));
    assert!(rig.gpus.place(rig.app.gpu_count()).is_err());

    let host = memmap2::MmapMut::map_anon(MIB as usize).unwrap();
    let kind = || rig.gpus.classify(host.as_ptr() as u64, MIB).unwrap().kind();
    // SAFETY: the mapping outlives the pin.
    let pin = unsafe { rig.gpus.pin(rig.place(), host.as_ptr() as u64, MIB) }.unwrap();
    assert_eq!(kind(), Kind::Pinned);
    drop(pin);
    assert_eq!(kind(), Kind::Host);
}

pub fn the_default_pool_can_be_made_exportable(rig: &mut Rig) {
    if !rig.app.supports(Allocator::ExportablePool) {
        return assert!(rig.gpus.make_pool_exportable(0).is_err());
    }
    let before = rig.filled(Allocator::Pool, 1, 72_000);
    rig.gpus.make_pool_exportable(0).unwrap();
    rig.gpus.make_pool_exportable(0).unwrap();
    rig.gpus.export(&rig.filled(Allocator::Pool, 1, 72_000)).unwrap();
    assert!(rig.gpus.export(&before).is_err());
}
