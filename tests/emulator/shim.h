// What the kernels need of CUDA, in plain C++. Each thread of a block is a fibre, which runs until
// it has to wait for others; see block.cpp. Only one runs at a time, so atomics are ordinary
// operations here, and memory is never seen out of order.

#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

namespace emulator {

// Device addresses are host addresses with this bit set, so that no host code can follow one. It is
// zero once `emulator_use_host_memory` has been called.
inline uint64_t device_bit = 1ull << 62;
constexpr unsigned BLOCK_THREADS = 256, WARP_THREADS = 32;

// The sanitizer watches the bounds of static arrays, and not of those that each thread has.
#ifdef __SANITIZE_ADDRESS__
constexpr bool CAN_INTERLEAVE = false;
#define __shared__ static
#else
constexpr bool CAN_INTERLEAVE = true;
// Blocks that are interleaved run on different threads. As on a GPU, each finds what another left.
#define __shared__ static thread_local
#endif

struct Index {
    unsigned x;
};

[[noreturn]] void fail(const char* what);
// Runs `thread` for each thread of each block, one block after the other.
void launch(unsigned blocks, const std::function<void()>& thread);

// The fibres of one block, which last for good. `pause` is called wherever other blocks may run.
struct Block;
Block* new_block(std::function<void()> pause);
void run_block(Block* block, unsigned number, unsigned blocks, const std::function<void()>& thread);
// Lets other blocks run, if they are interleaved.
void step();
// Waits for the whole block, which must all come from this line. Answers the OR of their votes.
bool barrier(bool vote, int line);
// Waits for the whole warp. Answers the value of the lane `distance` away, by XOR.
uint64_t exchange(uint64_t value, unsigned distance);

}  // namespace emulator

inline emulator::Index threadIdx, blockIdx, gridDim;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, resident)
#define __syncthreads() void(emulator::barrier(false, __LINE__))
#define __syncthreads_or(vote) emulator::barrier(vote, __LINE__)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

template <class T>
T* at(unsigned long long address) {
    if (~address & emulator::device_bit) emulator::fail("a kernel used a host address");
    if (address % alignof(T)) emulator::fail("a kernel used a misaligned address");
    return reinterpret_cast<T*>(address ^ emulator::device_bit);
}

inline void __threadfence() { emulator::step(); }

template <class T>
T __ldcg(const T* source) {
    return *source;
}

inline unsigned long long __shfl_xor_sync(unsigned mask, unsigned long long value,
                                          unsigned distance) {
    if (mask != 0xffffffff) emulator::fail("only shuffles of a whole warp are emulated");
    return emulator::exchange(value, distance);
}

template <class T>
constexpr T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
    return a < b ? b : a;
}

template <class T, class Change>
T atomically(T* target, Change change) {
    emulator::step();
    const T old = *target;
    *target = change(old);
    return old;
}

template <class T>
T atomicExch(T* target, T value) {
    return atomically(target, [&](T) { return value; });
}

template <class T>
T atomicCAS(T* target, T expected, T value) {
    return atomically(target, [&](T old) { return old == expected ? value : old; });
}

template <class T>
T atomicAdd(T* target, T value) {
    return atomically(target, [&](T old) { return old + value; });
}

template <class T>
T atomicOr(T* target, T value) {
    return atomically(target, [&](T old) { return old | value; });
}

template <class T>
T atomicXor(T* target, T value) {
    return atomically(target, [&](T old) { return old ^ value; });
}

template <class T>
T atomicMax(T* target, T value) {
    return atomically(target, [&](T old) { return max(old, value); });
}

template <class To, class From>
To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline long long __double_as_longlong(double value) { return same_bits<long long>(value); }
