//! The vectors that the encoder XORs, for each instruction set.

macro_rules! lanes {
    ($vector:ident, $half:ty, $xor:ident) => {
        // SAFETY: a vector is plain bits, twice as many as its half has.
        unsafe impl crate::code::Lanes for $vector {
            type Half = $half;

            #[inline(always)]
            unsafe fn xor(self, other: Self) -> Self {
                // SAFETY: the caller has checked for the instruction set.
                unsafe { $xor(self, other) }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    lanes!(__m512i, __m256i, _mm512_xor_si512);
    lanes!(__m256i, __m128i, _mm256_xor_si256);
    lanes!(__m128i, u64, _mm_xor_si128);
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon {
    use std::arch::aarch64::*;

    lanes!(uint64x2_t, u64, veorq_u64);
}
