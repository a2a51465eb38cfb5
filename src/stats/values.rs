//! A tensor's elements, wherever they lie, and passes over them on all threads.

use crate::support::memory::OutOfMemory;
use crate::support::parallel;

/// Runs are dealt out to the jobs of a pass in pieces of at most this many bytes.
const PIECE_BYTES: usize = 1 << 18;
/// A pass has a job for every so many bytes.
const JOB_BYTES: usize = 4 << 20;
/// A large tensor has larger jobs, so that their tallies take constant memory.
const MAX_JOBS: usize = 16;

/// The elements of one tensor, in any order. They can be read many times, a piece at a time.
pub(crate) trait Values: Sync {
    type Error: Send + From<OutOfMemory>;

    /// The size of all elements.
    fn bytes(&self) -> usize;

    /// Calls `visit` with the pieces of share number `job` out of `jobs`. Each holds whole elements.
    fn visit(
        &self,
        job: usize,
        jobs: usize,
        visit: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Self::Error>;

    /// One pass, which feeds every piece to `add`, with one tally for each job.
    fn tally<T: Send>(
        &self,
        start: impl Fn() -> T + Sync,
        add: impl Fn(&mut T, &[u8]) + Sync,
    ) -> Result<Vec<T>, Self::Error> {
        let jobs = self.bytes().div_ceil(JOB_BYTES).min(MAX_JOBS);
        let tallies = parallel::map(jobs, |job| {
            let mut tally = start();
            self.visit(job, jobs, &mut |piece| add(&mut tally, piece)).map(|()| tally)
        });
        tallies.into_iter().collect()
    }
}

impl Values for [&[u8]] {
    type Error = OutOfMemory;

    fn bytes(&self) -> usize {
        self.iter().map(|run| run.len()).sum()
    }

    fn visit(
        &self,
        job: usize,
        jobs: usize,
        visit: &mut dyn FnMut(&[u8]),
    ) -> Result<(), OutOfMemory> {
        self.iter().flat_map(|run| run.chunks(PIECE_BYTES)).skip(job).step_by(jobs).for_each(visit);
        Ok(())
    }
}

/// The bit patterns of the little-endian elements of `N` bytes in `piece`.
#[inline(always)]
pub(super) fn elements<const N: usize>(piece: &[u8]) -> impl Iterator<Item = u64> {
    piece.as_chunks::<N>().0.iter().map(|element| {
        let mut bits = [0; 8];
        bits[..N].copy_from_slice(element);
        u64::from_le_bytes(bits)
    })
}
