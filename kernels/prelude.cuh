// The shape of every launch, and access to device memory at any alignment.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 LANES = 32;
constexpr u32 WARPS = 8;
constexpr u32 THREADS = WARPS * LANES;

#define DEVICE __device__ __forceinline__
// Every kernel takes one Job, in blocks of THREADS. `resident` blocks must fit on a multiprocessor.
#define KERNEL(name, resident) \
    extern "C" __global__ void __launch_bounds__(THREADS, resident) name(const Job job)

// Addresses stay integers until they are used, so that the emulator can keep its own address space.
#ifdef __CUDACC__
template <class T>
DEVICE T* at(u64 address) {
    return static_cast<T*>(__cvta_global_to_generic(address));
}
#endif

DEVICE u32 lane() { return threadIdx.x % LANES; }
DEVICE u32 warp() { return threadIdx.x / LANES; }

// Gives every lane of a warp the join of all their values.
template <class Join>
DEVICE u64 across_warp(u64 value, Join join) {
#pragma unroll
    for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(0xffffffff, value, distance));
    }
    return value;
}

DEVICE u64 warp_sum(u64 value) {
    return across_warp(value, [](u64 a, u64 b) { return a + b; });
}

DEVICE u64 warp_max(u64 value) {
    return across_warp(value, [](u64 a, u64 b) { return max(a, b); });
}

DEVICE u64 load_bytes(u64 address, u32 count) {
    u64 bits = 0;
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) bits |= u64(*at<u8>(address + i)) << 8 * i;
    return bits;
}

DEVICE u64 load_element(u64 address, u32 width) {
    if (width == 1 || (address & (width - 1))) return load_bytes(address, width);
    return width == 2 ? *at<u16>(address) : width == 4 ? *at<u32>(address) : *at<u64>(address);
}

// Stores an aligned element whole, so that a forward on another stream sees it old or new.
DEVICE void store_element(u64 address, u32 width, u64 bits) {
    if (width == 1 || (address & (width - 1))) {
#pragma unroll 1
        for (u32 i = 0; i < width; ++i) *at<u8>(address + i) = u8(bits >> 8 * i);
    } else if (width == 2) {
        *at<u16>(address) = u16(bits);
    } else if (width == 4) {
        *at<u32>(address) = u32(bits);
    } else {
        *at<u64>(address) = bits;
    }
}
