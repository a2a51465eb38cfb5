//! Exact median and MAD by radix select: a few counting passes, no copy and no sort.

use super::{Float, Summary};
use crate::parallel::map;

const DIGIT_BITS: u32 = 11;
const BUCKETS: usize = 1 << DIGIT_BITS;
/// Work is shared between threads in pieces of about this many bytes.
const PIECE_BYTES: usize = 1 << 20;
/// A large tensor has larger pieces, so that their counts take constant memory.
const MAX_PIECES: usize = 64;
/// From this size on, 16-bit values are read once, into a count of each bit pattern.
const HISTOGRAM_BYTES: usize = 1 << 18;
/// Each job that makes such counts takes 512 KiB.
const MAX_HISTOGRAMS: usize = 16;

/// Summarises the values in `runs`, which together are one tensor.
pub(crate) fn summarise(float: Float, runs: &[&[u8]]) -> Summary {
    // Naming the format in each arm lets the compiler build each one its own inner loops.
    match float {
        Float::F16 => Values::<2>::new(runs).summarise(|| Float::F16),
        Float::BF16 => Values::<2>::new(runs).summarise(|| Float::BF16),
        Float::F32 => Values::<4>::new(runs).summarise(|| Float::F32),
        Float::F64 => Values::<8>::new(runs).summarise(|| Float::F64),
    }
}

/// Elements of `N` bytes, dealt out to the jobs that count them.
struct Values<'a, const N: usize> {
    pieces: Vec<&'a [u8]>,
    jobs: usize,
    /// How often each bit pattern occurs. If it is there, it stands in for the pieces.
    histogram: Option<Vec<u64>>,
}

impl<'a, const N: usize> Values<'a, N> {
    fn new(runs: &[&'a [u8]]) -> Self {
        let bytes: usize = runs.iter().map(|run| run.len()).sum();
        let pieces = runs.iter().flat_map(|run| run.chunks(PIECE_BYTES)).collect();
        let jobs = bytes.div_ceil(PIECE_BYTES).min(MAX_PIECES);
        let mut values = Self { pieces, jobs, histogram: None };
        if N == 2 && bytes >= HISTOGRAM_BYTES {
            values.jobs = jobs.div_ceil(4).min(MAX_HISTOGRAMS);
            let parts =
                values.tally(|| vec![0; 1 << 16], |all, bits, count| all[bits as usize] += count);
            values.histogram = parts.into_iter().reduce(|mut all, part| {
                all.iter_mut().zip(part).for_each(|(all, part)| *all += part);
                all
            });
        }
        values
    }

    /// Feeds every value and its count to `add`, with one accumulator for each job.
    fn tally<T: Send>(
        &self,
        start: impl Fn() -> T + Sync,
        add: impl Fn(&mut T, u64, u64) + Sync,
    ) -> Vec<T> {
        if let Some(histogram) = self.histogram.as_ref().filter(|_| N == 2) {
            let mut tally = start();
            let occurring = (0..).zip(histogram).filter(|&(_, &count)| count > 0);
            occurring.for_each(|(bits, &count)| add(&mut tally, bits, count));
            return vec![tally];
        }
        map(self.jobs, |job| {
            let mut tally = start();
            for piece in self.pieces.iter().skip(job).step_by(self.jobs) {
                for element in piece.as_chunks::<N>().0 {
                    let mut bits = [0; 8];
                    bits[..N].copy_from_slice(element);
                    add(&mut tally, u64::from_le_bytes(bits), 1);
                }
            }
            tally
        })
    }

    /// The key that would stand at `position` if the keys of all values were sorted.
    fn select(&self, mut position: u64, key: impl Fn(u64) -> u64 + Sync) -> u64 {
        let (mut prefix, mut known, mut shift) = (0, 0, N as u32 * 8);
        while shift > 0 {
            let mask = (1 << DIGIT_BITS.min(shift)) - 1;
            shift = shift.saturating_sub(DIGIT_BITS);
            let key = &key;
            let counts = self.tally(
                || Box::new([0u64; BUCKETS]),
                move |counts, bits, count| {
                    let key = key(bits);
                    // Adding zero is cheaper than a branch that is taken at random.
                    counts[(key >> shift & mask) as usize % BUCKETS] +=
                        count * u64::from(key & known == prefix);
                },
            );
            for digit in 0..=mask {
                let count: u64 = counts.iter().map(|counts| counts[digit as usize]).sum();
                if position < count {
                    prefix |= digit << shift;
                    break;
                }
                position -= count;
            }
            known |= mask << shift;
        }
        prefix
    }

    fn summarise(&self, float: impl Fn() -> Float + Sync) -> Summary {
        // Until the tallies are joined, `min` and `max` hold ranks.
        let start = || (Summary { min: u64::MAX, ..Summary::default() }, 0);
        let tallies = self.tally(start, |(summary, below), bits, count| {
            let float = float();
            if float.is_finite(bits) {
                summary.finite += count;
                summary.min = summary.min.min(float.rank(bits));
                summary.max = summary.max.max(float.rank(bits));
            } else {
                summary.nan += count * u64::from(float.is_nan(bits));
                summary.positive_inf += count * u64::from(bits == float.infinity());
                summary.negative_inf += count * u64::from(bits == float.infinity() | float.sign());
                *below += count * u64::from(bits & float.sign() != 0);
            }
        });
        let (mut all, mut below) = start();
        for (part, part_below) in tallies {
            all.finite += part.finite;
            all.nan += part.nan;
            all.positive_inf += part.positive_inf;
            all.negative_inf += part.negative_inf;
            all.min = all.min.min(part.min);
            all.max = all.max.max(part.max);
            below += part_below;
        }
        if all.finite == 0 {
            return Summary { min: 0, ..all };
        }
        // Values that are not finite rank outside all finite ones, and their distances above all
        // finite ones, so they only shift the position and need no filter.
        let middle = (all.finite - 1) / 2;
        let median = float().unrank(self.select(below + middle, |bits| float().rank(bits)));
        let mad = self.select(middle, |bits| float().distance(bits, median));
        Summary { min: float().unrank(all.min), max: float().unrank(all.max), median, mad, ..all }
    }
}
