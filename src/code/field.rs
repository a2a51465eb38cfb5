//! Arithmetic in GF(2¹⁶) modulo x¹⁶ + x⁵ + x³ + x² + 1, in which α = x is primitive.
//!
//! It uses no logarithm tables: they would be 256 KiB of memory that nothing guards.

/// Reduces a polynomial of degree under 32.
#[inline]
const fn reduce(wide: u32) -> u16 {
    const fn fold(wide: u32) -> u32 {
        let high = wide >> 16;
        (wide & 0xffff) ^ high ^ (high << 2) ^ (high << 3) ^ (high << 5)
    }
    fold(fold(wide)) as u16
}

/// a·αⁿ, for n up to 16.
#[inline]
pub(super) const fn shift(a: u16, n: u32) -> u16 {
    reduce((a as u32) << n)
}

/// a·α, in a form that compilers vectorise.
#[inline(always)]
pub(super) const fn times_alpha(a: u16) -> u16 {
    a << 1 ^ (a as i16 >> 15) as u16 & const { alpha(16) }
}

/// An integer product is one without carries if its factors have only every third bit: at most six
/// ones are added in a place, and their carries stay in the two bits above it.
#[inline]
pub(super) const fn mul(a: u16, b: u16) -> u16 {
    const THIRD: u32 = 0x4924_9249;
    const fn thirds(x: u16) -> [u32; 3] {
        [x as u32 & THIRD, x as u32 & THIRD << 1, x as u32 & THIRD << 2]
    }
    let ([a0, a1, a2], [b0, b1, b2]) = (thirds(a), thirds(b));
    reduce(
        ((a0 * b0) ^ (a1 * b2) ^ (a2 * b1)) & THIRD
            | ((a0 * b1) ^ (a1 * b0) ^ (a2 * b2)) & THIRD << 1
            | ((a0 * b2) ^ (a1 * b1) ^ (a2 * b0)) & THIRD << 2,
    )
}

pub(super) const fn pow(mut base: u16, mut exponent: u32) -> u16 {
    let mut result = 1;
    while exponent > 0 {
        if exponent & 1 == 1 {
            result = mul(result, base);
        }
        base = mul(base, base);
        exponent >>= 1;
    }
    result
}

/// αⁿ.
pub(super) const fn alpha(n: u32) -> u16 {
    pow(2, n)
}

/// 1/a; zero for zero.
pub(super) const fn inverse(a: u16) -> u16 {
    pow(a, 65_534)
}

/// The value at `x` of the polynomial with these coefficients, lowest degree first.
pub(super) fn evaluate(coefficients: &[u16], x: u16) -> u16 {
    coefficients.iter().rev().fold(0, |sum, &c| mul(sum, x) ^ c)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alpha_generates_the_whole_field() {
        let mut a = 1;
        for n in 1..=65_535 {
            a = shift(a, 1);
            assert_eq!(a == 1, n == 65_535);
            for b in [0x2d, u16::MAX, n as u16] {
                let by_shifts = (0..16).filter(|i| b >> i & 1 == 1).map(|i| shift(a, i));
                assert_eq!(mul(a, b), by_shifts.fold(0, |sum, term| sum ^ term));
            }
        }
        assert!((1..=u16::MAX).step_by(97).all(|a| mul(a, inverse(a)) == 1));
    }
}
