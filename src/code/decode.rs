//! The decoder of the tile code: Berlekamp-Massey, a Chien search, and Forney's formula.

use super::field::{alpha, evaluate, inverse, mul, shift};
use super::{CHECK_WORDS, Check, DIGEST_WORDS, Keys};

const MAX_ERRORS: usize = CHECK_WORDS / 2;
/// The degree of a tile's first word in the codeword.
const FIRST_WORD: usize = CHECK_WORDS + DIGEST_WORDS;

type Polynomial = [u16; CHECK_WORDS + 1];

/// A tile with the check data that the code covers.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Codeword {
    pub bytes: Vec<u8>,
    pub digest: u64,
    pub check: Check,
}

/// Mends up to 16 wrong words among a tile's bytes, digest and check words, as found.
///
/// `encoded` is what the encoder gives for those bytes and that digest. The answer is `None`
/// unless the mended digest confirms the mended bytes.
pub(crate) fn mend(keys: &Keys, tile: usize, found: Codeword, encoded: &Check) -> Option<Codeword> {
    let Codeword { mut bytes, mut digest, mut check } = found;
    let degrees = FIRST_WORD + bytes.len().div_ceil(4);
    for half in [0, 16] {
        // The codeword as found, modulo the generator, has the same syndromes and only 32 terms.
        let remainder = std::array::from_fn(|i| ((check[i] ^ encoded[i]) >> half) as u16);
        for (degree, error) in errors(&remainder, degrees)? {
            let error = u32::from(error) << half;
            if degree < CHECK_WORDS {
                check[degree] ^= error;
            } else if degree < FIRST_WORD {
                digest ^= u64::from(error) << (32 * (degree - CHECK_WORDS));
            } else {
                for (at, flip) in (4 * (degree - FIRST_WORD)..).zip(error.to_le_bytes()) {
                    if flip != 0 {
                        // The padding is not in memory, so it cannot be what went wrong.
                        *bytes.get_mut(at)? ^= flip;
                    }
                }
            }
        }
    }
    (keys.digest(tile, &bytes) == digest).then_some(Codeword { bytes, digest, check })
}

/// The degree and the value of each error in a codeword of `degrees` symbols.
fn errors(remainder: &[u16; CHECK_WORDS], degrees: usize) -> Option<Vec<(usize, u16)>> {
    if *remainder == [0; CHECK_WORDS] {
        return Some(Vec::new());
    }
    let syndromes = std::array::from_fn(|root| evaluate(remainder, alpha(root as u32)));
    let (locator, count) = locator(&syndromes);
    if count > MAX_ERRORS {
        return None;
    }
    let locator = &locator[..=count];
    let evaluator: Vec<u16> = (0..count).map(|n| convolve(locator, &syndromes, n)).collect();
    // x·Λ′(x) keeps the odd terms of Λ, since 2 = 0.
    let odd_terms: Vec<u16> = locator.iter().zip(0..).map(|(&c, i)| c * (i % 2)).collect();
    let value = |degree: usize| {
        let root = inverse(alpha(degree as u32));
        mul(evaluate(&evaluator, root), inverse(evaluate(&odd_terms, root)))
    };
    Some(roots(locator, degrees)?.into_iter().map(|degree| (degree, value(degree))).collect())
}

/// The coefficient of xⁿ in the product of `polynomial` and the syndromes.
fn convolve(polynomial: &[u16], syndromes: &[u16; CHECK_WORDS], n: usize) -> u16 {
    polynomial.iter().zip(syndromes[..=n].iter().rev()).fold(0, |sum, (&c, &s)| sum ^ mul(c, s))
}

/// The error locator Λ and the number of errors that it stands for.
fn locator(syndromes: &[u16; CHECK_WORDS]) -> (Polynomial, usize) {
    let mut current: Polynomial = std::array::from_fn(|i| u16::from(i == 0));
    // The locator before its degree last grew, 1 / its discrepancy, and the steps since.
    let (mut previous, mut scale, mut gap) = (current, 1, 1);
    let mut count = 0;
    for n in 0..CHECK_WORDS {
        let discrepancy = convolve(&current[..=count], syndromes, n);
        if discrepancy != 0 {
            let (before, factor) = (current, mul(discrepancy, scale));
            for (c, &p) in current[gap..].iter_mut().zip(&previous) {
                *c ^= mul(factor, p);
            }
            if 2 * count <= n {
                (count, previous, scale, gap) = (n + 1 - count, before, inverse(discrepancy), 0);
            }
        }
        gap += 1;
    }
    (current, count)
}

/// The degrees d at which Λ(α⁻ᵈ) = 0, if all of Λ's roots lie in the codeword.
fn roots(locator: &[u16], degrees: usize) -> Option<Vec<usize>> {
    // Reversed, the locator has its roots at αᵈ, and stepping d multiplies term i by αⁱ: a shift.
    let mut terms: Vec<u16> = locator.iter().rev().copied().collect();
    let mut found = Vec::new();
    for degree in 0..degrees {
        let mut sum = 0;
        for (term, i) in terms.iter_mut().zip(0..) {
            sum ^= *term;
            *term = shift(*term, i);
        }
        if sum == 0 {
            found.push(degree);
            if found.len() == locator.len() - 1 {
                return Some(found);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use rand::seq::index::sample;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::super::{TILE_BYTES, encode};
    use super::*;

    fn seal(keys: &Keys, bytes: &[u8]) -> Codeword {
        let digest = keys.digest(3, bytes);
        Codeword { bytes: bytes.to_vec(), digest, check: encode(bytes, digest) }
    }

    fn try_mend(keys: &Keys, found: Codeword) -> Option<Codeword> {
        let encoded = encode(&found.bytes, found.digest);
        mend(keys, 3, found, &encoded)
    }

    #[test]
    fn sixteen_wrong_words_anywhere_are_mended_and_more_are_never_mended_wrongly() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut refused = 0;
        for round in 0..400 {
            let keys = Keys::new(rng.random());
            let len =
                [rng.random_range(1..64), rng.random_range(1..TILE_BYTES), TILE_BYTES][round % 3];
            let bytes: Vec<u8> = (0..len).map(|_| rng.random()).collect();
            let (wrong, mut found) = (round % 25, seal(&keys, &bytes));
            for degree in sample(&mut rng, FIRST_WORD + len.div_ceil(4), wrong) {
                let error: u32 = rng.random();
                match degree {
                    0..CHECK_WORDS => found.check[degree] ^= error,
                    CHECK_WORDS..FIRST_WORD => {
                        found.digest ^= u64::from(error) << (degree % 2 * 32)
                    }
                    _ => (found.bytes[4 * (degree - FIRST_WORD)..].iter_mut())
                        .zip(error.to_le_bytes())
                        .for_each(|(byte, flip)| *byte ^= flip),
                }
            }
            match try_mend(&keys, found) {
                Some(mended) => assert_eq!(mended, seal(&keys, &bytes)),
                None => {
                    assert!(wrong > MAX_ERRORS, "{wrong} wrong words in {len} bytes");
                    refused += 1;
                }
            }
        }
        assert!(refused > 0);
    }

    #[test]
    fn zeroed_check_data_does_not_mend_a_short_tile_to_zeros() {
        let found = Codeword { bytes: vec![9; 8], digest: 0, check: [0; CHECK_WORDS] };
        assert_eq!(try_mend(&Keys::new(5), found), None);
    }

    #[test]
    fn a_correction_in_the_padding_fails() {
        let keys = Keys::new(5);
        let digest = keys.digest(3, &[1, 2, 3]);
        let found = Codeword { bytes: vec![1, 2, 3], digest, check: encode(&[1, 2, 3, 4], digest) };
        assert_eq!(try_mend(&keys, found), None);
    }
}
