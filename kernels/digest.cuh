// The keys, the salt and the spare digest. The specification is src/code/digest.rs.

#pragma once

#include "prelude.cuh"

constexpr u32 TILE_BYTES = 16 * 1024;
constexpr u32 TILE_WORDS = TILE_BYTES / 4;
constexpr u32 CHECK_WORDS = 32;

DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// The keys of words 2·pair and 2·pair + 1 of a tile.
struct KeyPair {
    u32 even, odd;

    DEVICE u64 weigh(u32 first, u32 second) const { return u64(first) * even + u64(second) * odd; }
};

DEVICE KeyPair key_pair(u64 seed, u32 pair) {
    const u64 random = mix(seed + (pair + 1) * 0x9e3779b97f4a7c15);
    return {u32(random) | 1, u32(random >> 32) | 1};
}

DEVICE u64 salt(u64 seed, u32 tile, u32 len) {
    return mix(mix(~seed) ^ (u64(tile) << 16 | len)) | 1;
}

// What the spare digest has over the first one. `pairs` holds the check words, two to an element.
DEVICE u64 weigh_check(u64 seed, const u64* pairs) {
    u64 sum = 0;
#pragma unroll
    for (u32 i = 0; i < CHECK_WORDS / 2; ++i) {
        sum += key_pair(seed, i).weigh(u32(pairs[i]), u32(pairs[i] >> 32));
    }
    return sum;
}
