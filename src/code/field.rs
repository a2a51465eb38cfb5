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

#[inline]
pub(super) const fn mul(a: u16, b: u16) -> u16 {
    let (mut wide, mut bit) = (0, 0);
    while bit < 16 {
        wide ^= (a as u32) * (b as u32 & (1 << bit));
        bit += 1;
    }
    reduce(wide)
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
            assert_eq!(shift(a, 16), mul(a, 0x2d));
        }
        assert!((1..=u16::MAX).step_by(97).all(|a| mul(a, inverse(a)) == 1));
    }
}
