//! An endpoint's peers, by their addresses.

use std::ffi::c_int;

use nearwire::{Endpoint, Match, from, from_any};

use crate::abi::*;
use crate::failure::Failure;
use crate::name::Name;
use crate::shared::Shared;

const UNCONNECTED: usize = usize::MAX;

#[derive(Debug)]
pub struct Peers {
    vector: Option<usize>,
    /// nearwire's number for each address that has been used.
    numbers: Vec<usize>,
    enabled: bool,
    /// Whether receives heed their source.
    directed: bool,
}

impl Peers {
    pub fn new(directed: bool) -> Self {
        Self { vector: None, numbers: Vec::new(), enabled: false, directed }
    }

    pub fn bind(&mut self, vector: usize) -> Result<(), c_int> {
        self.vector.is_none().then(|| self.vector = Some(vector)).ok_or(FI_EINVAL)
    }

    pub fn is_bound_to(&self, vector: usize) -> bool {
        self.vector == Some(vector)
    }

    pub fn enable(&mut self) -> Result<(), c_int> {
        self.vector.map(|_| self.enabled = true).ok_or(FI_ENOAV)
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// nearwire's number for an address. The first use connects.
    #[inline(always)]
    pub fn get(
        &mut self,
        endpoint: &mut Endpoint,
        shared: &Shared,
        address: u64,
    ) -> Result<usize, Failure> {
        match self.numbers.get(address as usize) {
            Some(&peer) if peer != UNCONNECTED => Ok(peer),
            _ => self.connect(endpoint, shared, address as usize),
        }
    }

    #[cold]
    fn connect(
        &mut self,
        endpoint: &mut Endpoint,
        shared: &Shared,
        at: usize,
    ) -> Result<usize, Failure> {
        let vector = self.vector.filter(|_| self.enabled);
        let vector = vector.ok_or(Failure::new(FI_EOPBADSTATE, "the endpoint is not enabled"))?;
        let name = shared.vectors[vector].get(at).copied().flatten();
        let name = name.ok_or(Failure::new(FI_EINVAL, "the address vector has no such address"))?;
        let peer = endpoint.connect(&name.address()?);
        let peer = peer.map_err(|error| name.explain(shared.site, error.into()))?;
        self.numbers.resize(self.numbers.len().max(at + 1), UNCONNECTED);
        self.numbers[at] = peer;
        Ok(peer)
    }

    pub fn forget(&mut self, vector: usize, address: u64) {
        let peer = self.numbers.get_mut(address as usize).filter(|_| self.vector == Some(vector));
        peer.into_iter().for_each(|peer| *peer = UNCONNECTED);
    }

    #[inline(always)]
    pub fn source(
        &mut self,
        endpoint: &mut Endpoint,
        shared: &Shared,
        address: u64,
    ) -> Result<Match, Failure> {
        match address != FI_ADDR_UNSPEC && self.directed {
            true => self.get(endpoint, shared, address).map(from),
            false => Ok(from_any()),
        }
    }

    /// The names and numbers of the addresses.
    pub fn named<'a>(&'a self, shared: &'a Shared) -> impl Iterator<Item = (Name, usize)> + 'a {
        let names = self.vector.into_iter().flat_map(|vector| &shared.vectors[vector]);
        names.zip(&self.numbers).filter_map(|(name, peer)| Some(((*name)?, *peer)))
    }
}
