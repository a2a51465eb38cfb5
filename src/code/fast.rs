//! The fast encoder. It gives the check words of [`super::encode_plainly`], nearly all by XORs.
//!
//! The check words depend only on the message's values at the 32 roots. α¹ to α³¹ are roots of 16
//! polynomials m of degree 16 whose coefficients are 0 and 1, and α⁰ is the root of x + 1. So the
//! tile's remainders by those 17 will do in its place, and a division by a binary polynomial takes
//! no field product.
//!
//! Squaring a binary polynomial only spreads it out: m(x)² = m(x²). So m(x¹⁶) is a multiple of m,
//! and dividing by it XORs whole vectors of 16 words. What is left is divided by m(x⁸), with vectors
//! of half the width, and so on down to m(x). Each of the 257 words that then remain, and each word
//! of the digest, adds its multiple of a constant row to the check words.

use super::encode::GENERATOR;
use super::field::{alpha, inverse, mul, times_alpha};
use super::{CHECK_WORDS, Check, DIGEST_WORDS};

/// The number of minimal polynomials besides x + 1, and their degree.
const DIVISORS: usize = 16;
const DEGREE: usize = 16;
/// The size of the widest vector.
const MAX_LANE_BYTES: usize = 64;
/// Those of the remainders by each m, of the remainder by x + 1, and of the digest.
const WORDS: usize = DIVISORS * DEGREE + 1 + DIGEST_WORDS;

/// A vector of 32-bit words.
///
/// # Safety
///
/// Any bits are a valid value. The size is 4 bytes, or else twice that of `Half` and at most 64.
pub(crate) unsafe trait Lanes: Copy {
    type Half: Lanes;

    /// # Safety
    ///
    /// The CPU has the instruction set of this type.
    unsafe fn xor(self, other: Self) -> Self;
}

macro_rules! integer_lanes {
    ($($integer:ty => $half:ty),*) => {$(
        // SAFETY: it is an integer of the right size.
        unsafe impl Lanes for $integer {
            type Half = $half;

            #[inline(always)]
            unsafe fn xor(self, other: Self) -> Self {
                self ^ other
            }
        }
    )*};
}

integer_lanes!(u64 => u32, u32 => u32);

/// Repeats `body` with a constant from 15 down to 0. Loops would not be unrolled this far, and only
/// with constant indices do vectors stay in registers and the divisors' zero terms cost nothing.
macro_rules! for_each_of_16 {
    ($index:ident, $body:expr) => {
        for_each_of_16!($index, $body, 15 14 13 12 11 10 9 8 7 6 5 4 3 2 1 0)
    };
    ($index:ident, $body:expr, $($value:literal)*) => {
        $({
            const $index: usize = $value;
            $body;
        })*
    };
}

/// The minimal polynomial of α²ⁱ⁺¹ without its leading term; bit n is the coefficient of xⁿ.
const fn divisor(i: usize) -> u16 {
    let (mut product, mut root) = ([0; DEGREE + 1], alpha(2 * i as u32 + 1));
    product[0] = 1;
    let mut degree = 0;
    while degree < DEGREE {
        product = times_root(product, root);
        (root, degree) = (mul(root, root), degree + 1);
    }
    let mut bits = 0;
    while degree > 0 {
        degree -= 1;
        bits = bits << 1 | product[degree];
    }
    bits
}

/// The product with x + `root`, for a polynomial whose last coefficient is zero.
const fn times_root<const N: usize>(mut polynomial: [u16; N], root: u16) -> [u16; N] {
    let mut i = N - 1;
    while i > 0 {
        polynomial[i] = polynomial[i - 1] ^ mul(polynomial[i], root);
        i -= 1;
    }
    polynomial[0] = mul(polynomial[0], root);
    polynomial
}

/// A polynomial modulo the generator, lowest degree first.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Row([u16; CHECK_WORDS]);

impl Row {
    const ZERO: Self = Self([0; CHECK_WORDS]);

    /// `self` + `factor` · `other`.
    const fn plus(mut self, factor: u16, other: &[u16; CHECK_WORDS]) -> Self {
        let mut i = 0;
        while i < CHECK_WORDS {
            self.0[i] ^= mul(factor, other[i]);
            i += 1;
        }
        self
    }

    const fn times_x(self) -> Self {
        let (mut moved, mut i) = (Self::ZERO, 1);
        while i < CHECK_WORDS {
            moved.0[i] = self.0[i - 1];
            i += 1;
        }
        moved.plus(self.0[CHECK_WORDS - 1], &GENERATOR)
    }

    /// Adds the polynomial that is x³⁴ at the root αʲ, and zero at the other roots. A tile's first
    /// word has that degree in the codeword.
    const fn with_root(self, j: u32) -> Self {
        // The generator divided by x + αʲ, and that quotient's value at αʲ.
        let (root, mut quotient) = (alpha(j), [0; CHECK_WORDS]);
        let (mut carry, mut value, mut i) = (1, 0, CHECK_WORDS);
        while i > 0 {
            i -= 1;
            quotient[i] = carry;
            value = mul(value, root) ^ carry;
            carry = GENERATOR[i] ^ mul(carry, root);
        }
        let wanted = alpha(j * (CHECK_WORDS + DIGEST_WORDS) as u32);
        self.plus(mul(wanted, inverse(value)), &quotient)
    }

    #[inline(always)]
    fn xor(&mut self, other: &Self) {
        for i in 0..CHECK_WORDS {
            self.0[i] ^= other.0[i];
        }
    }

    #[inline(always)]
    fn times_alpha(&mut self) {
        for symbol in &mut self.0 {
            *symbol = times_alpha(*symbol);
        }
    }
}

/// The check symbols that a 1 in each of the remaining words stands for.
static ROWS: [Row; WORDS] = {
    let (mut rows, mut word) = ([Row::ZERO; WORDS], 0);
    while word < DIVISORS * DEGREE {
        if word % DEGREE == 0 {
            // A root's square has the same minimal polynomial.
            let mut j = 2 * (word / DEGREE) as u32 + 1;
            while j < CHECK_WORDS as u32 {
                (rows[word], j) = (rows[word].with_root(j), 2 * j);
            }
        } else {
            rows[word] = rows[word - 1].times_x();
        }
        word += 1;
    }
    rows[word] = Row::ZERO.with_root(0);
    rows[word + 1] = Row(GENERATOR);
    rows[word + 2] = Row(GENERATOR).times_x();
    rows
};

/// The check words of a tile and its digest, on any CPU.
pub(crate) fn encode(tile: &[u8], digest: u64) -> Check {
    // SAFETY: integers need no instruction set.
    unsafe { encode_with::<u64>(tile, digest) }
}

/// The check words of a tile and its digest.
///
/// # Safety
///
/// The CPU has the instruction set of `V`.
#[inline(always)]
pub(crate) unsafe fn encode_with<V: Lanes>(tile: &[u8], digest: u64) -> Check {
    let block = DEGREE * size_of::<V>();
    let (lower, top) = tile.split_at(tile.len().saturating_sub(1) / block * block);
    let mut padded = [0; DEGREE * MAX_LANE_BYTES];
    padded[..top.len()].copy_from_slice(top);

    let mut words = [0; WORDS];
    for_each_of_16!(I, {
        // SAFETY: passed on from the caller.
        let rest = unsafe { remainder::<V, { divisor(I) }>(&padded, lower) };
        words[I * DEGREE..][..DEGREE].copy_from_slice(&rest);
    });
    let sum = |bytes: &[u8]| bytes.as_chunks().0.iter().fold(0, |s, w| s ^ u32::from_le_bytes(*w));
    let last = [sum(lower) ^ sum(&padded[..block]), digest as u32, (digest >> 32) as u32];
    words[DIVISORS * DEGREE..].copy_from_slice(&last);
    combine(&words)
}

/// The remainder by `M` of the block `top` followed, in falling degree, by the blocks of `lower`.
///
/// # Safety
///
/// As for [`encode_with`].
#[inline(always)]
unsafe fn remainder<V: Lanes, const M: u16>(top: &[u8], lower: &[u8]) -> [u32; DEGREE] {
    type Half<V> = <V as Lanes>::Half;
    let mut bytes = [0; DEGREE * MAX_LANE_BYTES];
    // SAFETY: passed on from the caller; an instruction set has its narrower vectors too.
    unsafe {
        let mut rest = load::<V>(top);
        for block in lower.rchunks_exact(DEGREE * size_of::<V>()) {
            rest = divide::<V, M>(rest, load(block));
        }
        store(rest, &mut bytes);
        halve::<V, M>(&mut bytes);
        halve::<Half<V>, M>(&mut bytes);
        halve::<Half<Half<V>>, M>(&mut bytes);
        halve::<Half<Half<Half<V>>>, M>(&mut bytes);
    }
    load::<u32>(&bytes).map(u32::from_le)
}

/// Turns a remainder of 16 vectors into one of 16 half vectors, unless they are single words.
///
/// # Safety
///
/// As for [`encode_with`].
#[inline(always)]
unsafe fn halve<V: Lanes, const M: u16>(bytes: &mut [u8]) {
    if const { size_of::<V>() > 4 } {
        let (low, high) = bytes.split_at(DEGREE * size_of::<V::Half>());
        // SAFETY: passed on from the caller.
        store(unsafe { divide::<V::Half, M>(load(high), load(low)) }, bytes);
    }
}

/// The remainder by `M` of 32 vectors, each of which is one coefficient.
///
/// # Safety
///
/// As for [`encode_with`].
#[inline(always)]
unsafe fn divide<V: Lanes, const M: u16>(high: [V; DEGREE], low: [V; DEGREE]) -> [V; DEGREE] {
    let mut terms = [low, high];
    for_each_of_16!(K, {
        let quotient = terms[1][K];
        for_each_of_16!(N, {
            if const { M >> N & 1 == 1 } {
                let term = &mut terms[(K + N) / DEGREE][(K + N) % DEGREE];
                // SAFETY: passed on from the caller.
                *term = unsafe { term.xor(quotient) };
            }
        });
    });
    terms[0]
}

#[inline(always)]
fn load<V: Lanes>(bytes: &[u8]) -> [V; DEGREE] {
    // SAFETY: the slice is long enough, and any bits are valid lanes.
    unsafe { bytes[..DEGREE * size_of::<V>()].as_ptr().cast::<[V; DEGREE]>().read_unaligned() }
}

#[inline(always)]
fn store<V: Lanes>(vectors: [V; DEGREE], bytes: &mut [u8]) {
    let target = bytes[..DEGREE * size_of::<V>()].as_mut_ptr();
    // SAFETY: the slice is long enough.
    unsafe { target.cast::<[V; DEGREE]>().write_unaligned(vectors) }
}

/// Σ word · row, for the low halves of the words and for the high ones. The rows are first summed
/// by the value of each 4-bit digit of their words, which leaves few products, all by α.
#[inline(always)]
fn combine(words: &[u32; WORDS]) -> Check {
    let mut sums = [[Row::ZERO; 16]; 8];
    for (word, row) in words.iter().zip(&ROWS) {
        for (digit, sums) in sums.iter_mut().enumerate() {
            sums[(word >> (4 * digit)) as usize % 16].xor(row);
        }
    }
    let mut halves = [Row::ZERO; 2];
    for (digit, sums) in sums.iter_mut().enumerate().rev() {
        let half = &mut halves[digit / 4];
        // Horner's rule over the bits. Each step folds the values with that bit onto those without.
        for bit in [8, 4, 2, 1] {
            half.times_alpha();
            for value in 0..bit {
                let sum = sums[bit + value];
                half.xor(&sum);
                sums[value].xor(&sum);
            }
        }
    }
    let mut check = [0; CHECK_WORDS];
    for (i, word) in check.iter_mut().enumerate() {
        *word = u32::from(halves[0].0[i]) | u32::from(halves[1].0[i]) << 16;
    }
    check
}
