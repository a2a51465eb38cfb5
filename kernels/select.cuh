// Exact median and MAD of all tensors at once, by radix select: `tally`, then for each byte of the
// median and of the MAD, `count_digits` and `pick_digits`. The specification is src/stats.

#pragma once

#include "tables.cuh"

static_assert(BUCKETS == THREADS, "a thread looks after one bucket");

// `job.scratch`: a Summary for each group, a Selection for each, and then the group of each span.
struct Groups {
    Summary* summaries;
    Selection* selections;
    const u32* of_span;

    DEVICE explicit Groups(const Job& job)
        : summaries(at<Summary>(job.scratch)),
          selections(at<Selection>(job.scratch + job.groups * sizeof(Summary))),
          of_span(at<u32>(job.scratch + job.groups * (sizeof(Summary) + sizeof(Selection)))) {}
};

// `job.step` counts bytes from the top: 0 to 7 for the median, and 8 to 15 for the MAD.
DEVICE bool seeks_mad(const Job& job) { return job.step >= 8; }
DEVICE u32 digits_known(const Job& job) { return u32(job.step % 8); }

// Calls `take(bits)` for this thread's elements of a tile.
template <class Take>
DEVICE void elements(const Tile& tile, u32 width, Take take) {
    for (u32 offset = threadIdx.x * width; offset < tile.len; offset += THREADS * width) {
        take(load_element(tile.address + offset, width));
    }
}

DEVICE bool warp_has_elements(const Tile& tile) {
    return is_float(tile.dtype) && warp() * LANES * width_of(tile.dtype) < tile.len;
}

// Counts each kind of value, and finds the least and the greatest finite one.
KERNEL(tally, 4) {
    const Groups groups(job);
    sweep(Tables(job), [&](const Tile& tile) {
        if (!warp_has_elements(tile)) return;
        const Float format(tile.dtype);
        // A warp sees at most 1,024 elements, so the four counts share a word.
        u64 counts = 0, least = 0, greatest = 0;
        elements(tile, format.width, [&](u64 bits) {
            const bool finite = format.is_finite(bits);
            counts += 1ull << (finite                ? 0
                               : format.is_nan(bits) ? 16
                               : bits & format.sign  ? 48
                                                     : 32);
            least = max(least, finite ? ~format.rank(bits) : 0);
            greatest = max(greatest, finite ? format.rank(bits) : 0);
        });
        counts = warp_sum(counts);
        least = warp_max(least);
        greatest = warp_max(greatest);
        if (lane() != 0) return;
        const u32 group = groups.of_span[tile.span];
        Summary& summary = groups.summaries[group];
        const auto add = [&](u64& total, u32 shift) {
            if (u16(counts >> shift)) atomicAdd(&total, u64(u16(counts >> shift)));
        };
        add(summary.finite, 0), add(summary.nan, 16);
        add(summary.positive_inf, 32), add(summary.negative_inf, 48);
        atomicMax(&summary.min, least);
        atomicMax(&summary.max, greatest);
        if (warp() == 0) atomicExch(&groups.selections[group].dtype, u64(tile.dtype));
    });
}

// Among the keys that start with a group's prefix, counts each value of the next byte.
KERNEL(count_digits, 4) {
    __shared__ u32 counts[BUCKETS];
    const Groups groups(job);
    const u32 known = digits_known(job);
    counts[threadIdx.x] = 0;
    sweep(Tables(job), [&](const Tile& tile) {
        if (!is_float(tile.dtype) || known >= width_of(tile.dtype)) return;
        const Float format(tile.dtype);
        const u32 group = groups.of_span[tile.span], shift = 8 * (format.width - 1 - known);
        Selection& selection = groups.selections[group];
        const u64 prefix = selection.prefix, median = groups.summaries[group].median;
        elements(tile, format.width, [&](u64 bits) {
            if (!format.is_finite(bits)) return;
            const u64 key =
                (seeks_mad(job) ? format.distance(bits, median) : format.rank(bits)) >> shift;
            if (key >> 8 == prefix) atomicAdd(&counts[key % BUCKETS], 1u);
        });
        __syncthreads();
        if (counts[threadIdx.x]) {
            atomicAdd(&selection.counts[threadIdx.x], u64(counts[threadIdx.x]));
        }
        counts[threadIdx.x] = 0;
        __syncthreads();
    });
}

// Extends each group's prefix by the byte under which the middle key lies. One thread takes a
// group.
KERNEL(pick_digits, 4) {
    const Groups groups(job);
    const u32 known = digits_known(job);
    for (u32 group = blockIdx.x * THREADS + threadIdx.x; group < job.groups;
         group += gridDim.x * THREADS) {
        Summary& summary = groups.summaries[group];
        Selection& selection = groups.selections[group];
        const Float format(u32(selection.dtype));
        if (summary.finite == 0 || known >= format.width) continue;
        u64 position = known == 0 ? (summary.finite - 1) / 2 : selection.position;
        u32 digit = 0;
        while (digit < BUCKETS - 1 && position >= selection.counts[digit]) {
            position -= selection.counts[digit++];
        }
        for (u64& count : selection.counts) count = 0;

        const u64 key = selection.prefix << 8 | digit;
        const bool complete = known + 1 == format.width;
        selection.position = position;
        selection.prefix = complete ? 0 : key;
        if (complete && seeks_mad(job)) summary.mad = key;
        if (complete && !seeks_mad(job)) summary.median = format.unrank(key);
    }
}

// Raises the answer to the largest magnitude that lies inside `job.bounds`.
KERNEL(largest_inside, 4) {
    const Tables tables(job);
    const Bounds bounds = job.bounds;
    sweep(tables, [&](const Tile& tile) {
        if (!warp_has_elements(tile)) return;
        const Float format(tile.dtype);
        u64 largest = 0;
        elements(tile, format.width, [&](u64 bits) {
            largest = max(largest, bounds.contains(format, bits) ? format.magnitude(bits) : 0);
        });
        largest = warp_max(largest);
        if (lane() == 0) atomicMax(&tables.status().answer, largest);
    });
}
