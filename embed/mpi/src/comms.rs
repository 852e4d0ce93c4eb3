//! Communicators, and the groups that stand behind those within this machine.
#![allow(unsafe_code, reason = "is told when a communicator is freed")]

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire::{Address, MAX_RANKS};
use nearwire_groups::{Group, Groups, Patience};
use rustc_hash::FxBuildHasher;

use crate::abi::SUCCESS;
use crate::handles::{Handles, never_copy};
use crate::layer::Layer;
use crate::symbols::{ask, mpi};

/// All ranks have come by then, so it only ends the wait for one that has failed.
const FORMING_TIME: Duration = Duration::from_secs(30);

static COMMS: Handles<Comm> = Handles::new();

#[derive(Debug)]
pub struct Comm {
    pub handle: usize,
    pub rank: usize,
    pub size: usize,
    /// That of the other side, if it is an intercommunicator.
    pub remote_size: Option<usize>,
    /// Set by the first collective. Those that the MPI makes for itself meanwhile get no group.
    has_tried: AtomicBool,
    group: OnceLock<Group>,
}

/// What a rank tells the others in order to form a group.
#[derive(Clone, Copy)]
#[repr(C)]
struct Card {
    machine: u64,
    key: u64,
    address: [u8; Address::MAX_BYTES],
}

extern "C" fn forget(_: usize, _: i32, handle: usize, _: usize) -> i32 {
    // SAFETY: the MPI is freeing it.
    unsafe { COMMS.remove(handle) };
    SUCCESS
}

/// Follows `MPI_Finalize`, so that no group outlives the GPU's driver.
pub fn forget_all() {
    while let Some(handle) = COMMS.any() {
        forget(0, 0, handle, 0);
    }
}

impl Comm {
    /// `None` for a handle that the MPI will refuse.
    #[inline(always)]
    pub fn get(layer: &Layer, handle: usize) -> Option<&'static Self> {
        COMMS.get(handle, || Self::describe(layer, handle), Self::watch)
    }

    fn describe(layer: &Layer, handle: usize) -> Option<Self> {
        let mut is_inter = 0;
        let is_valid = layer.abi.is_like(handle, layer.abi.comm_null)
            && mpi!(Comm_test_inter(handle, &raw mut is_inter)) == SUCCESS;
        is_valid.then(|| Self {
            handle,
            rank: ask!(Comm_rank(handle) -> i32) as usize,
            size: ask!(Comm_size(handle) -> i32) as usize,
            remote_size: (is_inter != 0).then(|| ask!(Comm_remote_size(handle) -> i32) as usize),
            has_tried: AtomicBool::new(false),
            group: OnceLock::new(),
        })
    }

    fn watch(&self) {
        static KEY: OnceLock<i32> = OnceLock::new();
        let key = KEY.get_or_init(|| {
            let mut key = 0;
            mpi!(Comm_create_keyval(never_copy as *const (), forget as *const (), &raw mut key, 0));
            key
        });
        mpi!(Comm_set_attr(self.handle, *key, self.handle));
    }

    /// All of its ranks must ask in the same collective, and all get the same answer.
    #[inline(always)]
    pub fn group(&self, layer: &Layer) -> Option<&Group> {
        self.group.get().or_else(|| self.first_group(layer))
    }

    #[inline(never)]
    fn first_group(&self, layer: &Layer) -> Option<&Group> {
        // Relaxed: the application orders its collectives on one communicator.
        let group = (!self.has_tried.swap(true, Relaxed)).then(|| self.form(layer))??;
        Some(self.group.get_or_init(|| group))
    }

    fn form(&self, layer: &Layer) -> Option<Group> {
        let is_pointless = self.size == 1 && !layer.has_gpu;
        if is_pointless
            || self.remote_size.is_some()
            || self.size > MAX_RANKS
            || !self.is_of_one_job(layer)
        {
            return None;
        }
        let (endpoint, key) = (&layer.endpoint, RandomState::new().hash_one(0));
        let mut own = Card { machine: machine(), key, address: [0; _] };
        let address = endpoint.address();
        own.address[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        let cards = self.gather(layer, own)?;
        if cards.iter().any(|card| card.machine != own.machine) {
            return None;
        }
        let connect = |card: &Card| endpoint.connect(&Address::from_bytes(&card.address)?);
        let peers: nearwire::Result<Vec<_>> = cards.iter().map(connect).collect();
        let peers = self.if_all_have(layer, peers.ok())?;
        let mut progress = || layer.progress();
        let patience = Patience::new(Some(FORMING_TIME)).asking(&mut progress);
        let group = endpoint.with_patience(patience).group_with_key(&peers, cards[0].key);
        self.if_all_have(layer, group.ok())
    }

    /// The ranks of another job may have no layer.
    fn is_of_one_job(&self, layer: &Layer) -> bool {
        let [own, world] = [self.handle, layer.abi.world].map(|it| ask!(Comm_group(it) -> usize));
        let common = ask!(Group_intersection(own, world) -> usize);
        let size = ask!(Group_size(common) -> i32) as usize;
        for mut group in [own, world, common] {
            mpi!(Group_free(&raw mut group));
        }
        size == self.size
    }

    /// Every rank's value, which must be plain numbers.
    pub fn gather<T: Copy>(&self, layer: &Layer, own: T) -> Option<Vec<T>> {
        let (mut all, len, byte) = (vec![own; self.size], size_of::<T>(), layer.abi.byte);
        let code =
            mpi!(Allgather(&raw const own, len, byte, all.as_mut_ptr(), len, byte, self.handle));
        (code == SUCCESS).then_some(all)
    }

    /// It is no allreduce, since Intel MPI aborts once some 450 communicators have made a short one.
    pub fn if_all_have<T>(&self, layer: &Layer, value: Option<T>) -> Option<T> {
        let all = self.gather(layer, u8::from(value.is_some()))?;
        value.filter(|_| !all.contains(&0))
    }

    /// How many neighbours this rank gives to, and takes from.
    pub fn degrees(&self, layer: &Layer) -> Option<[usize; 2]> {
        let (abi, topology) = (layer.abi, ask!(Topo_test(self.handle) -> i32));
        let mut degrees = [0; 2];
        if topology == abi.cartesian {
            degrees = [2 * ask!(Cartdim_get(self.handle) -> i32); 2];
        } else if topology == abi.graph {
            degrees = [ask!(Graph_neighbors_count(self.handle, self.rank) -> i32); 2];
        } else if topology == abi.distributed_graph {
            ask!(Dist_graph_neighbors_count(self.handle, &raw mut degrees[1], &raw mut degrees[0]) -> i32);
        } else {
            return None;
        }
        Some(degrees.map(|it| it as usize))
    }
}

/// Stands for this machine. Ranks that agree in it and still cannot connect find that out by trying.
fn machine() -> u64 {
    let read = |name| std::fs::read(format!("/proc/sys/kernel/{name}")).ok();
    FxBuildHasher.hash_one(["random/boot_id", "hostname"].map(read))
}
