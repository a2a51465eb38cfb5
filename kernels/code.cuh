// The tile code, worked by a whole block on a private copy of one tile. The specification is
// src/code. Every method is called by all threads, and gives them all the same answer.
//
// Long division is serial, so check words come from syndromes instead: each warp evaluates an
// eighth of the tile, at one root for each lane.

#pragma once

#include "field.cuh"
#include "share.cuh"

constexpr u32 MAX_ERRORS = CHECK_WORDS / 2;
// The degree of a tile's first word. The check words and the digest come before it.
constexpr u32 FIRST_WORD = CHECK_WORDS + 2;
constexpr u32 SEGMENT = TILE_WORDS / WARPS;
static_assert(LANES == CHECK_WORDS, "a lane works on one root");

// A tile's check data as it is stored.
struct Code {
    u64 pairs[CHECK_WORDS / 2], spare, digest;

    DEVICE u32 check(u32 i) const { return u32(pairs[i / 2] >> 32 * (i % 2)); }
};

// Lives in shared memory.
struct Codeword {
    Tile tile;
    u64 seed;
    // The candidate: what the tile may have been when it was sealed.
    alignas(16) u32 words[TILE_WORDS];
    Code stored;

    // Copies a tile and its check data. Answers false if its descriptor or the seed is lost.
    DEVICE bool load(const Tables& tables, u32 number) {
        __syncthreads();
        if (threadIdx.x == 0) {
            tables.locate(number, tile);
            if (!tables.seed(seed)) tile.len = 0;
            stored.spare = tables.code(number)[CODE_WORDS - 1];
            stored.digest = tables.digest(number);
        }
        if (threadIdx.x < CHECK_WORDS / 2) {
            stored.pairs[threadIdx.x] = tables.code(number)[threadIdx.x];
        }
        __syncthreads();
        const Share share(tile);
#pragma unroll
        for (u32 i = 0; i < PIECES; ++i) {
            *reinterpret_cast<uint4*>(words + piece_offset(i) / 4) = share.pieces[i];
        }
        __syncthreads();
        return tile.len > 0;
    }

    DEVICE u32 word_count() const { return (tile.len + 3) / 4; }

    // The bits of a word that are not padding.
    DEVICE u32 mask(u32 index) const {
        return tile.len - 4 * index >= 4 ? ~0u : (1u << 8 * (tile.len % 4)) - 1;
    }

    DEVICE u64 digest() {
        u64 sum = 0;
        for (u32 pair = threadIdx.x; 2 * pair < word_count(); pair += THREADS) {
            sum += key_pair(seed, pair).weigh(words[2 * pair], words[2 * pair + 1]);
        }
        sum = warp_sum(sum);
        if (lane() == 0) sums[warp()] = sum;
        __syncthreads();
        u64 total = salt(seed, tile.number, tile.len);
        for (u32 i = 0; i < WARPS; ++i) total += sums[i];
        __syncthreads();
        return total;
    }

    // True if both stored digests are this one. The spare vouches for the check words.
    DEVICE bool is_sealed_with(u64 digest) const {
        return stored.digest == digest && stored.spare - weigh_check(seed, stored.pairs) == digest;
    }

    // Makes the candidate the tile as it was sealed, if it is that or within the code's reach of
    // it. `current` is the candidate's digest, before and after.
    DEVICE bool confirm(u64& current) {
        const u64 spare = stored.spare - weigh_check(seed, stored.pairs);
        if (current == stored.digest || current == spare) return true;
#pragma unroll 1
        for (u32 attempt = 0; attempt < (spare == stored.digest ? 1 : 2); ++attempt) {
            u64 claimed = attempt == 0 ? stored.digest : spare;
            if (mend(claimed)) {
                current = claimed;
                return true;
            }
        }
        return false;
    }

    // The check data that seals the candidate. Only thread 0 gets it.
    DEVICE const Code& encode(u64 current) {
        evaluate(current, false);
        // The check words are the polynomial that takes the same values, so that the sum vanishes.
        if (warp() == 0) {
            u32 word = 0;
#pragma unroll 1
            for (u32 r = 0; r < CHECK_WORDS; ++r) {
                word ^= mul_halves(syndromes[r], BASIS.rows[r][lane()]);
            }
            const u64 next = __shfl_xor_sync(0xffffffff, u64(word), 1);
            if (lane() % 2 == 0) fresh.pairs[lane() / 2] = next << 32 | word;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            fresh.digest = current;
            fresh.spare = current + weigh_check(seed, fresh.pairs);
        }
        return fresh;
    }

  private:
    Code fresh;
    u64 sums[WARPS];
    u32 partial[WARPS][LANES], syndromes[CHECK_WORDS];
    // Berlekamp-Massey's polynomials, and the number of errors that the locator stands for.
    u32 locator[CHECK_WORDS + 1], previous[CHECK_WORDS + 1], before[CHECK_WORDS + 1];
    u32 evaluator[MAX_ERRORS], count;
    // The errors of both halves.
    u32 degrees[2 * MAX_ERRORS], errors[2 * MAX_ERRORS], found;

    // The syndromes of the candidate with this digest, and the stored check words or zeros.
    DEVICE void evaluate(u64 claimed, bool with_check) {
        Horner segment{lane()};
        const u32 start = warp() * SEGMENT;
        for (u32 i = min(start + SEGMENT, word_count()); i > start; --i) segment.push(words[i - 1]);
        partial[warp()][lane()] = segment.value();
        __syncthreads();
        if (warp() == 0) {
            const u32 stride = alpha(lane() * SEGMENT);
            u32 message = 0;
#pragma unroll 1
            for (u32 i = WARPS; i-- > 0;) {
                message = mul_halves(message, stride) ^ partial[i][lane()];
            }
            Horner whole{lane()};
            whole.push(message);
            whole.push(u32(claimed >> 32));
            whole.push(u32(claimed));
#pragma unroll 1
            for (u32 i = CHECK_WORDS; i-- > 0;) whole.push(with_check ? stored.check(i) : 0);
            syndromes[lane()] = whole.value();
        }
        __syncthreads();
    }

    // Decodes, and keeps the result only if the mended digest confirms the mended words.
    DEVICE bool mend(u64& claimed) {
        evaluate(claimed, true);
        u32 total = 0;
#pragma unroll 1
        for (u32 half = 0; half < 32; half += 16) {
            if (!find_errors(half, total)) return false;
        }
        for (u32 i = 0; i < total; ++i) {
            const u32 degree = degrees[i];
            if (degree < CHECK_WORDS) continue;
            if (degree < FIRST_WORD) {
                claimed ^= u64(errors[i]) << 32 * (degree - CHECK_WORDS);
            } else if (errors[i] & ~mask(degree - FIRST_WORD)) {
                // The padding is not in memory, so it cannot be what went wrong.
                return false;
            }
        }
        toggle(total);
        if (digest() == claimed) return true;
        toggle(total);
        return false;
    }

    DEVICE void toggle(u32 total) {
        for (u32 i = 0; threadIdx.x == 0 && i < total; ++i) {
            if (degrees[i] >= FIRST_WORD) words[degrees[i] - FIRST_WORD] ^= errors[i];
        }
        __syncthreads();
    }

    // Adds the errors of one half to the list, which is `total` long.
    DEVICE bool find_errors(u32 half, u32& total) {
        if (threadIdx.x == 0) {
            find_locator(half);
            found = total;
        }
        __syncthreads();
        const u32 wanted = count;
        if (wanted > 0 && wanted <= MAX_ERRORS) {
            // Chien's search. Reversed, the locator has its roots at α^degree.
            constexpr u32 STRIDE = alpha(THREADS);
            u32 x = alpha(threadIdx.x);
            for (u32 degree = threadIdx.x; degree < FIRST_WORD + word_count(); degree += THREADS) {
                u32 value = x ^ locator[1];
#pragma unroll 1
                for (u32 i = 2; i <= wanted; ++i) value = mul(value, x) ^ locator[i];
                if (value == 0) degrees[atomicAdd(&found, 1u)] = degree;
                x = mul(x, STRIDE);
            }
        }
        __syncthreads();
        const bool solved = found == total + wanted;
        if (solved && threadIdx.x < wanted) {
            errors[total + threadIdx.x] = forney(degrees[total + threadIdx.x]) << half;
        }
        __syncthreads();
        total += wanted;
        return solved;
    }

    // The rest is the work of single threads.

    // The coefficient of xⁿ in the product of the locator and one half of the syndromes.
    DEVICE u32 convolve(u32 half, u32 n) const {
        u32 sum = 0;
#pragma unroll 1
        for (u32 i = 0; i <= min(count, n); ++i) {
            sum ^= mul(locator[i], syndromes[n - i] >> half & 0xffff);
        }
        return sum;
    }

    DEVICE void find_locator(u32 half) {
        for (u32 i = 0; i <= CHECK_WORDS; ++i) locator[i] = previous[i] = i == 0;
        count = 0;
        // 1 / the discrepancy when the locator's degree last grew, and the steps since.
        u32 scale = 1, gap = 1;
#pragma unroll 1
        for (u32 n = 0; n < CHECK_WORDS && count <= MAX_ERRORS; ++n, ++gap) {
            const u32 discrepancy = convolve(half, n);
            if (discrepancy == 0) continue;
            const u32 factor = mul(discrepancy, scale);
#pragma unroll 1
            for (u32 i = 0; i <= CHECK_WORDS; ++i) {
                before[i] = locator[i];
                if (i >= gap && previous[i - gap]) locator[i] ^= mul(factor, previous[i - gap]);
            }
            if (2 * count > n) continue;
            for (u32 i = 0; i <= CHECK_WORDS; ++i) previous[i] = before[i];
            count = n + 1 - count;
            scale = inverse(discrepancy);
            gap = 0;
        }
#pragma unroll 1
        for (u32 n = 0; n < min(count, MAX_ERRORS); ++n) evaluator[n] = convolve(half, n);
    }

    DEVICE u32 forney(u32 degree) const {
        const u32 root = alpha(65535 - degree);
        // x·Λ′(x) keeps the odd terms of Λ, since 2 = 0.
        u32 above = 0, below = 0;
#pragma unroll 1
        for (u32 i = count + 1; i-- > 0;) {
            above = mul(above, root) ^ (i < count ? evaluator[i] : 0);
            below = mul(below, root) ^ (i % 2 ? locator[i] : 0);
        }
        return mul(above, inverse(below));
    }
};
