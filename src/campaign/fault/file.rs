//! Writes a copy of a checkpoint with faults in its tensors.

use crate::campaign::fault::{self, Fault, Injection};
use crate::checkpoint::output::Output;
use crate::checkpoint::{Checkpoint, Progress, onnx};
use crate::error::Result;

/// Fills `outputs`, one for each file. The checksums of a zip archive stay, as after a real fault.
pub(crate) fn inject(
    checkpoint: &Checkpoint,
    fault: &Fault,
    seed: u64,
    outputs: &mut [Output],
    progress: Progress<'_>,
) -> Result<Injection> {
    checkpoint.copy(outputs, progress)?;
    // The injector works on memory. The copies are mapped, since nobody else can shrink those.
    let mut maps = outputs.iter_mut().map(Output::map).collect::<Result<Vec<_>>>()?;
    let starts: Vec<*mut u8> = maps.iter_mut().map(|map| map.as_mut_ptr()).collect();
    let regions: Vec<_> = (checkpoint.tensors.iter())
        .filter(|tensor| tensor.type_name != onnx::VARINTS)
        .map(|tensor| {
            tensor.layout.region(&tensor.name, starts[tensor.part].wrapping_add(tensor.offset))
        })
        .collect();
    // SAFETY: each tensor lies inside its file, whose map is writable and not borrowed.
    let injection = unsafe { fault::inject(&regions, fault, seed)? };

    let mut places: Vec<_> = injection.changes().iter().map(|change| change.place).collect();
    places.sort_by_key(|place| place.address);
    for (output, map) in outputs.iter_mut().zip(&maps) {
        let start = map.as_ptr().addr();
        let [first, end] =
            [start, start + map.len()].map(|at| places.partition_point(|p| p.address < at));
        for place in &places[first..end] {
            let offset = place.address - start;
            output.patch(offset, &map[offset..][..place.width])?;
        }
        output.release()?;
    }
    Ok(injection)
}
