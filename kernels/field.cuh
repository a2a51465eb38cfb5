// Arithmetic in GF(2¹⁶) modulo p = x¹⁶ + x⁵ + x³ + x² + 1, as in src/code/field.rs.

#pragma once

#include "digest.cuh"

// Takes 11 off the degree of a polynomial, or brings it under 16.
template <class T>
DEVICE constexpr T fold(T wide) {
    const T high = wide >> 16;
    return (wide & 0xffff) ^ high ^ high << 2 ^ high << 3 ^ high << 5;
}

// Integer products stand in for carry-less ones: with only every third bit set, no column sums to
// more than 6, so carries stop short of the next bit that counts.
DEVICE constexpr u32 mul(u32 a, u32 b) {
    constexpr u32 M0 = 0x49249249, M1 = M0 << 1, M2 = M0 << 2;
    const u32 a0 = a & M0, a1 = a & M1, a2 = a & M2, b0 = b & M0, b1 = b & M1, b2 = b & M2;
    return fold(fold(((a0 * b0 ^ a1 * b2 ^ a2 * b1) & M0) | ((a0 * b1 ^ a1 * b0 ^ a2 * b2) & M1) |
                     ((a0 * b2 ^ a1 * b1 ^ a2 * b0) & M2)));
}

// Multiplies both halves of a word.
DEVICE u32 mul_halves(u32 word, u32 factor) {
    return mul(word & 0xffff, factor) | mul(word >> 16, factor) << 16;
}

DEVICE constexpr u32 power(u32 base, u32 exponent) {
    u32 result = 1;
#pragma unroll 1
    for (; exponent > 0; exponent >>= 1) {
        if (exponent & 1) result = mul(result, base);
        base = mul(base, base);
    }
    return result;
}

DEVICE constexpr u32 alpha(u32 n) { return power(2, n); }
DEVICE constexpr u32 inverse(u32 a) { return power(a, 65534); }

// Evaluates both halves of a polynomial at α^root by Horner's rule, for a root under 32.
//
// The sums are kept modulo p⁴ = x⁶⁴ + x²⁰ + x¹² + x⁸ + 1, which p divides. There a step is one
// shift and one fold, with no product and no table.
struct Horner {
    u32 root;
    u64 low = 0, high = 0;

    DEVICE u64 shifted(u64 sum) const {
        const u64 over = sum >> 1 >> (63 - root);
        return sum << root ^ over ^ over << 8 ^ over << 12 ^ over << 20;
    }

    // Coefficients come highest degree first.
    DEVICE void push(u32 word) {
        low = shifted(low) ^ (word & 0xffff);
        high = shifted(high) ^ word >> 16;
    }

    DEVICE static u32 reduce(u64 sum) { return fold(fold(u32(fold(fold(fold(sum)))))); }
    DEVICE u32 value() const { return reduce(low) | reduce(high) << 16; }
};

// Lagrange's basis for the roots α⁰ to α³¹: row r is 1 at α^r and 0 at the others.
struct Basis {
    u16 rows[CHECK_WORDS][CHECK_WORDS] = {};
};

DEVICE constexpr Basis lagrange() {
    u32 generator[CHECK_WORDS + 1] = {1};
    for (u32 r = 0, root = 1; r < CHECK_WORDS; ++r, root = fold(root << 1)) {
        for (u32 i = r + 1; i > 0; --i) generator[i] = generator[i - 1] ^ mul(generator[i], root);
        generator[0] = mul(generator[0], root);
    }
    Basis basis;
    for (u32 r = 0, root = 1; r < CHECK_WORDS; ++r, root = fold(root << 1)) {
        // The generator divided by x − root, and the quotient's value at the root.
        u32 carry = 0, value = 0;
        for (u32 i = CHECK_WORDS; i-- > 0;) {
            carry = generator[i + 1] ^ mul(carry, root);
            basis.rows[r][i] = u16(carry);
            value = mul(value, root) ^ carry;
        }
        const u32 scale = inverse(value);
        for (u16& coefficient : basis.rows[r]) coefficient = u16(mul(coefficient, scale));
    }
    return basis;
}

// It only makes check words. Were it damaged, decodes would fail; the digest decides what is
// written.
__device__ constexpr Basis BASIS = lagrange();
