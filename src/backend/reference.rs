//! The reference back end: safe, scalar and on one thread. It is the specification, and every
//! other back end equals it bit for bit.

#![forbid(unsafe_code)]

use super::host::Kernels;
use crate::code::{self, Check, Keys};
use crate::dtype::little_endian;
use crate::error::Result;
use crate::stats::{Bounds, Float, Summary};
use crate::support::memory;

pub(super) struct Reference;

impl Kernels for Reference {
    fn keyed_sum(&self, keys: &Keys, tile: &[u8]) -> u64 {
        keys.keyed_sum(0, tile)
    }

    fn admits(&self, bounds: &Bounds, tile: &[u8]) -> bool {
        bounds.admits_all(tile)
    }

    fn read(&self, tile: &[u8]) -> u64 {
        tile.chunks(8).fold(0, |sum, word| sum ^ little_endian(word))
    }

    fn encode(&self, tile: &[u8], digest: u64) -> Check {
        code::encode_plainly(tile, digest)
    }

    fn summarise(&self, float: Float, runs: &[&[u8]]) -> Result<Summary> {
        let values = || runs.iter().flat_map(|run| float.dtype().elements(run));
        let count =
            |test: fn(f64) -> bool| values().filter(|&bits| test(float.value(bits))).count() as u64;
        let lower_median =
            |sorted: &[u64]| sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(0);
        let by_value = |a: &u64, b: &u64| float.value(*a).total_cmp(&float.value(*b));

        let mut finite = memory::collect(values().filter(|&bits| float.value(bits).is_finite()))?;
        finite.sort_unstable_by(by_value);
        let median = lower_median(&finite);
        let mut distances =
            memory::collect(finite.iter().map(|&bits| float.distance(bits, median)))?;
        distances.sort_unstable_by(by_value);
        Ok(Summary {
            finite: finite.len() as u64,
            nan: count(f64::is_nan),
            positive_inf: count(|value| value == f64::INFINITY),
            negative_inf: count(|value| value == f64::NEG_INFINITY),
            min: finite.first().copied().unwrap_or(0),
            max: finite.last().copied().unwrap_or(0),
            median,
            mad: lower_median(&distances),
        })
    }

    fn share(&self, count: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(job);
    }

    fn map<T: Send>(&self, count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
        (0..count).map(job).collect()
    }
}
