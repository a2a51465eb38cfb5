// When queued work runs.
//
// By default it runs as late as the rules allow: a wait runs what it must and no more, one block at
// a time. On a device that is interleaved, a seed picks among the blocks of all streams' kernels,
// which change places at barriers, fences and atomics. A wait ends as soon as it may, so other
// streams' kernels can stand half done while the host goes on.

#pragma once

#include "device.h"

namespace emulator {

// Returns once the stream has done so many items.
void run_to(CUstream stream, uint64_t position);
// Runs all of a device's work.
void drain(CUcontext device);
// Drains a device, and interleaves its later work; with seed 0, no longer.
void interleave(CUcontext device, uint64_t seed);

}  // namespace emulator
