//! The keyed digest of a tile: cₜ + Σ kᵢ·wᵢ mod 2⁶⁴ over its 32-bit words.
//!
//! The keys are odd and under 2³², so one wrong word always changes the sum. They are drawn at
//! random when sealing, so any other pattern cancels with odds of at most 2⁻³¹.

use super::{Check, TILE_WORDS, words};

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// The SplitMix64 finaliser: a bijection that spreads every bit over the whole word.
pub(crate) const fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// One key for each word of a tile.
///
/// Keys are never stored. Deriving them from the seed takes microseconds, so each scan does it
/// afresh, and only the seed needs guarding.
#[repr(C, align(64))]
pub(crate) struct Keys {
    pub words: [u32; TILE_WORDS],
    seed: u64,
}

impl Keys {
    pub fn new(seed: u64) -> Self {
        let mut words = [0; TILE_WORDS];
        let mut state = seed;
        for pair in words.as_chunks_mut().0 {
            state = state.wrapping_add(GOLDEN_GAMMA);
            // This keeps the loop scalar. Vectors that lack a 64-bit product take twice as long.
            let random = mix(std::hint::black_box(state));
            *pair = [random as u32 | 1, (random >> 32) as u32 | 1];
        }
        Self { words, seed }
    }

    /// Σ kᵢ·wᵢ over the words of `bytes`, which start at word `first` of their tile.
    pub fn keyed_sum(&self, first: usize, bytes: &[u8]) -> u64 {
        dot_product(&self.words[first..], words(bytes))
    }

    /// cₜ, which is never zero. Without it, zeroed check data would be a valid seal of zeros.
    pub fn salt(&self, tile: usize, len: usize) -> u64 {
        mix(mix(!self.seed) ^ ((tile as u64) << 16 | len as u64)) | 1
    }

    /// The digest of the tile with this number.
    pub fn digest(&self, tile: usize, bytes: &[u8]) -> u64 {
        self.salt(tile, bytes.len()).wrapping_add(self.keyed_sum(0, bytes))
    }

    /// The second copy of a digest. It has the check words summed into it, so that a scan notices
    /// damage to them at no cost in memory.
    #[inline]
    pub fn spare(&self, digest: u64, check: &Check) -> u64 {
        digest.wrapping_add(dot_product(&self.words, check.iter().copied()))
    }
}

#[inline]
fn dot_product(keys: &[u32], words: impl Iterator<Item = u32>) -> u64 {
    words.zip(keys).fold(0, |sum, (word, &key)| sum.wrapping_add(u64::from(word) * u64::from(key)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_the_published_splitmix64_sequence_made_odd() {
        // The generator's first two outputs for seed 0 are e220a8397b1dcdaf and 6e789e6aa1b965f4.
        assert_eq!(Keys::new(0).words[..4], [0x7b1d_cdaf, 0xe220_a839, 0xa1b9_65f5, 0x6e78_9e6b]);
    }

    #[test]
    fn the_digest_of_zeros_depends_on_tile_and_length() {
        let keys = Keys::new(7);
        let [a, b, c] = [(0, 8), (1, 8), (0, 7)].map(|(t, len)| keys.digest(t, &vec![0; len]));
        assert!(a != 0 && a != b && a != c);
    }
}
