//! The tuned CPU back end: vector code chosen at run time, on all the threads at hand.

mod crew;
mod isa;
mod lanes;
mod team;
mod vector;

pub use isa::Isa;
pub(crate) use isa::Vectors;
pub(crate) use team::Team;

use std::sync::atomic::AtomicU64;

use super::host::{Abreast, Kernels, STREAMS};
use crate::code::{Check, Keys};
use crate::error::Result;
use crate::stats::{self, Bounds, Float, Summary};
use crate::support::parallel;

pub(super) struct Cpu {
    vectors: Vectors,
    team: Team,
}

impl Cpu {
    pub fn new(isa: Isa, team: Team) -> Result<Self> {
        Ok(Self { vectors: Vectors::new(isa)?, team })
    }
}

impl Kernels for Cpu {
    fn keyed_sum(&self, keys: &Keys, tile: &[u8]) -> u64 {
        self.vectors.keyed_sum(keys, tile)
    }

    fn keyed_sums(&self, keys: &Keys, tiles: Abreast) -> [u64; STREAMS] {
        self.vectors.keyed_sums(keys, tiles)
    }

    fn admits(&self, bounds: &Bounds, tile: &[u8]) -> bool {
        // The vector test knows only the finite bounds; masks that may hold Inf get a second look.
        self.vectors.contains(bounds, tile) || bounds.allowed != 0 && bounds.admits_all(tile)
    }

    fn read(&self, tile: &[u8]) -> u64 {
        self.vectors.read(tile)
    }

    fn expect(&self, words: &[AtomicU64]) {
        vector::expect(words);
    }

    fn encode(&self, tile: &[u8], digest: u64) -> Check {
        self.vectors.encode(tile, digest)
    }

    fn is_hopeless(&self, check: &Check, encoded: &Check) -> bool {
        self.vectors.is_hopeless(check, encoded)
    }

    fn summarise(&self, float: Float, runs: &[&[u8]]) -> Result<Summary> {
        Ok(stats::summarise(float, runs)?)
    }

    fn share(&self, count: usize, job: &(dyn Fn(usize) + Sync)) {
        self.team.share(count, job);
    }

    fn map<T: Send>(&self, count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
        parallel::at_most(self.team.limit, || parallel::map(count, job))
    }
}
