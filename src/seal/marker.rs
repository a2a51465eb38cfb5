//! What stands in a lost tile during an update, so that whatever derives from it can be found.
//!
//! For floats it is a signalling NaN: any arithmetic gives a NaN again, but no longer that one.
//! Integers have no such value, so they get a pattern that is recognised after copying, and after
//! adding anything small.

use crate::code::mix;
use crate::dtype::DType;
use crate::stats::Float;

/// So many integers in a row are near the pattern by a chance of 4⁻³².
const NEAR_RUN: usize = 32;

fn element(dtype: DType, index: usize) -> u64 {
    let random = mix(index as u64 + 1);
    match Float::of(dtype) {
        Some(float) => float.infinity() | 1,
        None if dtype == DType::Bool => random & 1,
        None if dtype.size() == 1 => random & 0xff,
        // Far from zero, where wide integers mostly are.
        None => (random >> 2 | 1 << 62) >> (64 - 8 * dtype.size()),
    }
}

/// How many integers in a row must equal the pattern for that to be no chance.
fn exact_run(dtype: DType) -> usize {
    if dtype == DType::Bool { 48 } else { 6usize.div_ceil(dtype.size()) }
}

/// The marker for a tile, unless that is too short to be told from other values.
pub(super) fn bytes(dtype: DType, len: usize) -> Option<Vec<u8>> {
    let (width, count) = (dtype.size(), len / dtype.size());
    let bytes = |index| element(dtype, index).to_le_bytes().into_iter().take(width);
    (Float::of(dtype).is_some() || count >= exact_run(dtype))
        .then(|| (0..count).flat_map(bytes).collect())
}

/// True if nothing at all was written over the marker.
pub(super) fn is_untouched(dtype: DType, now: &[u64]) -> bool {
    now.iter().enumerate().all(|(index, &bits)| bits == element(dtype, index))
}

/// The elements that still derive from the marker.
pub(super) fn left_in(dtype: DType, now: &[u64]) -> Vec<usize> {
    if let Some(float) = Float::of(dtype) {
        return (0..now.len()).filter(|&index| float.is_nan(now[index])).collect();
    }
    let unused = 64 - 8 * dtype.size();
    let distance = |index: usize| {
        ((now[index].wrapping_sub(element(dtype, index)) << unused) as i64).unsigned_abs()
    };
    let mut left = vec![false; now.len()];
    let near = if dtype == DType::Bool { (0, exact_run(dtype)) } else { (1 << 61, NEAR_RUN) };
    for (reach, needed) in [(0, exact_run(dtype)), near] {
        let close: Vec<bool> = (0..now.len()).map(|index| distance(index) <= reach).collect();
        let mut start = 0;
        for run in close.chunk_by(|a, b| a == b) {
            if run[0] && run.len() >= needed {
                left[start..][..run.len()].fill(true);
            }
            start += run.len();
        }
    }
    (0..now.len()).filter(|&index| left[index]).collect()
}
