// The types and constants of the CUDA driver that the double uses. With WITH_CUDA_H they come from
// NVIDIA's header instead, so that the compiler checks each signature and each value against it.

#pragma once

#include <cstddef>
#include <cstdint>

#ifdef WITH_CUDA_H
#include <cuda.h>
#define CONSTANT(name, value) static_assert(name == value)
#else
#define CONSTANT(name, value) constexpr unsigned name = value
using CUresult = unsigned;
using CUdevice_attribute = unsigned;
using CUpointer_attribute = unsigned;
using CUstreamCaptureMode = unsigned;
using CUstreamCaptureStatus = unsigned;
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUcontext = struct CUctx_st*;
using CUmodule = struct CUmod_st*;
using CUfunction = struct CUfunc_st*;
using CUstream = struct CUstream_st*;
using CUevent = struct CUevent_st*;
using CUgraph = struct CUgraph_st*;
using CUgraphExec = struct CUgraphExec_st*;
using CUgraphNode = struct CUgraphNode_st*;
using CUuserObject = struct CUuserObject_st*;
using CUhostFn = void (*)(void*);
using cuuint64_t = uint64_t;
#endif

CONSTANT(CUDA_SUCCESS, 0);
CONSTANT(CUDA_ERROR_INVALID_VALUE, 1);
CONSTANT(CUDA_ERROR_OUT_OF_MEMORY, 2);
CONSTANT(CUDA_ERROR_NOT_INITIALIZED, 3);
CONSTANT(CUDA_ERROR_INVALID_DEVICE, 101);
CONSTANT(CUDA_ERROR_INVALID_CONTEXT, 201);
CONSTANT(CUDA_ERROR_INVALID_PTX, 218);
CONSTANT(CUDA_ERROR_INVALID_HANDLE, 400);
CONSTANT(CUDA_ERROR_ILLEGAL_STATE, 401);
CONSTANT(CUDA_ERROR_NOT_FOUND, 500);
CONSTANT(CUDA_ERROR_NOT_READY, 600);
CONSTANT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900);
CONSTANT(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901);
CONSTANT(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, 904);
CONSTANT(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, 905);
CONSTANT(CUDA_ERROR_CAPTURED_EVENT, 907);
CONSTANT(CUDA_ERROR_UNKNOWN, 999);
CONSTANT(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16);
CONSTANT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75);
CONSTANT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76);
CONSTANT(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3);
CONSTANT(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9);
CONSTANT(CU_STREAM_NON_BLOCKING, 1);
CONSTANT(CU_EVENT_DISABLE_TIMING, 2);
CONSTANT(CU_STREAM_SET_CAPTURE_DEPENDENCIES, 1);
CONSTANT(CU_MEMHOSTALLOC_DEVICEMAP, 2);
CONSTANT(CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, 1);
CONSTANT(CU_STREAM_CAPTURE_MODE_GLOBAL, 0);
CONSTANT(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1);
CONSTANT(CU_STREAM_CAPTURE_MODE_RELAXED, 2);
CONSTANT(CU_STREAM_CAPTURE_STATUS_NONE, 0);
CONSTANT(CU_STREAM_CAPTURE_STATUS_ACTIVE, 1);
CONSTANT(CU_STREAM_CAPTURE_STATUS_INVALIDATED, 2);
