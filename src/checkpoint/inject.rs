//! Writes a copy of a checkpoint with faults in its tensors.

use std::fs::File;

use memmap2::MmapOptions;

use super::output::Output;
use super::{Checkpoint, Progress};
use crate::error::{Error, Result};
use crate::fault::{self, Fault, Injection};

/// Fills `outputs`, one for each file. The checksums of a zip archive stay, as after a real fault.
pub(crate) fn inject(
    checkpoint: &Checkpoint,
    fault: &Fault,
    seed: u64,
    outputs: &mut [Output],
    progress: Progress<'_>,
) -> Result<Injection> {
    let mut copies = Vec::new();
    for part in &checkpoint.parts {
        let mut options = MmapOptions::new();
        // SAFETY: as for the map of `part`. Writes to this one never reach the file.
        let copy = File::open(&part.path)
            .and_then(|file| unsafe { options.no_reserve_swap().map_copy(&file) });
        let copy = copy.map_err(|error| Error::file(&part.path, error))?;
        if copy.len() != part.bytes.len() {
            return Err(Error::file(&part.path, "changed while it was being read"));
        }
        copies.push(copy);
    }
    let starts: Vec<*mut u8> = copies.iter_mut().map(|copy| copy.as_mut_ptr()).collect();
    let regions: Vec<_> = (checkpoint.tensors.iter())
        .map(|tensor| {
            tensor.layout.region(&tensor.name, starts[tensor.part].wrapping_add(tensor.offset))
        })
        .collect();
    // SAFETY: each tensor lies inside its file, whose copy is writable and not borrowed.
    let injection = unsafe { fault::inject(&regions, fault, seed)? };
    outputs.iter_mut().zip(&copies).try_for_each(|(output, copy)| output.copy(copy, progress))?;
    Ok(injection)
}
