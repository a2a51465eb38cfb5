//! Handles for this project's tests and benchmarks. Nothing here is stable.

use std::borrow::Borrow;
use std::ops::Range;

pub use crate::backend::Engine;
pub use crate::backend::cpu::Isa;
pub use crate::backend::machine::{CpuSummary, CudaDevice, CudaSummary, cpu_summary, cuda_summary};
use crate::backend::memory;
pub use crate::checkpoint::fuzz;
pub use crate::log::Line;
use crate::seal::Seal;
pub use crate::seal::{GRACE, Step};
use crate::{Config, Device, Guard, Policy, Region, Result};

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

/// Sends the guard's log to `handler` instead of `tracing`.
pub fn with_log(config: Config, handler: impl Fn(&Line) + Send + Sync + 'static) -> Config {
    config.on_line(handler)
}

/// A guard that leaves scrubbing to the caller's [`scrub_step`] and [`scrub_repair`].
///
/// # Safety
///
/// As for [`Guard::new`].
pub unsafe fn guard_without_scrubber(regions: Vec<Region>, config: Config) -> Result<Guard> {
    // SAFETY: passed on from the caller.
    unsafe { Guard::without_scrubber(regions, config) }
}

/// Looks at the next few tiles.
pub fn scrub_step(guard: &Guard) -> Step {
    guard.scrub_step()
}

/// Repairs after a step that saw damage, and logs what it cannot repair.
pub fn scrub_repair(guard: &Guard) {
    guard.scrub_repair();
}

/// The guard's check data and descriptors on each device, to inject faults into. The regions are
/// valid until the guard is resealed, detached or dropped; there are none while it is suspended.
pub fn check_data(guard: impl Borrow<Guard>) -> Vec<Region> {
    guard.borrow().check_data()
}

/// Where the digests, the parity and the codes lie in the first device's check data, if it
/// has them.
pub fn code_bytes(guard: &Guard) -> Option<[Range<usize>; 3]> {
    let codes = guard.with_seal(|seal| Ok(seal.shards[0].layout.codes())).ok();
    codes.filter(|_| guard.config.policy == Policy::Exact)
}

/// What `Guarded` would say to the loaded libtorch if it had this version, or its own.
#[cfg(feature = "torch")]
pub fn check_libtorch(version: Option<[u8; 3]>) -> Option<Result<()>> {
    let mut library = crate::engines::torch::libtorch::Library::find()?;
    library.version = version.unwrap_or(library.version);
    Some(library.check())
}

/// The guard inside a guarded tch module.
#[cfg(feature = "torch")]
pub fn guard(model: &crate::Guarded) -> Guard {
    model.core()
}

/// The guard inside a protected engine.
pub fn guard_of(protected: &crate::adapter::Protected) -> Guard {
    protected.guard()
}

/// The addresses from a region's first byte to its last.
pub fn addresses(region: &Region) -> Range<usize> {
    region.extent()
}

/// Copies bytes from any device.
///
/// # Safety
///
/// The addresses are valid for reads on `device`.
pub unsafe fn read(device: Device, addresses: Range<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; addresses.len()];
    // SAFETY: passed on from the caller.
    unsafe { memory::read(device, addresses.start, &mut bytes)? };
    Ok(bytes)
}

/// Copies bytes to any device.
///
/// # Safety
///
/// That many bytes at `address` are valid for writes on `device`.
pub unsafe fn write(device: Device, address: usize, bytes: &[u8]) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { memory::write(device, address, bytes) }
}

/// Reads the guarded bytes on the scan's threads, and returns the XOR of each span's 64-bit words.
///
/// # Panics
///
/// If the guard cannot scan.
pub fn bare_read(guard: impl Borrow<Guard>) -> u64 {
    guard.borrow().bare_read().expect("a bare read needs a guard that can scan")
}

/// The memory through which captured graphs find the first device's check data, if it is a GPU.
pub fn control_block(guard: &Guard) -> Option<Range<usize>> {
    let queue = |seal: &mut Seal| Ok(seal.shards[0].backend.queue().map(|q| q.control_block()));
    guard.with_seal(queue).ok()?
}

/// Queues the scan kernel alone, or with `bare` a kernel that only reads, so that it can be timed.
pub fn enqueue_pass(guard: &Guard, stream: crate::Stream, bare: bool) -> Result<()> {
    guard.with_seal(|seal| {
        let shards = seal.shards.iter_mut().filter(|shard| shard.layout.device == stream.device);
        let mut queues = shards.filter_map(|shard| shard.backend.queue());
        // SAFETY: whoever made the `Stream` vouched for it.
        queues.try_for_each(|queue| unsafe { queue.enqueue_pass(stream.handle, bare) })
    })
}
