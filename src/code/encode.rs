//! The encoder of the tile code: systematic Reed-Solomon over GF(2¹⁶), with roots α⁰ to α³¹.
//!
//! The low halves of a tile's 32-bit words make one codeword and the high halves another. By
//! rising degree a codeword holds 32 check words, the digest (low word first) and the tile's
//! words, so a short tile is simply a polynomial of lower degree.

use super::field::{alpha, mul};
use super::{CHECK_WORDS, Check, words};

/// The generator polynomial without its leading 1, lowest degree first.
pub(super) const GENERATOR: [u16; CHECK_WORDS] = {
    let mut product = [0; CHECK_WORDS + 1];
    product[0] = 1;
    let mut root = 0;
    while root < CHECK_WORDS {
        let mut i = root + 1;
        while i > 0 {
            product[i] = product[i - 1] ^ mul(product[i], alpha(root as u32));
            i -= 1;
        }
        product[0] = mul(product[0], alpha(root as u32));
        root += 1;
    }
    *product.first_chunk().unwrap()
};

/// The message, highest degree first.
fn message(tile: &[u8], digest: u64) -> impl Iterator<Item = u32> {
    words(tile).rev().chain([(digest >> 32) as u32, digest as u32])
}

/// The check words by long division, as a textbook does it. The specification of [`super::encode`].
pub(crate) fn encode_plainly(tile: &[u8], digest: u64) -> Check {
    let mut check = [0; CHECK_WORDS];
    for word in message(tile, digest) {
        let quotient = word ^ check[CHECK_WORDS - 1];
        check.copy_within(..CHECK_WORDS - 1, 1);
        check[0] = 0;
        for (word, &g) in check.iter_mut().zip(&GENERATOR) {
            *word ^= u32::from(mul(quotient as u16, g))
                | u32::from(mul((quotient >> 16) as u16, g)) << 16;
        }
    }
    check
}

#[cfg(test)]
mod tests {
    use super::super::encode;
    use super::super::field::evaluate;
    use super::*;

    #[test]
    fn both_encoders_give_codewords_that_vanish_at_every_root() {
        let tile: Vec<u8> = (0..1001u32).map(|i| (i * i % 251) as u8).collect();
        let digest = 0x0123_4567_89ab_cdef;
        let check = encode(&tile, digest);
        for len in (0..50).chain([tile.len()]) {
            assert_eq!(encode(&tile[..len], digest), encode_plainly(&tile[..len], digest));
        }
        for half in [0, 16] {
            let all = check.into_iter().chain([0x89ab_cdef, 0x0123_4567]).chain(words(&tile));
            let codeword: Vec<u16> = all.map(|word| (word >> half) as u16).collect();
            assert!((0..32).all(|root| evaluate(&codeword, alpha(root)) == 0));
        }
    }
}
