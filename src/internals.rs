//! Handles for this project's tests and benchmarks. Nothing here is stable.

use std::ops::Range;

pub use crate::backend::Engine;
pub use crate::backend::cpu::Isa;
pub use crate::backend::machine::{CpuSummary, CudaDevice, CudaSummary, cpu_summary, cuda_summary};
use crate::backend::memory;
pub use crate::checkpoint::fuzz;
pub use crate::guard::GRACE;
use crate::guard::Protected;
use crate::seal::Seal;
use crate::{Config, Device, Guard, Region, Result};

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

/// Leaves scrubbing to the caller's [`scrub`].
pub fn scrubbed_by_hand(mut config: Config) -> Config {
    config.is_scrubbed_by_hand = true;
    config
}

/// Any kind of guard.
pub trait AnyGuard {
    /// What they all are inside.
    fn protected(&self) -> &Protected;
}

impl AnyGuard for Protected {
    fn protected(&self) -> &Protected {
        self
    }
}

impl AnyGuard for Guard {
    fn protected(&self) -> &Protected {
        &self.protected
    }
}

#[cfg(feature = "torch")]
impl AnyGuard for crate::Guarded {
    fn protected(&self) -> &Protected {
        &self.protected
    }
}

/// One round of the scrubber. Returns the pause before the next, which is [`GRACE`] if it has seen
/// damage; that round then repairs it.
pub fn scrub(guard: &impl AnyGuard) -> std::time::Duration {
    guard.protected().scrub()
}

/// The guard's check data and descriptors on each device, to inject faults into. The regions are
/// valid until the guard is resealed, detached or dropped; there are none during an update.
pub fn check_data(guard: &impl AnyGuard) -> Vec<Region> {
    guard.protected().with_seal(|seal| Ok(seal.check_data())).unwrap_or_default()
}

/// Where the digests, the parity and the codes lie in the first device's check data, under `exact`.
pub fn code_bytes(guard: &Guard) -> Option<[Range<usize>; 3]> {
    guard.protected.with_seal(|seal| Ok(seal.code_bytes())).ok()?
}

/// What `Guarded` would say to the loaded libtorch if it had this version, or its own.
#[cfg(feature = "torch")]
pub fn check_libtorch(version: Option<[u8; 3]>) -> Option<Result<()>> {
    let mut library = crate::engines::torch::libtorch::Library::find()?;
    library.version = version.unwrap_or(library.version);
    Some(library.check())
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
pub fn bare_read(guard: &impl AnyGuard) -> u64 {
    guard.protected().with_seal(Seal::bare_read).expect("a bare read needs a guard that can scan")
}

/// The memory through which captured graphs find the first device's check data, if it is a GPU.
pub fn control_block(guard: &Guard) -> Option<Range<usize>> {
    let queue = |seal: &mut Seal| Ok(seal.devices[0].backend.queue().map(|q| q.control_block()));
    guard.protected.with_seal(queue).ok()?
}

/// Queues the scan kernel alone, or with `bare` a kernel that only reads, so that it can be timed.
pub fn enqueue_pass(guard: &Guard, stream: crate::Stream, bare: bool) -> Result<()> {
    guard.protected.with_seal(|seal| {
        let devices =
            seal.devices.iter_mut().filter(|device| device.layout.device == stream.device);
        let mut queues = devices.filter_map(|device| device.backend.queue());
        // SAFETY: whoever made the `Stream` vouched for it.
        queues.try_for_each(|queue| unsafe { queue.enqueue_pass(stream.handle, bare) })
    })
}
