//! Plain access to the memory of any device, for work off the hot path. On a GPU each copy comes
//! after all work that is queued there, on any stream.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use super::cuda;
use crate::device::Device;
use crate::error::Result;
use crate::region::Region;

/// Copies the bytes at `address` into `bytes`.
///
/// # Safety
///
/// That many bytes at `address` are valid for reads on `device`.
pub(crate) unsafe fn read(device: Device, address: usize, bytes: &mut [u8]) -> Result<()> {
    if let Device::Cuda(ordinal) = device {
        // SAFETY: passed on from the caller.
        return unsafe { cuda::read(ordinal, address, bytes) };
    }
    // SAFETY: the caller vouches for the source, and `bytes` is borrowed exclusively.
    unsafe { bytes.as_mut_ptr().copy_from(with_exposed_provenance_mut(address), bytes.len()) };
    Ok(())
}

/// Copies `bytes` to `address`.
///
/// # Safety
///
/// That many bytes at `address` are valid for writes on `device`.
pub(crate) unsafe fn write(device: Device, address: usize, bytes: &[u8]) -> Result<()> {
    if let Device::Cuda(ordinal) = device {
        // SAFETY: passed on from the caller.
        return unsafe { cuda::write(ordinal, address, bytes) };
    }
    // SAFETY: the caller vouches for the destination.
    unsafe { with_exposed_provenance_mut::<u8>(address).copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

/// Marks the host regions that lie in read-only mappings, where a write would kill the process.
/// Only Linux tells; elsewhere the file is absent and nothing is marked.
pub(crate) fn mark_read_only(regions: &mut [Region]) {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let mappings: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(unwritable).collect();
    for region in regions.iter_mut().filter(|region| region.device == Device::Cpu) {
        let extent = region.extent();
        // The kernel lists mappings in address order.
        let next = mappings.partition_point(|mapping| mapping.end <= extent.start);
        region.read_only |= mappings.get(next).is_some_and(|mapping| mapping.start < extent.end);
    }
}

/// The addresses of a line such as `7f00-7f80 r--p …`, unless it grants writing.
fn unwritable(line: &str) -> Option<Range<usize>> {
    let (addresses, rest) = line.split_once(' ')?;
    let (start, end) = addresses.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    (rest.as_bytes().get(1) != Some(&b'w')).then_some(range)
}
