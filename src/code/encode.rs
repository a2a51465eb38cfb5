//! The encoder of the tile code: systematic Reed-Solomon over GF(2¹⁶), with roots α⁰ to α³¹.
//!
//! The low halves of a tile's 32-bit words make one codeword and the high halves another. By
//! rising degree a codeword holds 32 check words, the digest (low word first) and the tile's
//! words, so a short tile is simply a polynomial of lower degree.

use super::field::{alpha, mul};
use super::{CHECK_WORDS, Check, words};

/// The generator polynomial without its leading 1, lowest degree first.
const GENERATOR: [u16; CHECK_WORDS] = {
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

/// The check words by long division, as a textbook does it. The specification of [`encode`].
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

/// 32 symbols, four to a `u64`, lowest degree in the lowest bits.
type Packed = [u64; CHECK_WORDS / 4];

#[repr(align(64))]
struct Multiples([[Packed; 256]; 2]);

/// The generator times each value of a symbol's low byte, and of its high byte.
static MULTIPLES: Multiples = {
    let mut tables = [[[0; CHECK_WORDS / 4]; 256]; 2];
    // Multiplication is linear, so each row is an earlier one plus the row of its top bit. That
    // spares the compiler 16,000 multiplications.
    let mut bit = 0;
    while bit < 16 {
        let (table, top) = (&mut tables[bit / 8], 1 << (bit % 8));
        let mut i = 0;
        while i < CHECK_WORDS {
            table[top][i / 4] |= (mul(1 << bit, GENERATOR[i]) as u64) << (16 * (i % 4));
            i += 1;
        }
        let mut n = CHECK_WORDS / 4;
        while n < top * CHECK_WORDS / 4 {
            let (rest, word) = (n / (CHECK_WORDS / 4), n % (CHECK_WORDS / 4));
            table[top + rest][word] = table[top][word] ^ table[rest][word];
            n += 1;
        }
        bit += 1;
    }
    Multiples(tables)
};

/// The check words of a tile and its digest. Each step of the division is two table rows.
pub(crate) fn encode(tile: &[u8], digest: u64) -> Check {
    let divide = |half: u32| {
        message(tile, digest).fold([0; CHECK_WORDS / 4], |rest: Packed, word| {
            let [low, high] = ((word >> half) as u16 ^ (rest[7] >> 48) as u16).to_le_bytes();
            let (low, high) =
                (&MULTIPLES.0[0][usize::from(low)], &MULTIPLES.0[1][usize::from(high)]);
            std::array::from_fn(|i| {
                let carry = if i == 0 { 0 } else { rest[i - 1] >> 48 };
                (rest[i] << 16 | carry) ^ low[i] ^ high[i]
            })
        })
    };
    let (low, high) = (divide(0), divide(16));
    let symbol = |packed: &Packed, i: usize| u32::from((packed[i / 4] >> (16 * (i % 4))) as u16);
    std::array::from_fn(|i| symbol(&low, i) | symbol(&high, i) << 16)
}

#[cfg(test)]
mod tests {
    use super::super::field::evaluate;
    use super::*;

    #[test]
    fn both_encoders_give_codewords_that_vanish_at_every_root() {
        let tile: Vec<u8> = (0..1001u32).map(|i| (i * i % 251) as u8).collect();
        let digest = 0x0123_4567_89ab_cdef;
        let check = encode(&tile, digest);
        assert_eq!(check, encode_plainly(&tile, digest));
        for half in [0, 16] {
            let all = check.into_iter().chain([0x89ab_cdef, 0x0123_4567]).chain(words(&tile));
            let codeword: Vec<u16> = all.map(|word| (word >> half) as u16).collect();
            assert!((0..32).all(|root| evaluate(&codeword, alpha(root)) == 0));
        }
    }
}
