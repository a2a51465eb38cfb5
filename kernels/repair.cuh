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
        // Encoding takes as long as all the rest, so it is left out if the check data is whole.
        const bool stale = !is_sealed_with(sealed_digest);
        const u64 damaged = u64(stale) + u64(is_parity && differs);
        if (threadIdx.x == 0 && damaged) tables.count(&Status::check_data, damaged);
        if (stale && tier != UNWRITTEN) {
            const Code& code = encode(sealed_digest);
            if (threadIdx.x == 0) store_code(tables, tile.number, code);
        }
        return true;
    }

  private:
    DEVICE static u64 element(const u32* source, u32 offset, u32 width) {
        if (width == 8) return u64(source[offset / 4 + 1]) << 32 | source[offset / 4];
        return source[offset / 4] >> 8 * (offset % 4) & ~0u >> (32 - 8 * width);
    }
};

// Calls `take(tile, note)`, on all threads, for each of the block's tiles whose `note(tile)` is not
// zero. With none, each thread reads a word and returns.
template <class Note, class Take>
DEVICE void noted_tiles(const Job& job, Note note, Take take) {
    __shared__ u32 notes[THREADS];
    const u32 end = u32(job.end_tile), stride = gridDim.x;
#pragma unroll 1
    for (u32 first = u32(job.first_tile) + blockIdx.x; first < end; first += THREADS * stride) {
        const u32 mine = first + threadIdx.x * stride;
        notes[threadIdx.x] = mine < end ? note(mine) : 0;
        if (!__syncthreads_or(notes[threadIdx.x] != 0)) continue;
#pragma unroll 1
        for (u32 slot = 0, number = first; slot < THREADS && number < end;
             ++slot, number += stride) {
            if (notes[slot]) take(number, notes[slot]);
        }
        __syncthreads();
    }
}

// Tier 1, on the tiles that are marked.
//
// Scans on other streams may run meanwhile. A mark is cleared only once its tile is whole, so a scan
// that finds its mark gone may let its forward start. A lost tile stays marked, and each scan finds
// out for itself what has become of it.
KERNEL(repair, 2) {
    __shared__ Repair work;
    const Tables tables(job);
    if (tables.is_switched_off()) return;
    const auto mark_of = [&](u32 number) { return __ldcg(&tables.dirty(number)); };
    noted_tiles(job, mark_of, [&](u32 number, u32 mark) {
        tables.begin_turn(number);
        if (!work.load(tables, number)) return tables.end_turn(number);
        const u64 found = work.digest();
        // The host may be writing that word, and all threads must agree.
        const bool given_up = __syncthreads_or(tables.known(number) == (found | 1));
        u64 sealed = found;
        const bool whole = given_up ? work.is_sealed_with(found)
                                    : work.confirm(sealed) &&
                                          work.restore(tables, sealed, job.repair ? CODE : UNWRITTEN);
        tables.end_turn(number, [&] {
            tables.leave(number, whole ? 0 : found | 1);
            whole ? void(atomicCAS(&tables.dirty(number), mark, 0u)) : tables.mark(number);
        });
    });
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
        return u32((u64(__ldcg(&place(index + 1))) << 32 | __ldcg(&place(index))) >> shift);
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

// Tier 2, on the tiles that are lost. The stripe holds what is wrong, and is kept up to date. A tile
// that shares places with another may read them too early and fail; the host then runs this again.
// `job.step` says that all weights are confirmed: their parity then needs no digest to vouch for it.
KERNEL(rebuild, 1) {
    __shared__ Repair work;
    const Tables tables(job);
    const auto is_lost = [&](u32 number) { return u32(__ldcg(&tables.lost(number)) != 0); };
    noted_tiles(job, is_lost, [&](u32 number, u32) {
        tables.begin_turn(number);
        if (!work.load(tables, number)) return tables.end_turn(number);
        const Stripe errors(job, work.tile);
        for (u32 i = threadIdx.x; i < work.word_count(); i += THREADS) {
            work.words[i] ^= errors.read(i) & work.mask(i);
        }
        __syncthreads();
        u64 digest = work.digest();
        const bool trusted = job.step && number >= job.weight_tiles;
        const bool whole = (work.confirm(digest) || trusted) && work.restore(tables, digest, PARITY);
        for (u32 i = threadIdx.x; whole && i < work.word_count(); i += THREADS) {
            errors.fold_in(i, work.words[i] ^ work.as_found[i]);
        }
        tables.end_turn(number, [&] {
            if (whole) tables.leave(number, 0);
        });
    });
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
