// The four float formats as bit patterns, their bounds, and the exponent repair.
// The specification is src/stats.

#pragma once

#include "prelude.cuh"

// In the order of `DType::ALL`.
enum DType : u32 { F16, BF16, F32, F64, BOOL, U8, I8, U16, I16, U32, I32, U64, I64 };

DEVICE bool is_float(u32 dtype) { return dtype <= F64; }

DEVICE u32 width_of(u32 dtype) {
    if (is_float(dtype)) return dtype == F64 ? 8 : dtype == F32 ? 4 : 2;
    return dtype >= U64 ? 8 : dtype >= U32 ? 4 : dtype >= U16 ? 2 : 1;
}

struct Float {
    u32 width, mantissa_bits;
    u64 sign, infinity;

    DEVICE explicit Float(u32 dtype)
        : width(width_of(dtype)),
          mantissa_bits(dtype == F16    ? 10
                        : dtype == BF16 ? 7
                        : dtype == F32  ? 23
                                        : 52),
          sign(1ull << (8 * width - 1)),
          infinity(sign - (1ull << mantissa_bits)) {}

    DEVICE u64 magnitude(u64 bits) const { return bits & (sign - 1); }
    DEVICE u32 exponent(u64 bits) const { return u32(magnitude(bits) >> mantissa_bits); }
    DEVICE bool is_finite(u64 bits) const { return magnitude(bits) < infinity; }
    DEVICE bool is_nan(u64 bits) const { return magnitude(bits) > infinity; }
    // An unsigned number that sorts as the values do.
    DEVICE u64 rank(u64 bits) const { return bits ^ (bits & sign ? sign | (sign - 1) : sign); }
    DEVICE u64 unrank(u64 rank) const { return rank ^ (rank & sign ? sign : sign | (sign - 1)); }

    // |a − b| of finite values as torch computes it: 16-bit ones are subtracted in f32 and rounded.
    DEVICE u64 distance(u64 a, u64 b) const {
        if (width == 8) {
            return magnitude(
                __double_as_longlong(__longlong_as_double(a) - __longlong_as_double(b)));
        }
        // With its mantissa lined up, an f16 is the f32 of its value times 2⁻¹¹², subnormals too.
        const u32 gap = 23 - mantissa_bits;
        const auto widen = [&](u64 bits) {
            return __uint_as_float(u32(magnitude(bits)) << gap | (bits & sign ? 0x80000000 : 0));
        };
        const u32 wide = __float_as_uint(widen(a) - widen(b)) & 0x7fffffff;
        if (gap == 0) return wide;
        const u32 nearest_even = (wide + (1u << (gap - 1)) - 1 + (wide >> gap & 1)) >> gap;
        return min(u64(nearest_even), infinity);
    }
};

// `Bounds::to_words`.
struct Bounds {
    u64 low, high, median, rest;

    DEVICE bool contains(const Float& format, u64 bits) const {
        const u64 rank = format.rank(bits);
        return (low <= rank) & (rank <= high);
    }

    DEVICE bool admits(const Float& format, u64 bits) const {
        const u32 special = u32(format.is_nan(bits)) | u32(bits == format.infinity) << 1 |
                            u32(bits == (format.infinity | format.sign)) << 2;
        return contains(format, bits) | ((special & u32(rest >> 16)) != 0);
    }

    // Of the single exponent flips that are admitted, the one nearest the typical exponent (ties:
    // the higher bit), or else the median.
    DEVICE u64 repair(const Float& format, u64 outlier) const {
        const u32 typical = u16(rest);
        u64 best = median;
        u32 best_gap = ~0u;
#pragma unroll 1
        for (u64 bit = 1ull << format.mantissa_bits; bit < format.sign; bit <<= 1) {
            const u64 candidate = outlier ^ bit;
            const u32 exponent = format.exponent(candidate);
            const u32 gap = max(exponent, typical) - min(exponent, typical);
            const bool better = admits(format, candidate) & (gap <= best_gap);
            best = better ? candidate : best;
            best_gap = better ? gap : best_gap;
        }
        return best;
    }
};
