//! A quick proof that a tile is beyond its code, so that a ruined model is reported without waiting
//! for the decoder to search every tile.
//!
//! Any syndromes have an error locator of degree 16 or less. It stands for real errors only if it has
//! as many roots as its degree, and so divides x^65536 − x. Twelve squarings tell that, where the
//! decoder tries 4,130 places. All products here are of whole rows, which compilers vectorise.

use super::field::{alpha, inverse, times_alpha};
use super::{CHECK_WORDS, Check};

const DEGREE: usize = CHECK_WORDS / 2;

/// Row i holds αⁱ raised to each of the roots' exponents.
static POWERS: [[u16; CHECK_WORDS]; CHECK_WORDS] = {
    let (mut rows, mut n) = ([[0; CHECK_WORDS]; CHECK_WORDS], 0);
    while n < CHECK_WORDS * CHECK_WORDS {
        let (i, root) = (n / CHECK_WORDS, n % CHECK_WORDS);
        rows[i][root] = alpha((i * root) as u32);
        n += 1;
    }
    rows
};

/// True only if [`super::mend`] would fail on a tile that has these check words and encodes to
/// `encoded`. It is true for nearly every tile of noise.
#[inline(always)]
pub(crate) fn is_hopeless(check: &Check, encoded: &Check) -> bool {
    for half in [16, 0] {
        let mut remainder = [0; CHECK_WORDS];
        for i in 0..CHECK_WORDS {
            remainder[i] = ((check[i] ^ encoded[i]) >> half) as u16;
        }
        let [locator @ .., leading] = locator(dot::<1, _, _>(&remainder, &POWERS));
        if leading != 0 && !splits(dot::<1, _, _>(&[inverse(leading)], &[locator])) {
            return true;
        }
    }
    false
}

/// Σ factorᴾ · row for a power P of 1 or 2, by Horner's rule over the bits of the factors.
#[inline(always)]
fn dot<const POWER: usize, const ROWS: usize, const LEN: usize>(
    factors: &[u16; ROWS],
    rows: &[[u16; LEN]; ROWS],
) -> [u16; LEN] {
    let mut sum = [0; LEN];
    for bit in 0..16 {
        let mut terms = [0; LEN];
        for (factor, row) in factors.iter().zip(rows) {
            let mask = ((factor << bit) as i16 >> 15) as u16;
            for i in 0..LEN {
                terms[i] ^= row[i] & mask;
            }
        }
        for i in 0..LEN {
            let moved = times_alpha(sum[i]);
            sum[i] = if POWER == 2 { times_alpha(moved) } else { moved } ^ terms[i];
        }
    }
    sum
}

/// A multiple of the error locator, lowest degree first. This is Berlekamp-Massey as Sarwate and
/// Shanbhag arranged it for hardware: one row holds the coming discrepancies and then the locator,
/// and each step moves it down by one.
#[inline(always)]
fn locator(syndromes: [u16; CHECK_WORDS]) -> [u16; DEGREE + 1] {
    let mut current = [0; 2 * CHECK_WORDS];
    current[..CHECK_WORDS].copy_from_slice(&syndromes);
    current[3 * DEGREE] = 1;
    // The row before the locator last grew, its discrepancy, and the steps less twice the degree.
    let (mut previous, mut scale, mut slack) = (current, 1, 0);
    for _ in 0..CHECK_WORDS {
        let (discrepancy, mut moved) = (current[0], [0; 2 * CHECK_WORDS]);
        moved[..2 * CHECK_WORDS - 1].copy_from_slice(&current[1..]);
        current = dot::<1, _, _>(&[scale, discrepancy], &[moved, previous]);
        if discrepancy != 0 && slack >= 0 {
            (previous, scale, slack) = (moved, discrepancy, -slack - 1);
        } else {
            slack += 1;
        }
    }
    *current[DEGREE..].first_chunk().unwrap()
}

/// True if x¹⁶ plus these lower terms has 16 different roots.
#[inline(always)]
fn splits(lower: [u16; DEGREE]) -> bool {
    // Modulo that polynomial: the square of each power of x, from which any square follows.
    let mut squares = [[0; DEGREE]; DEGREE];
    (0..DEGREE / 2).for_each(|i| squares[i][2 * i] = 1);
    let mut power = lower;
    for exponent in DEGREE..2 * DEGREE - 1 {
        if exponent % 2 == 0 {
            squares[exponent / 2] = power;
        }
        let mut next = dot::<1, _, _>(&[power[DEGREE - 1]], &[lower]);
        (1..DEGREE).for_each(|i| next[i] ^= power[i - 1]);
        power = next;
    }
    power = lower;
    for _ in DEGREE.ilog2()..16 {
        power = dot::<2, _, _>(&power, &squares);
    }
    power == std::array::from_fn(|i| u16::from(i == 1))
}

#[cfg(test)]
mod tests {
    use rand::seq::index::sample;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::super::{TILE_BYTES, TILE_WORDS, encode};
    use super::*;

    #[test]
    fn no_tile_within_reach_is_hopeless_and_those_beyond_it_are() {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        for round in 0..4000 {
            // The code is linear, so errors in a tile of zeros stand for those in any other.
            let (mut tile, mut check) = (vec![0; TILE_BYTES], [0; CHECK_WORDS]);
            let wrong = [round / 4 % DEGREE, DEGREE, DEGREE + 1, 2000][round % 4];
            let (half, in_check) = (16 * rng.random_range(0..2), wrong.min(round % 3));
            let mut error = || [1, rng.random_range(1..1u32 << 16)][round / 4 % 2] << half;
            let errors: Vec<u32> = (0..wrong).map(|_| error()).collect();
            check[..in_check].copy_from_slice(&errors[..in_check]);
            for (word, error) in sample(&mut rng, TILE_WORDS, wrong).iter().zip(&errors[in_check..])
            {
                tile[4 * word..][..4].copy_from_slice(&error.to_le_bytes());
            }
            assert_eq!(is_hopeless(&check, &encode(&tile, 0)), wrong > DEGREE, "{wrong} errors");
        }
    }
}
