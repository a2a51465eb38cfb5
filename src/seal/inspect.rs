//! Looks inside a guard, for campaigns and benchmarks.

use std::ptr::with_exposed_provenance_mut;

use super::Guard;
use crate::dtype::DType;
use crate::error::Result;
use crate::region::Region;

impl Guard {
    /// The check data and descriptors on each device. The regions are valid until the guard is
    /// resealed, detached or dropped; there are none while it is suspended.
    pub(crate) fn check_data(&self) -> Vec<Region> {
        let regions = self.with_seal(|seal| {
            let regions = seal.shards.iter().map(|shard| {
                let (addresses, device) = (shard.backend.check_data(), shard.layout.device);
                let start = with_exposed_provenance_mut(addresses.start);
                Region::new(
                    format!("(check data on {device})"),
                    start,
                    addresses.len() / 4,
                    DType::U32,
                )
                .on(device)
            });
            Ok(regions.collect())
        });
        regions.unwrap_or_default()
    }

    /// Reads the guarded bytes on the scan's threads, and returns the XOR of each span's 64-bit words.
    pub(crate) fn bare_read(&self) -> Result<u64> {
        self.with_seal(|seal| {
            seal.shards.iter_mut().try_fold(0, |sum, shard| Ok(sum ^ shard.backend.bare_read()?))
        })
    }
}
