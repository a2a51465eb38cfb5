// Sealing, and the three tiers of policy `exact`. The specification is src/backend/host.
//
// Weights can change under a kernel, so each decision to write is taken on a copy of one tile.

#pragma once

#include "code.cuh"
#include "scan.cuh"

DEVICE void store_code(const Tables& tables, u32 tile, const Code& code) {
    // NVRTC 12.1 never finishes if it may merge these copies.
#pragma unroll 1
    for (u32 i = 0; i < CHECK_WORDS / 2; ++i) tables.code(tile)[i] = code.pairs[i];
    tables.code(tile)[CODE_WORDS - 1] = code.spare;
    tables.digest(tile) = code.digest;
}

DEVICE bool operator!=(const Code& a, const Code& b) {
    bool differ = a.digest != b.digest || a.spare != b.spare;
    for (u32 i = 0; i < CHECK_WORDS / 2; ++i) differ |= a.pairs[i] != b.pairs[i];
    return differ;
}

// A candidate beside the tile as it was found. Lives in shared memory.
struct Repair : Codeword {
    u32 as_found[TILE_WORDS];

    DEVICE bool load(const Tables& tables, u32 number) {
        const bool loaded = Codeword::load(tables, number);
        for (u32 i = threadIdx.x; i < TILE_WORDS; i += THREADS) as_found[i] = words[i];
        __syncthreads();
        return loaded;
    }

    // Logs how the tile differs from the confirmed candidate, and unless `tier` is UNWRITTEN writes
    // it back, check data too. Answers false, having done nothing, if it is read-only.
    DEVICE bool restore(const Tables& tables, u64 sealed_digest, Tier tier) {
        bool mine_differ = false;
        for (u32 i = threadIdx.x; i < word_count(); i += THREADS) {
            mine_differ |= words[i] != as_found[i];
        }
        const bool differs = __syncthreads_or(mine_differ);
        if (differs && tier != UNWRITTEN && !tile.writable) return false;

        const bool is_parity = tile.number >= tables.job.weight_tiles;
        const u32 width = width_of(tile.dtype);
#pragma unroll 1
        for (u32 offset = threadIdx.x * width; differs && offset < tile.len;
             offset += THREADS * width) {
            const u64 old_bits = element(as_found, offset, width),
                      new_bits = element(words, offset, width);
            if (old_bits == new_bits) continue;
            if (!is_parity) {
                tables.correct(tile, offset, old_bits, new_bits, tier);
            } else if (tier != UNWRITTEN) {
                store_element(tile.address + offset, width, new_bits);
            }
        }
        const Code& code = encode(sealed_digest);
        if (threadIdx.x == 0) {
            const bool stale = code != stored;
            const u64 damaged = u64(stale) + u64(is_parity && differs);
            if (damaged) atomicAdd(&tables.status().check_data, damaged);
            if (stale && tier != UNWRITTEN) store_code(tables, tile.number, code);
        }
        return true;
    }

  private:
    DEVICE static u64 element(const u32* source, u32 offset, u32 width) {
        if (width == 8) return u64(source[offset / 4 + 1]) << 32 | source[offset / 4];
        return source[offset / 4] >> 8 * (offset % 4) & ~0u >> (32 - 8 * width);
    }
};

// Tier 1, on the tiles that `scan_exact` marked. With none, each thread reads a word and returns.
//
// A mark is cleared only after its repair. So if graphs are replayed on two streams at once, both
// repair the tile, with the same words, and neither forward starts early.
KERNEL(repair, 2) {
    __shared__ Repair work;
    __shared__ u32 marked[THREADS];
    const Tables tables(job);
    if (!tables.base) return;
#pragma unroll 1
    for (u32 first = blockIdx.x; first < job.end_tile; first += THREADS * gridDim.x) {
        const u32 mine = first + threadIdx.x * gridDim.x;
        marked[threadIdx.x] = mine < job.end_tile && tables.dirty(mine);
        if (!__syncthreads_or(marked[threadIdx.x])) continue;
#pragma unroll 1
        for (u32 slot = 0; slot < THREADS; ++slot) {
            const u32 number = first + slot * gridDim.x;
            if (!marked[slot] || !work.load(tables, number)) continue;
            const u64 found = work.digest();
            u64 sealed = found;
            const bool whole =
                work.confirm(sealed) && work.restore(tables, sealed, job.repair ? CODE : UNWRITTEN);
            __threadfence();
            __syncthreads();
            if (threadIdx.x == 0) {
                tables.leave(number, whole ? 0 : found | 1);
                __threadfence();
                tables.dirty(number) = 0;
            }
        }
        __syncthreads();
    }
}

// Computes the check data of the tiles as they are now.
KERNEL(seal, 4) {
    __shared__ Codeword work;
    const Tables tables(job);
#pragma unroll 1
    for (u32 number = u32(job.first_tile) + blockIdx.x; number < job.end_tile;
         number += gridDim.x) {
        if (!work.load(tables, number)) continue;
        const Code& code = work.encode(work.digest());
        if (threadIdx.x == 0) store_code(tables, number, code);
    }
}

// The places of one tile's words in the stripe at `job.scratch`. They need not be aligned.
struct Stripe {
    u32* words;
    u32 period, first, shift;

    DEVICE Stripe(const Job& job, const Tile& tile)
        : words(at<u32>(job.scratch)),
          period(u32(job.parity_bytes / 4)),
          first(u32(tile.position % job.parity_bytes / 4)),
          shift(8 * u32(tile.position % 4)) {}

    DEVICE u32& place(u32 index) const {
        return words[first + index < period ? first + index : first + index - period];
    }

    DEVICE u32 read(u32 index) const {
        return u32((u64(place(index + 1)) << 32 | place(index)) >> shift);
    }

    DEVICE void fold_in(u32 index, u32 word) const {
        const u64 wide = u64(word) << shift;
        if (u32(wide)) atomicXor(&place(index), u32(wide));
        if (wide >> 32) atomicXor(&place(index + 1), u32(wide >> 32));
    }
};

// XORs tiles into the stripe. The weights alone give the parity; with the parity's tiles too, they
// give the XOR of all that is wrong in each place.
KERNEL(stripes, 4) {
    sweep(Tables(job), [&](const Tile& tile) {
        const Stripe stripe(job, tile);
        for (u32 i = threadIdx.x; 4 * i < tile.len; i += THREADS) stripe.fold_in(i, tile.word(i));
    });
}

// Tier 2, in one block, on the first tile. The stripe holds what is wrong, and is kept up to date.
// `job.step` says that all weights are confirmed: their parity then needs no digest to vouch for
// it.
KERNEL(rebuild, 1) {
    __shared__ Repair work;
    const Tables tables(job);
    const u32 number = u32(job.first_tile);
    if (!work.load(tables, number)) return;
    const Stripe errors(job, work.tile);
    for (u32 i = threadIdx.x; i < work.word_count(); i += THREADS) {
        work.words[i] ^= errors.read(i) & work.mask(i);
    }
    __syncthreads();
    u64 digest = work.digest();
    const bool trusted = job.step && number >= job.weight_tiles;
    if (!(work.confirm(digest) || trusted) || !work.restore(tables, digest, PARITY)) return;
    for (u32 i = threadIdx.x; i < work.word_count(); i += THREADS) {
        errors.fold_in(i, work.words[i] ^ work.as_found[i]);
    }
    if (threadIdx.x == 0) tables.leave(number, 0);
}

// Tier 3, in one block: the exponent repair of the first tile, which stays lost with a new digest.
KERNEL(approximate, 1) {
    __shared__ Codeword work;
    const Tables tables(job);
    const u32 number = u32(job.first_tile);
    if (!work.load(tables, number) || !work.tile.writable) return;
    const Bounds bounds = job.bounds;
    outliers(work.tile, bounds, [&](u32 offset, u64 bits) {
        tables.correct(work.tile, offset, bits, bounds.repair(Float(work.tile.dtype), bits),
                       EXPONENT);
    });
    if (!work.load(tables, number)) return;
    const u64 digest = work.digest();
    if (threadIdx.x == 0) tables.status().answer = tables.lost(number) = digest | 1;
}
