//! Waits, copies and scattered elements: the CUDA side of [`crate::backend::memory`], whose
//! functions say what these need.

use std::ptr::with_exposed_provenance_mut;

use super::driver::Context;
use super::gpu::Gpu;
use super::job::{Element, Job, Kernel, THREADS};
use super::lock;
use crate::backend::memory::Place;
use crate::error::Result;

/// The elements that one launch takes.
const BATCH: usize = 1 << 16;
/// The driver maps device memory in pieces of this size, so one address speaks for all in its piece.
const MAPPING_BYTES: usize = 2 << 20;

fn enter(ordinal: usize) -> Result<Gpu> {
    Context::of(ordinal)?.enter()
}

pub(crate) unsafe fn wait(ordinal: usize, stream: Option<usize>) -> Result<()> {
    let gpu = enter(ordinal)?;
    let Some(stream) = stream else { return gpu.wait_for_all() };
    // SAFETY: passed on from the caller.
    unsafe { if gpu.is_capturing(stream)? { Ok(()) } else { gpu.wait_for_stream(stream) } }
}

pub(crate) unsafe fn read(ordinal: usize, address: usize, bytes: &mut [u8]) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { enter(ordinal)?.read(address as u64, bytes) }
}

pub(crate) unsafe fn write(ordinal: usize, address: usize, bytes: &[u8]) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { enter(ordinal)?.write(address as u64, bytes) }
}

pub(crate) unsafe fn gather(ordinal: usize, elements: &mut [(Place, u64)]) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { run_on(ordinal, Kernel::Gather, elements) }
}

pub(crate) unsafe fn scatter(ordinal: usize, elements: &mut [(Place, u64)]) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { run_on(ordinal, Kernel::Scatter, elements) }
}

/// Lists the elements in pinned memory, so that even a full device can take them.
unsafe fn run_on(ordinal: usize, kernel: Kernel, elements: &mut [(Place, u64)]) -> Result<()> {
    let gpu = enter(ordinal)?;
    for near in elements.chunk_by(|a, b| a.0.address / MAPPING_BYTES == b.0.address / MAPPING_BYTES)
    {
        let address = near[0].0.address;
        gpu.require_reach(address, || format!("the element at {address:#x}"))?;
    }
    let mut reserved = lock(&gpu.context.elements);
    let memory = match *reserved {
        Some(memory) => memory,
        None => *reserved.insert(gpu.pinned(BATCH * size_of::<Element>())?),
    };
    let list = with_exposed_provenance_mut::<Element>(memory.on_host);
    for batch in elements.chunks_mut(BATCH) {
        let job = Job { scratch: memory.on_device, groups: batch.len() as u64, ..Job::default() };
        let blocks = batch.len().div_ceil(THREADS as usize);
        // SAFETY: the list has room for a batch, the lock makes it this thread's, and the host
        // touches it only while no kernel does. The caller vouches for the elements.
        unsafe {
            for (i, &(Place { address, width, .. }, bits)) in batch.iter().enumerate() {
                list.add(i).write(Element { address: address as u64, width: width as u64, bits });
            }
            gpu.launch(kernel, &job.on_tiles(0..blocks), gpu.context.stream)?;
            // If the kernel may still be queued, the list is left to it.
            gpu.wait().inspect_err(|_| *reserved = None)?;
            for (i, (_, bits)) in batch.iter_mut().enumerate() {
                *bits = list.add(i).read().bits;
            }
        }
    }
    Ok(())
}
