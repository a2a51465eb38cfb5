//! Plain access to the memory of any device, for work off the hot path. On a GPU each read or write
//! comes after all work that is queued there, on any stream, and so ruins a capture on that device.
//! Those whose names end in `_now` wait for nothing.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use super::cuda::access as cuda;
use crate::device::{Device, Stream};
use crate::dtype::little_endian;
use crate::error::Result;
use crate::region::Region;

/// Where one element lies. It is at most 8 bytes wide.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    pub device: Device,
    pub address: usize,
    pub width: usize,
}

/// Waits for the work that is queued on a device: on its stream among `streams`, or if there is
/// none, on all. Only the first is allowed while a graph is being captured there.
pub(crate) fn wait(device: Device, streams: &[Stream]) -> Result<()> {
    let Device::Cuda(ordinal) = device else { return Ok(()) };
    let stream = streams.iter().find(|stream| stream.device == device);
    // SAFETY: whoever made the `Stream` vouched for it.
    unsafe { cuda::wait(ordinal, stream.map(|stream| stream.handle)) }
}

/// Copies the bytes at `address` into `bytes`.
///
/// # Safety
///
/// That many bytes at `address` are valid for reads on `device`.
pub(crate) unsafe fn read(device: Device, address: usize, bytes: &mut [u8]) -> Result<()> {
    wait(device, &[])?;
    // SAFETY: passed on from the caller.
    unsafe { read_now(device, address, bytes) }
}

/// # Safety
///
/// As for [`read`].
pub(crate) unsafe fn read_now(device: Device, address: usize, bytes: &mut [u8]) -> Result<()> {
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
    wait(device, &[])?;
    // SAFETY: passed on from the caller.
    unsafe { write_now(device, address, bytes) }
}

/// # Safety
///
/// As for [`write`].
pub(crate) unsafe fn write_now(device: Device, address: usize, bytes: &[u8]) -> Result<()> {
    if let Device::Cuda(ordinal) = device {
        // SAFETY: passed on from the caller.
        return unsafe { cuda::write(ordinal, address, bytes) };
    }
    // SAFETY: the caller vouches for the destination.
    unsafe { with_exposed_provenance_mut::<u8>(address).copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

/// The bits at each place. A GPU takes all of its places that follow one another together.
///
/// # Safety
///
/// Each place is valid for reads.
pub(crate) unsafe fn gather(places: impl IntoIterator<Item = Place>) -> Result<Vec<u64>> {
    let places: Vec<_> = places.into_iter().collect();
    places.chunk_by(|a, b| a.device == b.device).try_for_each(|run| wait(run[0].device, &[]))?;
    // SAFETY: passed on from the caller.
    unsafe { gather_now(places) }
}

/// # Safety
///
/// As for [`gather`].
pub(crate) unsafe fn gather_now(places: impl IntoIterator<Item = Place>) -> Result<Vec<u64>> {
    let mut elements: Vec<_> = places.into_iter().map(|place| (place, 0)).collect();
    for run in elements.chunk_by_mut(|a, b| a.0.device == b.0.device) {
        if let Device::Cuda(ordinal) = run[0].0.device {
            // SAFETY: passed on from the caller.
            unsafe { cuda::gather(ordinal, run)? };
            continue;
        }
        for (place, bits) in run {
            let mut bytes = [0; 8];
            // SAFETY: passed on from the caller.
            unsafe { read(place.device, place.address, &mut bytes[..place.width])? };
            *bits = little_endian(&bytes);
        }
    }
    Ok(elements.into_iter().map(|(_, bits)| bits).collect())
}

/// Writes bits to each place, batched like [`gather`].
///
/// # Safety
///
/// Each place is valid for writes, and no two overlap.
pub(crate) unsafe fn scatter(elements: impl IntoIterator<Item = (Place, u64)>) -> Result<()> {
    let elements: Vec<_> = elements.into_iter().collect();
    let mut runs = elements.chunk_by(|a, b| a.0.device == b.0.device);
    runs.try_for_each(|run| wait(run[0].0.device, &[]))?;
    // SAFETY: passed on from the caller.
    unsafe { scatter_now(elements) }
}

/// # Safety
///
/// As for [`scatter`].
pub(crate) unsafe fn scatter_now(elements: impl IntoIterator<Item = (Place, u64)>) -> Result<()> {
    let mut elements: Vec<_> = elements.into_iter().collect();
    for run in elements.chunk_by_mut(|a, b| a.0.device == b.0.device) {
        if let Device::Cuda(ordinal) = run[0].0.device {
            // SAFETY: passed on from the caller.
            unsafe { cuda::scatter(ordinal, run)? };
            continue;
        }
        for (place, bits) in run {
            // SAFETY: passed on from the caller.
            unsafe { write(place.device, place.address, &bits.to_le_bytes()[..place.width])? };
        }
    }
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
