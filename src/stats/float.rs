//! The four float formats, handled as bit patterns so that flush-to-zero modes change nothing.

use half::{bf16, f16};

use crate::dtype::DType;

/// A float format. Its values travel as the low bits of a `u64`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Float {
    F16,
    BF16,
    F32,
    F64,
}

impl Float {
    pub const fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::F32 => Some(Self::F32),
            DType::F64 => Some(Self::F64),
            _ => None,
        }
    }

    pub const fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
        }
    }

    pub const fn bits(self) -> u32 {
        self.dtype().size() as u32 * 8
    }

    pub const fn mantissa_bits(self) -> u32 {
        match self {
            Self::F16 => 10,
            Self::BF16 => 7,
            Self::F32 => 23,
            Self::F64 => 52,
        }
    }

    pub const fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    pub const fn infinity(self) -> u64 {
        self.sign() - (1 << self.mantissa_bits())
    }

    pub const fn magnitude(self, bits: u64) -> u64 {
        bits & (self.sign() - 1)
    }

    /// The biased exponent.
    pub const fn exponent(self, bits: u64) -> u64 {
        self.magnitude(bits) >> self.mantissa_bits()
    }

    pub const fn is_finite(self, bits: u64) -> bool {
        self.magnitude(bits) < self.infinity()
    }

    pub const fn is_nan(self, bits: u64) -> bool {
        self.magnitude(bits) > self.infinity()
    }

    /// An unsigned number that sorts as the values do, with NaNs beyond the infinities.
    pub const fn rank(self, bits: u64) -> u64 {
        let negative = 0u64.wrapping_sub(bits >> (self.bits() - 1));
        bits ^ (self.sign() | self.magnitude(negative))
    }

    /// The inverse of [`Self::rank`].
    pub const fn unrank(self, rank: u64) -> u64 {
        if rank & self.sign() == 0 {
            rank ^ (self.sign() | (self.sign() - 1))
        } else {
            rank ^ self.sign()
        }
    }

    pub fn value(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f64(),
            Self::BF16 => bf16::from_bits(bits as u16).to_f64(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    /// One of the two finite values next to `value`, or the last one if `value` is beyond them all.
    pub fn near(self, value: f64) -> u64 {
        let bits = match self {
            Self::F16 => f16::from_f32(value as f32).to_bits().into(),
            Self::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
        };
        bits & self.sign() | self.magnitude(bits).min(self.infinity() - 1)
    }

    /// |a − b| as torch computes it: 16-bit values are subtracted in f32 and rounded back.
    #[inline(always)]
    pub fn distance(self, a: u64, b: u64) -> u64 {
        self.magnitude(match self {
            Self::F16 => (f16::from_bits(a as u16) - f16::from_bits(b as u16)).to_bits().into(),
            Self::BF16 => (bf16::from_bits(a as u16) - bf16::from_bits(b as u16)).to_bits().into(),
            Self::F32 => (f32::from_bits(a as u32) - f32::from_bits(b as u32)).to_bits().into(),
            Self::F64 => (f64::from_bits(a) - f64::from_bits(b)).to_bits(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Float;

    #[test]
    fn ranks_sort_every_16_bit_value() {
        for float in [Float::F16, Float::BF16] {
            let sorted: Vec<u64> = (0..1 << 16).map(|rank| float.unrank(rank)).collect();
            assert!(sorted.iter().zip(0..).all(|(&bits, rank)| float.rank(bits) == rank));
            assert!(sorted.iter().all(|&b| float.is_nan(b) == float.value(b).is_nan()));
            assert!(sorted.iter().all(|&b| float.is_finite(b) == float.value(b).is_finite()));
            assert!(sorted.iter().map(|&b| float.value(b)).filter(|v| !v.is_nan()).is_sorted());
        }
    }
}
