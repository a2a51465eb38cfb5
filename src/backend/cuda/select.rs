//! Drives the radix select of `kernels/select.cuh`. The launches do not depend on how many tensors
//! there are, and only the results are read back.

use super::Cuda;
use super::job::{Job, Kernel, SELECTION_BYTES};
use crate::error::Result;
use crate::stats::{Float, Summary};

type Words = [u64; 8];

impl Cuda {
    pub(super) fn select(&mut self) -> Result<Vec<Option<Summary>>> {
        let gpu = self.idle()?;
        let layout = self.layout.clone();
        let floats = || layout.groups.iter().map(|group| Float::of(group.dtype));
        let Some(digits) = floats().flatten().map(|float| u64::from(float.bits()) / 8).max() else {
            return Ok(vec![None; layout.groups.len()]);
        };
        let of_span: Vec<u32> = layout.spans.iter().map(|span| span.group as u32).collect();
        let state_bytes = layout.groups.len() * (size_of::<Words>() + SELECTION_BYTES);
        let scratch = gpu.buffer(state_bytes + size_of_val(&of_span[..]))?;
        // SAFETY: that is the end of the buffer.
        unsafe { gpu.write(scratch.raw + state_bytes as u64, &of_span)? };

        let job = Job { scratch: scratch.raw, groups: layout.groups.len() as u64, ..self.job };
        let job = job.on_tiles(0..layout.tiles);
        self.run(&gpu, Kernel::Tally, job)?;
        for step in (0..digits).chain(8..8 + digits) {
            self.run(&gpu, Kernel::CountDigits, Job { step, ..job })?;
            self.run(&gpu, Kernel::PickDigits, Job { step, ..job })?;
        }
        let mut found = vec![Words::default(); layout.groups.len()];
        // SAFETY: the buffer starts with these.
        unsafe { gpu.read(scratch.raw, &mut found)? };
        self.vouch(&gpu)?;
        Ok(floats().zip(found).map(|(float, words)| Some(summary(float?, words))).collect())
    }
}

fn summary(float: Float, words: Words) -> Summary {
    let [finite, nan, positive_inf, negative_inf, least, greatest, median, mad] = words;
    let [min, max] = if finite == 0 { [0, 0] } else { [!least, greatest].map(|r| float.unrank(r)) };
    Summary { finite, nan, positive_inf, negative_inf, min, max, median, mad }
}
