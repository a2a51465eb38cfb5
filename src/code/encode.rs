//! The encoder of the tile code: systematic Reed-Solomon over GF(2¹⁶), with roots α⁰ to α³¹.
//!
//! The low halves of a tile's 32-bit words make one codeword and the high halves another. By
//! rising degree a codeword holds 32 check words, the digest (low word first) and the tile's
//! words, so a short tile is simply a polynomial of lower degree.

use super::field::{alpha, mul, shift};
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
struct Remainders([[Packed; 256]; 8]);

/// What each byte of four packed symbols leaves when it is moved up to x³² and divided by the
/// generator, for each of its values.
static REMAINDERS: Remainders = {
    let mut tables = [[[0; CHECK_WORDS / 4]; 256]; 8];
    // x³² modulo the generator, then x³³, and so on for each symbol.
    let mut power = GENERATOR;
    let mut bit = 0;
    while bit < 64 {
        let (table, top) = (&mut tables[bit / 8], 1 << (bit % 8));
        let mut i = 0;
        while i < CHECK_WORDS {
            table[top][i / 4] |= (shift(power[i], bit as u32 % 16) as u64) << (16 * (i % 4));
            i += 1;
        }
        // Division is linear, so each other row is an earlier one plus the row of its top bit.
        let mut n = CHECK_WORDS / 4;
        while n < top * CHECK_WORDS / 4 {
            let (rest, word) = (n / (CHECK_WORDS / 4), n % (CHECK_WORDS / 4));
            table[top + rest][word] = table[top][word] ^ table[rest][word];
            n += 1;
        }
        bit += 1;
        if bit % 16 == 0 {
            let (carry, mut i) = (power[CHECK_WORDS - 1], CHECK_WORDS);
            while i > 0 {
                i -= 1;
                power[i] = mul(carry, GENERATOR[i]) ^ if i > 0 { power[i - 1] } else { 0 };
            }
        }
    }
    Remainders(tables)
};

/// Four steps of the division at once: eight table rows, none of which waits for another.
#[inline(always)]
fn divide([a, b, c, d, e, f, g, top]: Packed, symbols: u64) -> Packed {
    let mut rest = [0, a, b, c, d, e, f, g];
    for (table, byte) in REMAINDERS.0.iter().zip((top ^ symbols).to_le_bytes()) {
        let [a, b, c, d, e, f, g, h] = table[usize::from(byte)];
        let [s, t, u, v, w, x, y, z] = rest;
        rest = [a ^ s, b ^ t, c ^ u, d ^ v, e ^ w, f ^ x, g ^ y, h ^ z];
    }
    rest
}

/// The check words of a tile and its digest.
pub(crate) fn encode(tile: &[u8], digest: u64) -> Check {
    // The message in groups of four words, the lowest of which starts with the digest.
    let (first, others) = tile.split_at(tile.len().min(8));
    let (whole, last) = others.as_chunks::<16>();
    let padded =
        |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u128::from(byte));
    let (mut low, mut high) = ([0; CHECK_WORDS / 4], [0; CHECK_WORDS / 4]);
    for number in (0..whole.len() + 2).rev() {
        let group = match whole.get(number.wrapping_sub(1)) {
            Some(bytes) => u128::from_le_bytes(*bytes),
            None if number == 0 => padded(first) << 64 | u128::from(digest),
            None => padded(last),
        };
        let halves = |two: u64| two & 0xffff | (two >> 16) & 0xffff_0000;
        let (below, above) = (group as u64, (group >> 64) as u64);
        low = divide(low, halves(below) | halves(above) << 32);
        high = divide(high, halves(below >> 16) | halves(above >> 16) << 32);
    }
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
