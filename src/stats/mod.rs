//! Robust statistics: median and MAD, the bounds made from them, and the exponent repair.

mod bounds;
mod float;
mod radix;
mod select;
mod values;

pub(crate) use bounds::Bounds;
pub(crate) use float::Float;
pub(crate) use select::{summarise, summarise_values};
pub(crate) use values::Values;

/// A value past the threshold is a suspect if it is this many times the largest one inside it.
const SUSPECT_RATIO: f64 = 256.0;
/// With MAD = 0 all but the median is past the threshold, as in a pair of constants such as
/// (0.001, 1). This asks for more, and still sees the top exponent bit of f16.
const SUSPECT_RATIO_WITHOUT_SPREAD: f64 = 32_768.0;

/// What sealing learns about a float tensor. Values are bit patterns of its type, and are zero if
/// it holds no finite value.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Summary {
    pub finite: u64,
    pub nan: u64,
    pub positive_inf: u64,
    pub negative_inf: u64,
    pub min: u64,
    pub max: u64,
    /// The lower median of the finite values; −0 sorts before +0.
    pub median: u64,
    /// The lower median of |value − median|, each rounded to the tensor's type.
    pub mad: u64,
}

impl Summary {
    /// Counts values that are NaN or infinite.
    fn count_special(&mut self, float: Float, bits: u64, count: u64) {
        if float.is_nan(bits) {
            self.nan += count;
        } else if bits == float.infinity() {
            self.positive_inf += count;
        } else {
            self.negative_inf += count;
        }
    }

    /// The robust z-score of `bits`. It is infinite for NaN and Inf, and off the median if MAD is 0.
    pub fn z(&self, float: Float, bits: u64) -> f64 {
        let distance = (float.value(bits) - float.value(self.median)).abs();
        if !float.is_finite(bits) {
            f64::INFINITY
        } else if distance == 0.0 {
            0.0
        } else {
            distance / float.value(self.mad)
        }
    }

    /// True if `bits` looks flipped with no reference to compare it with. `largest_inside` is the
    /// largest magnitude that is within the threshold.
    pub fn is_suspect(&self, float: Float, bits: u64, largest_inside: u64) -> bool {
        if float.is_nan(bits) {
            true
        } else if !float.is_finite(bits) {
            // Masks hold infinities by the row, and a trainer's best loss starts as one with no
            // value beside it. A flip makes one among finite values.
            self.positive_inf + self.negative_inf == 1 && self.finite > 0
        } else if Bounds::ordinary(float).contains(bits) {
            false
        } else {
            let ratio = if self.mad == 0 { SUSPECT_RATIO_WITHOUT_SPREAD } else { SUSPECT_RATIO };
            // Beside nothing but zeros, as in a mask, no magnitude is out of scale.
            largest_inside != 0 && float.value(bits).abs() >= ratio * float.value(largest_inside)
        }
    }
}

/// The largest magnitude, as bits, among the values of `runs` that `bounds` admits as finite.
pub(crate) fn largest_inside(runs: &[&[u8]], bounds: &Bounds) -> u64 {
    let float = bounds.float;
    runs.iter()
        .flat_map(|run| float.dtype().elements(run))
        .filter(|&bits| bounds.contains(bits))
        .fold(0, |largest, bits| largest.max(float.magnitude(bits)))
}
