// Reads and writes of scattered elements, for the fault injector.

#pragma once

#include "job.cuh"

// Calls `take` for this thread's part of the `job.groups` elements at `job.scratch`.
template <class Take>
DEVICE void listed(const Job& job, Take take) {
#pragma unroll 1
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < job.groups; i += gridDim.x * THREADS) {
        take(at<Element>(job.scratch)[i]);
    }
}

KERNEL(gather, 4) {
    listed(job, [](Element& it) { it.bits = load_element(it.address, u32(it.width)); });
}

KERNEL(scatter, 4) {
    listed(job, [](Element& it) { store_element(it.address, u32(it.width), it.bits); });
}
