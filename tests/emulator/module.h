// The kernels of kernels/bitmend.cu, compiled for the host.

#pragma once

#include <cstddef>

// The driver's handle of a kernel.
struct CUfunc_st {
    const char* name;
    void (*thread)(const void* job);
};

namespace emulator {

extern const size_t JOB_BYTES;
CUfunc_st* find_kernel(const char* name);

}  // namespace emulator
