// How a block reads a tile: each thread takes four pieces of 16 bytes, past its first-level cache.

#pragma once

#include "tables.cuh"

constexpr u32 PIECES = TILE_BYTES / 16 / THREADS;

DEVICE u32 piece_offset(u32 piece) { return 16 * (piece * THREADS + threadIdx.x); }

// One thread's part of a tile, padded with zeros.
struct Share {
    uint4 pieces[PIECES];

    DEVICE explicit Share(const Tile& tile) {
        const u64 address = tile.address;
        const u32 aligned_len = address % 16 == 0 ? tile.len : 0;
        if (aligned_len == TILE_BYTES) {
            // No branch between these, so that all four are in flight together.
#pragma unroll
            for (u32 i = 0; i < PIECES; ++i) {
                pieces[i] = __ldcg(at<uint4>(address + piece_offset(i)));
            }
            return;
        }
#pragma unroll
        for (u32 i = 0; i < PIECES; ++i) {
            const u32 offset = piece_offset(i), word = offset / 4;
            if (offset + 16 <= aligned_len) {
                pieces[i] = __ldcg(at<uint4>(address + offset));
            } else if (offset >= tile.len) {
                pieces[i] = {0, 0, 0, 0};
            } else {
                pieces[i] = {tile.word(word), tile.word(word + 1), tile.word(word + 2),
                             tile.word(word + 3)};
            }
        }
    }

    // Calls `take(i, first, second)` for each pair of words.
    template <class Take>
    DEVICE void pairs(Take take) const {
#pragma unroll
        for (u32 i = 0; i < PIECES; ++i) {
            take(2 * i, pieces[i].x, pieces[i].y);
            take(2 * i + 1, pieces[i].z, pieces[i].w);
        }
    }
};
