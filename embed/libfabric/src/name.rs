//! What `fi_getname` gives: an endpoint's address, and where it is.

use std::fs;
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use nearwire::Address;

use crate::abi::*;
use crate::failure::Failure;

const ADDRESS_BYTES: usize = 48;
const _: () = assert!(size_of::<Name>() <= FI_NAME_MAX);

const OTHER_MACHINE: Failure = Failure::new(
    FI_EHOSTUNREACH,
    "a peer is on another machine, and the libfabric provider works within one; for a job that \
     spans machines use the Open MPI BTL: nearwire mpi --via btl -- mpirun ...",
);
const OTHER_NETWORK: Failure = Failure::new(
    FI_EHOSTUNREACH,
    "a peer in another network namespace cannot be reached; set NEARWIRE_DIR to a folder that \
     both see, or use the Open MPI BTL: nearwire mpi --via btl -- mpirun ...",
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Name {
    address: [u8; ADDRESS_BYTES],
    site: Site,
}

/// Where a process is. Zero stands for what could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    /// The last half of the kernel's boot id.
    machine: u64,
    /// The inode of its network namespace.
    network: u64,
}

impl Site {
    pub fn here() -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            machine: u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0) as u64,
            network: fs::metadata("/proc/self/ns/net").map_or(0, |it| it.ino()),
        }
    }
}

fn differ(ours: u64, theirs: u64) -> bool {
    ours != theirs && ours != 0 && theirs != 0
}

impl Name {
    pub fn new(address: &Address, site: Site) -> Self {
        let mut name = Self { address: [0; ADDRESS_BYTES], site };
        name.address[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        name
    }

    pub fn address(&self) -> nearwire::Result<Address> {
        Address::from_bytes(&self.address)
    }

    /// Refuses what no connection could reach. It makes none, so that large jobs start quickly.
    pub fn check(&self, here: Site) -> Result<(), Failure> {
        self.address()?;
        match differ(here.machine, self.site.machine) {
            true => Err(OTHER_MACHINE.announced()),
            false => Ok(()),
        }
    }

    /// From another network namespace, a living peer looks like one that has exited.
    pub fn explain(&self, here: Site, failure: Failure) -> Failure {
        match failure.code == FI_ECONNRESET && differ(here.network, self.site.network) {
            true => OTHER_NETWORK.announced(),
            false => failure,
        }
    }
}
