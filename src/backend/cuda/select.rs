//! Drives the radix select of `kernels/select.cuh`. The launches do not depend on how many tensors
//! there are, and only the results are read back.

use super::Cuda;
use super::job::{Job, Kernel, SELECTION_BYTES};
use crate::backend::Layout;
use crate::error::Result;
use crate::stats::{Float, Summary};

type Words = [u64; 8];

/// The size of the groups' summaries and selections, which the group of each span follows.
fn state_bytes(layout: &Layout) -> usize {
    layout.groups.len() * (size_of::<Words>() + SELECTION_BYTES)
}

pub(super) fn scratch_bytes(layout: &Layout) -> usize {
    state_bytes(layout) + layout.spans.len() * size_of::<u32>()
}

impl Cuda {
    /// The statistics of every group. Only those that lie wholly in `tiles` mean anything.
    pub(super) fn select(&mut self, tiles: std::ops::Range<usize>) -> Result<Vec<Option<Summary>>> {
        let gpu = self.context.enter()?;
        let layout = self.layout.clone();
        let floats = || layout.groups.iter().map(|group| Float::of(group.dtype));
        let Some(digits) = floats().flatten().map(|float| u64::from(float.bits()) / 8).max() else {
            return Ok(vec![None; layout.groups.len()]);
        };
        let of_span: Vec<u32> = layout.spans.iter().map(|span| span.group as u32).collect();
        let (scratch, state_bytes) = (self.job.end(), state_bytes(&layout));
        self.clear(&gpu, scratch, state_bytes)?;
        self.store(&gpu, scratch + state_bytes as u64 / 8, &of_span)?;

        let job = Job {
            scratch: self.job.address(scratch),
            groups: layout.groups.len() as u64,
            ..self.job
        };
        let job = job.on_tiles(tiles);
        self.run(&gpu, Kernel::Tally, job)?;
        for step in (0..digits).chain(8..8 + digits) {
            self.run(&gpu, Kernel::CountDigits, Job { step, ..job })?;
            self.run(&gpu, Kernel::PickDigits, Job { step, ..job })?;
        }
        let mut found = vec![Words::default(); layout.groups.len()];
        self.load(&gpu, scratch, &mut found)?;
        self.verify_tables(&gpu)?;
        Ok(floats().zip(found).map(|(float, words)| Some(summary(float?, words))).collect())
    }
}

fn summary(float: Float, words: Words) -> Summary {
    let [finite, nan, positive_inf, negative_inf, least, greatest, median, mad] = words;
    let [min, max] = if finite == 0 { [0, 0] } else { [!least, greatest].map(|r| float.unrank(r)) };
    Summary { finite, nan, positive_inf, negative_inf, min, max, median, mad }
}
