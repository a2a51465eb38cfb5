#include "module.h"

#include "shim.h"

#include "../../kernels/bitmend.cu"

static_assert(THREADS == emulator::BLOCK_THREADS && LANES == emulator::WARP_THREADS);

const size_t emulator::JOB_BYTES = sizeof(Job);

#define ENTRY(kernel) {#kernel, [](const void* job) { kernel(*static_cast<const Job*>(job)); }}

CUfunc_st* emulator::find_kernel(const char* name) {
    static CUfunc_st kernels[] = {
        ENTRY(scan_exact), ENTRY(scan_zscore),  ENTRY(bare_read),   ENTRY(repair),
        ENTRY(seal),       ENTRY(stripes),      ENTRY(rebuild),     ENTRY(approximate),
        ENTRY(tally),      ENTRY(count_digits), ENTRY(pick_digits), ENTRY(largest_inside),
        ENTRY(gather),     ENTRY(scatter),      ENTRY(before_forward), ENTRY(after_forward),
    };
    for (CUfunc_st& kernel : kernels) {
        if (std::strcmp(kernel.name, name) == 0) return &kernel;
    }
    return nullptr;
}
