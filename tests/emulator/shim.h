// What the kernels need of CUDA, in plain C++. Each thread of a block is a fibre, which runs until
// it has to wait for others; see block.cpp. So atomics are ordinary operations here.

#pragma once

#include <cstdint>
#include <cstring>

namespace emulator {

// Device addresses are host addresses with this bit set. No host code can follow one.
constexpr uint64_t DEVICE_BIT = 1ull << 62;
constexpr unsigned BLOCK_THREADS = 256, WARP_THREADS = 32;

// The order in which blocks, warps and lanes take their turns.
enum class Order { forward, reverse, shuffled };

struct Index {
    unsigned x;
};

[[noreturn]] void fail(const char* what);
// Runs `thread(argument)` for each thread of each block.
void launch(unsigned blocks, Order order, void (*thread)(const void*), const void* argument);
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
// Blocks run one at a time. As on a GPU, each finds what the last one left.
#define __shared__ static
#define __syncthreads() void(emulator::barrier(false, __LINE__))
#define __syncthreads_or(vote) emulator::barrier(vote, __LINE__)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

template <class T>
T* at(unsigned long long address) {
    if (!(address & emulator::DEVICE_BIT)) emulator::fail("a kernel used a host address");
    if (address % alignof(T)) emulator::fail("a kernel used a misaligned address");
    return reinterpret_cast<T*>(address ^ emulator::DEVICE_BIT);
}

inline void __threadfence() {}
inline uint4 __ldcg(const uint4* source) { return *source; }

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

template <class T>
T atomicExch(T* target, T value) {
    const T old = *target;
    *target = value;
    return old;
}

template <class T>
T atomicAdd(T* target, T value) {
    return atomicExch(target, *target + value);
}

template <class T>
T atomicXor(T* target, T value) {
    return atomicExch(target, *target ^ value);
}

template <class T>
T atomicMax(T* target, T value) {
    return atomicExch(target, max(*target, value));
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
