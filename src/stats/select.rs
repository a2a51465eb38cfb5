//! Exact median and MAD in one pass over 16-bit values, and in two over wider ones.
//!
//! The first pass counts the values in buckets, by their top 16 bits. That tells the bucket of the
//! median, and bounds each bucket's distance from it, so that only a few buckets can hold the MAD.
//! The second pass copies out the values in those, about one in a hundred, and selects among them.

use super::values::{Values, elements};
use super::{Float, Summary, radix};
use crate::support::memory::{self, OutOfMemory};

const BUCKETS: usize = 1 << 16;
/// Up to this many values, copying them all is quicker than clearing and reading the counts.
const FEW_VALUES: usize = 1 << 14;
/// The most values that are copied, at 8 bytes each.
const MAX_COPIED: u64 = 1 << 20;

/// Summarises the values in `runs`, which together are one tensor.
pub(crate) fn summarise(float: Float, runs: &[&[u8]]) -> Result<Summary, OutOfMemory> {
    summarise_values(float, runs)
}

/// Summarises values that may have to be read from elsewhere.
pub(crate) fn summarise_values<V: Values + ?Sized>(
    float: Float,
    values: &V,
) -> Result<Summary, V::Error> {
    // Naming the format in each arm lets the compiler build each one its own inner loops.
    match float {
        Float::F16 => narrow(float, values),
        Float::BF16 => narrow(float, values),
        Float::F32 => wide::<4, V>(|| Float::F32, values),
        Float::F64 => wide::<8, V>(|| Float::F64, values),
    }
}

/// For 16-bit types, where each bucket is one value.
fn narrow<V: Values + ?Sized>(float: Float, values: &V) -> Result<Summary, V::Error> {
    if values.bytes() <= 2 * FEW_VALUES {
        return Ok(among(float, copy::<2, V>(values, |_| true)?, LeftOut::default()));
    }
    let (mut summary, mut finite) = (Summary::default(), Vec::new());
    for bucket in buckets::<2, V>(float, values)? {
        if float.is_finite(bucket.low) {
            summary.finite += bucket.count;
            finite.push(bucket);
        } else {
            summary.count_special(float, bucket.low, bucket.count);
        }
    }
    let Some((first, last)) = finite.first().zip(finite.last()) else { return Ok(summary) };
    let middle = (summary.finite - 1) / 2;
    let median = float.unrank(nth(&finite, middle, |bucket| float.rank(bucket.low)));
    let mad = nth(&finite, middle, |bucket| float.distance(bucket.low, median));
    Ok(Summary { min: first.low, max: last.low, median, mad, ..summary })
}

/// For types of `N` bytes.
fn wide<const N: usize, V: Values + ?Sized>(
    format: impl Fn() -> Float + Sync,
    values: &V,
) -> Result<Summary, V::Error> {
    let float = format();
    if values.bytes() <= N * FEW_VALUES {
        return Ok(among(float, copy::<N, V>(values, |_| true)?, LeftOut::default()));
    }
    let (finite, mut needed): (Vec<Bucket>, Vec<Bucket>) =
        buckets::<N, V>(float, values)?.into_iter().partition(|b| float.is_finite(b.low));
    let left_out = choose(float, &finite, &mut needed);
    if needed.iter().map(|bucket| bucket.count).sum::<u64>() > MAX_COPIED {
        return radix::summarise::<N, V>(format, values);
    }
    let mut is_needed = table::<bool>()?;
    needed.iter().for_each(|bucket| is_needed[top::<N>(bucket.low)] = true);
    Ok(among(float, copy::<N, V>(values, |bits| is_needed[top::<N>(bits)])?, left_out))
}

/// The values that share their top 16 bits. These hold the whole exponent, so either all are
/// finite or none is.
#[derive(Clone, Copy)]
struct Bucket {
    /// The least and the greatest value that it could hold.
    low: u64,
    high: u64,
    count: u64,
}

/// The finite values that are not copied.
#[derive(Default)]
struct LeftOut {
    count: u64,
    below_median: u64,
    /// Those that are nearer to the median than the MAD is.
    within_mad: u64,
}

#[inline(always)]
fn top<const N: usize>(bits: u64) -> usize {
    usize::from((bits >> (8 * N - 16)) as u16)
}

/// One entry for each bucket, on the heap.
fn table<T: bytemuck::Zeroable>() -> Result<Box<[T; BUCKETS]>, OutOfMemory> {
    Ok(memory::zeroed(BUCKETS)?.try_into().unwrap_or_else(|_| unreachable!("the length is right")))
}

/// The buckets that hold any value, in rising order.
fn buckets<const N: usize, V: Values + ?Sized>(
    float: Float,
    values: &V,
) -> Result<Vec<Bucket>, V::Error> {
    let tallies = values.tally(table::<u64>, |counts, piece| {
        if let Ok(counts) = counts {
            elements::<N>(piece).for_each(|bits| counts[top::<N>(bits)] += 1);
        }
    })?;
    let tallies: Vec<_> = tallies.into_iter().collect::<Result<_, _>>()?;
    let counts = tallies.into_iter().reduce(|mut all, part| {
        all.iter_mut().zip(part.iter()).for_each(|(all, part)| *all += part);
        all
    });
    let Some(counts) = counts else { return Ok(Vec::new()) };
    let shift = 8 * N - 16;
    let rising = (BUCKETS / 2..BUCKETS).rev().chain(0..BUCKETS / 2);
    let bucket = |digit: usize| {
        let (smallest, rest) = ((digit as u64) << shift, (1 << shift) - 1);
        let (low, high) = match smallest & float.sign() {
            0 => (smallest, smallest | rest),
            _ => (smallest | rest, smallest),
        };
        Bucket { low, high, count: counts[digit] }
    };
    Ok(memory::collect(rising.filter(|&digit| counts[digit] > 0).map(bucket))?)
}

/// The key at `position` if each bucket's key were repeated for its values, and all were sorted.
fn nth(buckets: &[Bucket], mut position: u64, key: impl Fn(&Bucket) -> u64) -> u64 {
    let mut keys: Vec<(u64, u64)> = buckets.iter().map(|b| (key(b), b.count)).collect();
    // They rise, or fall and then rise, and this sort makes use of runs.
    keys.sort_by_key(|&(key, _)| key);
    for (key, count) in keys {
        if position < count {
            return key;
        }
        position -= count;
    }
    0
}

/// Adds to `needed` the buckets that may hold the minimum, the maximum, the median or the MAD.
fn choose(float: Float, finite: &[Bucket], needed: &mut Vec<Bucket>) -> LeftOut {
    let middle = finite.iter().map(|bucket| bucket.count).sum::<u64>().saturating_sub(1) / 2;
    let centre = nth(finite, middle, |bucket| float.rank(bucket.low));
    let side = |bucket: &Bucket| float.rank(bucket.low).cmp(&centre);
    let mut left_out = LeftOut::default();
    let Some(median) = finite.iter().find(|bucket| side(bucket).is_eq()) else { return left_out };
    // Rounding keeps distances in order, so those of a bucket's ends bound those of its values.
    let nearest = |bucket: &Bucket| match side(bucket) {
        std::cmp::Ordering::Less => float.distance(bucket.high, median.low),
        std::cmp::Ordering::Equal => 0,
        std::cmp::Ordering::Greater => float.distance(bucket.low, median.high),
    };
    let furthest = |bucket: &Bucket| {
        float.distance(bucket.low, median.high).max(float.distance(bucket.high, median.low))
    };
    let (least_mad, greatest_mad) = (nth(finite, middle, nearest), nth(finite, middle, furthest));
    for (number, bucket) in finite.iter().enumerate() {
        let (within, beyond) = (furthest(bucket) < least_mad, nearest(bucket) > greatest_mad);
        if number == 0 || number == finite.len() - 1 || side(bucket).is_eq() || !(within || beyond)
        {
            needed.push(*bucket);
        } else {
            left_out.count += bucket.count;
            left_out.below_median += if side(bucket).is_lt() { bucket.count } else { 0 };
            left_out.within_mad += if within { bucket.count } else { 0 };
        }
    }
    left_out
}

fn copy<const N: usize, V: Values + ?Sized>(
    values: &V,
    is_needed: impl Fn(u64) -> bool + Sync,
) -> Result<Vec<u64>, V::Error> {
    let add = |part: &mut Result<Vec<u64>, OutOfMemory>, piece: &[u8]| {
        let Ok(copied) = part else { return };
        match memory::reserve(copied, piece.len() / N) {
            Ok(()) => copied.extend(elements::<N>(piece).filter(|&bits| is_needed(bits))),
            Err(cause) => *part = Err(cause),
        }
    };
    let parts: Result<Vec<_>, _> = values.tally(|| Ok(Vec::new()), add)?.into_iter().collect();
    Ok(memory::concat(&parts?)?)
}

/// The summary, from the values that were copied and the counts of the others.
fn among(float: Float, mut values: Vec<u64>, left_out: LeftOut) -> Summary {
    let mut summary = Summary::default();
    for &bits in values.iter().filter(|&&bits| !float.is_finite(bits)) {
        summary.count_special(float, bits, 1);
    }
    values.retain(|&bits| float.is_finite(bits));
    values.iter_mut().for_each(|bits| *bits = float.rank(*bits));
    let Some((&min, &max)) = values.iter().min().zip(values.iter().max()) else { return summary };
    let finite = values.len() as u64 + left_out.count;
    let middle = |keys: &mut [u64], skipped: u64| {
        // Values that change between the passes would make the counts disagree.
        let position = ((finite - 1) / 2).saturating_sub(skipped) as usize;
        *keys.select_nth_unstable(position.min(keys.len() - 1)).1
    };
    let median = float.unrank(middle(&mut values, left_out.below_median));
    values.iter_mut().for_each(|rank| *rank = float.distance(float.unrank(*rank), median));
    let mad = middle(&mut values, left_out.within_mad);
    Summary { finite, min: float.unrank(min), max: float.unrank(max), median, mad, ..summary }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Counts the bytes that are read.
    struct Counted<'a>(&'a [u8], AtomicUsize);

    impl Values for Counted<'_> {
        type Error = OutOfMemory;

        fn bytes(&self) -> usize {
            self.0.len()
        }

        fn visit(
            &self,
            job: usize,
            jobs: usize,
            visit: &mut dyn FnMut(&[u8]),
        ) -> Result<(), OutOfMemory> {
            [self.0].visit(job, jobs, &mut |piece| {
                self.1.fetch_add(piece.len(), Relaxed);
                visit(piece);
            })
        }
    }

    /// Checks the summary against a sort, and gives the number of passes.
    fn passes(float: Float, values: &[u64]) -> usize {
        let size = float.dtype().size();
        let bytes: Vec<u8> =
            values.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect();
        let counted = Counted(&bytes, AtomicUsize::new(0));
        let found = summarise_values(float, &counted).unwrap();

        let sorted = |mut values: Vec<u64>| {
            values.sort_unstable_by(|a, b| float.value(*a).total_cmp(&float.value(*b)));
            values
        };
        let finite = sorted(values.iter().copied().filter(|&b| float.is_finite(b)).collect());
        let count = |value: f64| values.iter().filter(|&&b| float.value(b) == value).count() as u64;
        let (middle, last) = ((finite.len() - 1) / 2, finite.len() - 1);
        let expected = Summary {
            finite: finite.len() as u64,
            nan: values.iter().filter(|&&bits| float.value(bits).is_nan()).count() as u64,
            positive_inf: count(f64::INFINITY),
            negative_inf: count(f64::NEG_INFINITY),
            min: finite[0],
            max: finite[last],
            median: finite[middle],
            mad: sorted(finite.iter().map(|&b| float.distance(b, finite[middle])).collect())
                [middle],
        };
        assert_eq!(found, expected, "{float:?}, {} values", values.len());
        counted.1.into_inner() / bytes.len()
    }

    #[test]
    fn any_distribution_gives_what_a_sort_gives_in_one_pass_or_two() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for round in 0..96 {
            let float = [Float::F16, Float::BF16, Float::F32, Float::F64][round % 4];
            let (centre, spread) =
                (rng.random_range(-2.0..2.0), rng.random_range(-9.0..2f64).exp());
            let count = FEW_VALUES + rng.random_range(0..9) - if round < 24 { 9 } else { 0 } + 1;
            let mut value =
                |_| match (round / 4 % 6, rng.sample::<f64, _>(rand_distr::StandardNormal)) {
                    (0, normal) => float.near(spread * normal),
                    (1, normal) => float.near(centre + spread * normal),
                    (2, normal) => float.near((4.0 * normal).round()),
                    (3, normal) => float.near(centre * normal.max(0.0)),
                    (4, normal) if normal > 1.0 => float.infinity() | float.sign(),
                    _ => rng.random::<u64>() >> (64 - float.bits()),
                };
            let values: Vec<u64> = (0..count).map(&mut value).collect();
            let expected = if float.bits() == 16 || count <= FEW_VALUES { 1 } else { 2 };
            assert_eq!(passes(float, &values), expected);
        }
    }

    #[test]
    fn values_that_crowd_into_one_bucket_are_not_copied() {
        let values: Vec<u64> =
            (0..MAX_COPIED + 9).map(|i| 0x3f80_0000 + i * 7919 % 60_001).collect();
        assert!(passes(Float::F32, &values) > 2);
    }
}
