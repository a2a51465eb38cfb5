// All of Bitmend's kernels, as one module. `scripts/ptx` builds bitmend.ptx from this file, and the
// tests compile it as C++ against tests/emulator/shim.h.

#include "elements.cuh"
#include "forward.cuh"
#include "repair.cuh"
#include "scan.cuh"
#include "select.cuh"
