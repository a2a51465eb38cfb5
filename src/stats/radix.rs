//! Median and MAD by radix select. It takes seven passes over f32, but constant memory whatever the
//! values are, so it serves the tensors whose values crowd into a few of [`super::select`]'s buckets.

use super::values::{Values, elements};
use super::{Float, Summary};

const DIGIT_BITS: u32 = 11;
const BUCKETS: usize = 1 << DIGIT_BITS;

/// Summarises elements of `N` bytes. `float` is a function so that each format gets its own loops.
pub(super) fn summarise<const N: usize, V: Values + ?Sized>(
    float: impl Fn() -> Float + Sync,
    values: &V,
) -> Result<Summary, V::Error> {
    // Until the tallies are joined, `min` and `max` hold ranks.
    let start = || (Summary { min: u64::MAX, ..Summary::default() }, 0);
    let tallies = values.tally(start, |(summary, below), piece| {
        let float = float();
        for bits in elements::<N>(piece) {
            if float.is_finite(bits) {
                summary.finite += 1;
                summary.min = summary.min.min(float.rank(bits));
                summary.max = summary.max.max(float.rank(bits));
            } else {
                summary.count_special(float, bits, 1);
                *below += u64::from(bits & float.sign() != 0);
            }
        }
    })?;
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
        return Ok(Summary { min: 0, ..all });
    }
    // Values that are not finite rank outside all finite ones, and their distances above all
    // finite ones, so they only shift the position and need no filter.
    let middle = (all.finite - 1) / 2;
    let median = float().unrank(select::<N, V>(values, below + middle, |bits| float().rank(bits))?);
    let mad = select::<N, V>(values, middle, |bits| float().distance(bits, median))?;
    Ok(Summary { min: float().unrank(all.min), max: float().unrank(all.max), median, mad, ..all })
}

/// The key that would stand at `position` if the keys of all values were sorted.
fn select<const N: usize, V: Values + ?Sized>(
    values: &V,
    mut position: u64,
    key: impl Fn(u64) -> u64 + Sync,
) -> Result<u64, V::Error> {
    let (mut prefix, mut known, mut shift) = (0, 0, N as u32 * 8);
    while shift > 0 {
        let mask = (1 << DIGIT_BITS.min(shift)) - 1;
        shift = shift.saturating_sub(DIGIT_BITS);
        let key = &key;
        let counts = values.tally(
            || Box::new([0u64; BUCKETS]),
            move |counts, piece| {
                for key in elements::<N>(piece).map(key) {
                    // Adding zero is cheaper than a branch that is taken at random.
                    counts[(key >> shift & mask) as usize % BUCKETS] +=
                        u64::from(key & known == prefix);
                }
            },
        )?;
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
    Ok(prefix)
}
