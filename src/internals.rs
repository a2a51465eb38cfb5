//! Handles for this project's tests, benchmarks and bindings. Nothing here is stable.

use std::ptr::with_exposed_provenance_mut;

pub use crate::backend::Engine;
pub use crate::backend::cpu::Isa;
use crate::backend::cpu::Team;
use crate::{Config, DType, Guard, Region};

/// Makes `engine` scan host memory.
pub fn with_engine(mut config: Config, engine: Engine) -> Config {
    config.engine = Some(engine);
    config
}

/// Derives the keys from `seed` instead of drawing them at random.
pub fn with_seed(mut config: Config, seed: u64) -> Config {
    config.seed = Some(seed);
    config
}

/// The guard's check data and descriptors on each device, to inject faults into. The regions are
/// valid until the guard is resealed, detached or dropped; there are none while it is suspended.
pub fn check_data(guard: &Guard) -> Vec<Region> {
    let regions = guard.with_seal(|seal| {
        let regions = seal.shards.iter().map(|shard| {
            let (addresses, device) = (shard.backend.check_data(), shard.layout.device);
            let start = with_exposed_provenance_mut(addresses.start);
            Region::new(format!("(check data on {device})"), start, addresses.len() / 4, DType::U32)
                .on(device)
        });
        Ok(regions.collect())
    });
    regions.unwrap_or_default()
}

/// The addresses from a region's first byte to its last.
pub fn addresses(region: &Region) -> std::ops::Range<usize> {
    region.extent()
}

/// Reads the guarded bytes on the scan's threads, and returns the XOR of each span's 64-bit words.
///
/// # Panics
///
/// If the guard cannot scan.
pub fn bare_read(guard: &Guard) -> u64 {
    let read = guard.with_seal(|seal| {
        seal.shards.iter_mut().try_fold(0, |sum, shard| Ok(sum ^ shard.backend.bare_read()?))
    });
    read.expect("a bare read needs a guard that can scan")
}

/// How a guard made now would scan host memory.
#[derive(Debug, Clone)]
pub struct CpuSummary {
    /// The instruction set in use.
    pub isa: Isa,
    /// All that this CPU could use.
    pub available: Vec<Isa>,
    /// How many threads, and whose.
    pub threads: String,
}

/// How a guard made now would scan host memory.
pub fn cpu_summary() -> CpuSummary {
    let available = Isa::ALL.into_iter().filter(|isa| isa.is_available()).collect();
    CpuSummary { isa: Isa::best(), available, threads: Team::find().to_string() }
}
