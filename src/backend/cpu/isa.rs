//! Chooses an instruction set at run time, and builds the vector loops once for each.

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
use std::arch::aarch64::uint64x2_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256i, __m512i};
use std::fmt;

use super::vector;
use crate::backend::host::{Abreast, STREAMS};
use crate::code::{self, Check, Keys};
use crate::error::{Error, Result};
use crate::stats::Bounds;

/// An instruction set that the scan is built for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Isa {
    Avx512,
    Avx2,
    Neon,
    Portable,
}

impl Isa {
    /// All of them, the preferred ones first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// True if this CPU has it.
    pub fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2"),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            other => other == Self::Portable,
        }
    }

    /// The one that scans use on this CPU.
    pub fn best() -> Self {
        Self::ALL.into_iter().find(|isa| isa.is_available()).unwrap_or(Self::Portable)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Portable => "portable",
        })
    }
}

/// The vector loops of an instruction set that this CPU is known to have.
#[derive(Clone, Copy)]
pub(crate) struct Vectors {
    keyed_sum: unsafe fn(&Keys, &[u8]) -> u64,
    keyed_sums: unsafe fn(&Keys, Abreast) -> [u64; STREAMS],
    contains: unsafe fn(&Bounds, &[u8]) -> bool,
    read: unsafe fn(&[u8]) -> u64,
    encode: unsafe fn(&[u8], u64) -> Check,
    is_hopeless: unsafe fn(&Check, &Check) -> bool,
}

/// Inlines the loops into functions that may use the named features.
macro_rules! vectors {
    ($sums:ty, $encode:expr $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn keyed_sum(keys: &Keys, tile: &[u8]) -> u64 {
            // SAFETY: the caller has checked for the features that these sums need.
            unsafe { vector::keyed_sum::<$sums>(keys, tile, 0) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn keyed_sums(keys: &Keys, tiles: Abreast) -> [u64; STREAMS] {
            // SAFETY: as above.
            unsafe { vector::keyed_sums::<$sums>(keys, tiles) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn contains(bounds: &Bounds, tile: &[u8]) -> bool {
            vector::contains(bounds, tile)
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn read(tile: &[u8]) -> u64 {
            vector::read(tile)
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn encode(tile: &[u8], digest: u64) -> Check {
            #[allow(unused_unsafe, reason = "the portable encoder is safe")]
            // SAFETY: as above.
            unsafe { $encode(tile, digest) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn is_hopeless(check: &Check, encoded: &Check) -> bool {
            code::is_hopeless(check, encoded)
        }
        Vectors { keyed_sum, keyed_sums, contains, read, encode, is_hopeless }
    }};
}

impl Vectors {
    /// Those of [`Isa::best`].
    pub fn best() -> Self {
        Self::new(Isa::best()).expect("the best instruction set is an available one")
    }

    pub fn new(isa: Isa) -> Result<Self> {
        if !isa.is_available() {
            return Err(Error::Device(format!("this CPU has no {isa}")));
        }
        Ok(match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                vectors!(__m512i, code::encode_with::<__m512i>, "avx512f,avx512bw,avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => vectors!(__m256i, code::encode_with::<__m256i>, "avx2"),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Isa::Neon => vectors!([uint64x2_t; 2], code::encode_with::<uint64x2_t>, "neon"),
            _ => vectors!(u64, code::encode),
        })
    }

    /// Σ kᵢ·wᵢ over a tile.
    pub fn keyed_sum(&self, keys: &Keys, tile: &[u8]) -> u64 {
        // SAFETY: `new` has checked for the instruction set.
        unsafe { (self.keyed_sum)(keys, tile) }
    }

    /// The same over each of several tiles.
    pub(in crate::backend) fn keyed_sums(&self, keys: &Keys, tiles: Abreast) -> [u64; STREAMS] {
        // SAFETY: `new` has checked for the instruction set.
        unsafe { (self.keyed_sums)(keys, tiles) }
    }

    /// True if every element of a tile is finite and inside `bounds`.
    pub fn contains(&self, bounds: &Bounds, tile: &[u8]) -> bool {
        // SAFETY: `new` has checked for the instruction set.
        unsafe { (self.contains)(bounds, tile) }
    }

    /// The check words of a tile and its digest.
    pub fn encode(&self, tile: &[u8], digest: u64) -> Check {
        // SAFETY: `new` has checked for the instruction set.
        unsafe { (self.encode)(tile, digest) }
    }

    /// As [`code::is_hopeless`].
    pub fn is_hopeless(&self, check: &Check, encoded: &Check) -> bool {
        // SAFETY: `new` has checked for the instruction set.
        unsafe { (self.is_hopeless)(check, encoded) }
    }

    /// The XOR of a tile's 64-bit words.
    pub fn read(&self, tile: &[u8]) -> u64 {
        // SAFETY: `new` has checked for the instruction set.
        unsafe { (self.read)(tile) }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::code::TILE_BYTES;

    #[test]
    fn every_encoder_equals_the_long_division_at_any_length_and_alignment() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let bytes: Vec<u8> = (0..TILE_BYTES + 64).map(|_| rng.random()).collect();
        let edges = (6..=14).flat_map(|bits| (1 << bits) - 5..(1 << bits) + 5);
        let random: Vec<usize> = (0..30).map(|_| rng.random_range(0..TILE_BYTES)).collect();
        for len in (0..20).chain(edges).chain(random).filter(|&len| len <= TILE_BYTES) {
            let (tile, digest) = (&bytes[len % 61..][..len], rng.random());
            let expected = code::encode_plainly(tile, digest);
            for isa in Isa::ALL.into_iter().filter(|isa| isa.is_available()) {
                assert_eq!(
                    Vectors::new(isa).unwrap().encode(tile, digest),
                    expected,
                    "{isa} {len}"
                );
            }
        }
    }
}
