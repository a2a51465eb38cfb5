//! The scan's inner loops, written once over cache lines.
//!
//! Everything here is inlined into the functions of [`super::isa`], which enable an instruction
//! set. The digest needs a widening multiply that compilers miss, so it goes through [`Sums`]; the
//! other loops are shaped so that the compiler turns each line into whole vectors.

use crate::backend::host::{Abreast, STREAMS};
use crate::code::{Keys, TILE_BYTES};
use crate::dtype::little_endian;
use crate::stats::{Bounds, Float};

const LINE: usize = 64;
/// A hardware prefetcher stops at each page boundary. Asking for the same line of the tile that will
/// be read next carries reads across, into the second-level cache.
const FAR_BYTES: usize = TILE_BYTES;
/// Tiles that are read side by side are also brought from there into the first level, this far ahead.
const NEAR_BYTES: usize = 512;

#[inline(always)]
fn prefetch(line: &[u8; LINE]) {
    fetch::<false>(line.as_ptr().wrapping_add(FAR_BYTES));
}

/// Asks for the cache lines of some words, which will be needed soon.
#[inline(always)]
pub(super) fn expect<T>(words: &[T]) {
    let (start, len) = (words.as_ptr().cast::<u8>(), size_of_val(words));
    for offset in (0..len).step_by(LINE).chain(len.checked_sub(1)) {
        fetch::<false>(start.wrapping_add(offset));
    }
}

#[inline(always)]
fn fetch<const NEAR: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAR {
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast());
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint that never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Calls `visit` with the number and the bytes of each line, in the order that reads fastest.
#[inline(always)]
fn each_line(lines: &[[u8; LINE]], mut visit: impl FnMut(usize, &[u8; LINE])) {
    // A whole tile has a known length, which spares the loop its bounds checks.
    if let Ok(lines) = <&[_; TILE_BYTES / LINE]>::try_from(lines) {
        let stride = lines.len() / STREAMS;
        for first in 0..stride {
            for stream in 0..STREAMS {
                let number = stream * stride + first;
                prefetch(&lines[number]);
                visit(number, &lines[number]);
            }
        }
    } else {
        for (number, line) in lines.iter().enumerate() {
            prefetch(line);
            visit(number, line);
        }
    }
}

/// Running 64-bit sums of products of 32-bit words.
///
/// # Safety
///
/// Its methods may be called only on a CPU that has the type's instruction set.
pub(super) trait Sums: Copy {
    unsafe fn zero() -> Self;
    unsafe fn add(self, line: &[u8; LINE], keys: &[u32; LINE / 4]) -> Self;
    unsafe fn total(self) -> u64;
}

/// Σ kᵢ·wᵢ over a tile, from line `first` on.
///
/// # Safety
///
/// The CPU has the instruction set of `S`.
#[inline(always)]
pub(super) unsafe fn keyed_sum<S: Sums>(keys: &Keys, tile: &[u8], first: usize) -> u64 {
    let (lines, rest) = tile.as_chunks::<LINE>();
    // SAFETY: the caller has checked for the instruction set.
    let total = unsafe {
        let mut sums = S::zero();
        let keys = &keys.words.as_chunks().0[first..];
        each_line(
            &lines[first..],
            #[inline(always)]
            |number, line| sums = sums.add(line, &keys[number]),
        );
        sums.total()
    };
    total.wrapping_add(keys.keyed_sum(lines.len() * LINE / 4, rest))
}

/// Σ kᵢ·wᵢ over each of several tiles. As far as the shortest goes, each key is loaded once for all.
///
/// # Safety
///
/// The CPU has the instruction set of `S`.
#[inline(always)]
pub(super) unsafe fn keyed_sums<S: Sums>(keys: &Keys, tiles: Abreast) -> [u64; STREAMS] {
    let common = tiles.iter().fold(TILE_BYTES, |len, tile| len.min(tile.len())) / LINE;
    let lines = tiles.map(|tile| &tile.as_chunks::<LINE>().0[..common]);
    // SAFETY: the caller has checked for the instruction set.
    unsafe {
        let (mut sums, mut totals) = ([S::zero(); STREAMS], [0; STREAMS]);
        for (number, &keys) in keys.words.as_chunks().0[..common].iter().enumerate() {
            for stream in 0..STREAMS {
                // Each of `lines` is as long as this loop.
                let line = lines[stream].get_unchecked(number);
                fetch::<false>(line.as_ptr().wrapping_add(STREAMS * FAR_BYTES));
                fetch::<true>(line.as_ptr().wrapping_add(NEAR_BYTES));
                sums[stream] = sums[stream].add(line, &keys);
            }
        }
        for stream in 0..STREAMS {
            totals[stream] = sums[stream].total();
        }
        for (total, tile) in totals.iter_mut().zip(tiles) {
            if tile.len() > common * LINE {
                *total = total.wrapping_add(keyed_sum::<S>(keys, tile, common));
            }
        }
        totals
    }
}

/// True if every element of a tile is finite and inside `bounds`.
#[inline(always)]
pub(super) fn contains(bounds: &Bounds, tile: &[u8]) -> bool {
    let (lines, rest) = tile.as_chunks::<LINE>();
    // A rank below `low` wraps round, so one running maximum tests both bounds.
    macro_rules! lines_inside {
        ($unsigned:ty, $signed:ty) => {{
            let mut furthest = [0; LINE / size_of::<$unsigned>()];
            each_line(
                lines,
                #[inline(always)]
                |_, line| {
                    for (furthest, element) in furthest.iter_mut().zip(line.as_chunks().0) {
                        let bits = <$signed>::from_le_bytes(*element);
                        let rank =
                            (bits ^ (bits >> (<$signed>::BITS - 1) | <$signed>::MIN)) as $unsigned;
                        *furthest = rank.wrapping_sub(bounds.low as $unsigned).max(*furthest);
                    }
                },
            );
            u64::from(furthest.into_iter().fold(0, <$unsigned>::max)) <= bounds.high - bounds.low
        }};
    }
    let inside = match bounds.float {
        Float::F16 | Float::BF16 => lines_inside!(u16, i16),
        Float::F32 => lines_inside!(u32, i32),
        Float::F64 => lines_inside!(u64, i64),
    };
    inside && bounds.float.dtype().elements(rest).all(|bits| bounds.contains(bits))
}

/// The XOR of a tile's 64-bit words: the least that can be done with every byte.
#[inline(always)]
pub(super) fn read(tile: &[u8]) -> u64 {
    let (lines, rest) = tile.as_chunks::<LINE>();
    let mut sums = [0; LINE / 8];
    each_line(
        lines,
        #[inline(always)]
        |_, line| {
            for (sum, word) in sums.iter_mut().zip(line.as_chunks().0) {
                *sum ^= u64::from_le_bytes(*word);
            }
        },
    );
    sums.into_iter().chain(rest.chunks(8).map(little_endian)).fold(0, |sum, word| sum ^ word)
}

impl Sums for u64 {
    #[inline(always)]
    unsafe fn zero() -> Self {
        0
    }

    #[inline(always)]
    unsafe fn add(self, line: &[u8; LINE], keys: &[u32; LINE / 4]) -> Self {
        line.as_chunks().0.iter().zip(keys).fold(self, |sum, (word, &key)| {
            sum.wrapping_add(u64::from(u32::from_le_bytes(*word)) * u64::from(key))
        })
    }

    #[inline(always)]
    unsafe fn total(self) -> u64 {
        self
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{LINE, Sums};

    /// The shuffle that takes words 1, 1, 3 and 3 of every four.
    const ODD: i32 = 0b11_11_01_01;

    /// `vpmuludq` multiplies the even words of two vectors; a shuffle brings down the odd ones.
    /// Some cores shift on only one port, and shuffle on two.
    macro_rules! sums {
        ($vector:ty, $zero:ident, $load:ident, $shuffle:ident, $mul:ident, $add:ident) => {
            impl Sums for $vector {
                #[inline(always)]
                unsafe fn zero() -> Self {
                    // SAFETY: the caller has checked for the instruction set.
                    unsafe { $zero() }
                }

                #[inline(always)]
                unsafe fn add(mut self, line: &[u8; LINE], keys: &[u32; LINE / 4]) -> Self {
                    for i in 0..LINE / size_of::<Self>() {
                        // SAFETY: as above; both unaligned loads stay inside their 64 bytes.
                        unsafe {
                            let words = $load(line.as_ptr().cast::<Self>().add(i));
                            let keys = $load(keys.as_ptr().cast::<Self>().add(i));
                            let odd = $mul($shuffle::<ODD>(words), $shuffle::<ODD>(keys));
                            self = $add(self, $add($mul(words, keys), odd));
                        }
                    }
                    self
                }

                #[inline(always)]
                unsafe fn total(self) -> u64 {
                    let lanes: [u64; size_of::<$vector>() / 8] =
                        // SAFETY: the sizes are equal, and any bits are valid integers.
                        unsafe { std::mem::transmute(self) };
                    lanes.into_iter().fold(0, u64::wrapping_add)
                }
            }
        };
    }

    sums!(
        __m256i,
        _mm256_setzero_si256,
        _mm256_loadu_si256,
        _mm256_shuffle_epi32,
        _mm256_mul_epu32,
        _mm256_add_epi64
    );
    sums!(
        __m512i,
        _mm512_setzero_si512,
        _mm512_loadu_si512,
        _mm512_shuffle_epi32,
        _mm512_mul_epu32,
        _mm512_add_epi64
    );
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon {
    use std::arch::aarch64::*;

    use super::{LINE, Sums};

    impl Sums for [uint64x2_t; 2] {
        #[inline(always)]
        unsafe fn zero() -> Self {
            // SAFETY: the caller has checked for NEON.
            unsafe { [vdupq_n_u64(0); 2] }
        }

        #[inline(always)]
        unsafe fn add(self, line: &[u8; LINE], keys: &[u32; LINE / 4]) -> Self {
            let [mut low, mut high] = self;
            for i in 0..LINE / 16 {
                // SAFETY: as above; both loads stay inside their 64 bytes.
                unsafe {
                    let words = vreinterpretq_u32_u8(vld1q_u8(line.as_ptr().add(16 * i)));
                    let keys = vld1q_u32(keys.as_ptr().add(4 * i));
                    low = vmlal_u32(low, vget_low_u32(words), vget_low_u32(keys));
                    high = vmlal_high_u32(high, words, keys);
                }
            }
            [low, high]
        }

        #[inline(always)]
        unsafe fn total(self) -> u64 {
            // SAFETY: the caller has checked for NEON.
            unsafe { vaddvq_u64(vaddq_u64(self[0], self[1])) }
        }
    }
}
