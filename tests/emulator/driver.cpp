// A test double of libcuda, which runs Bitmend's kernels on the CPU.
//
// It is stricter than a driver wherever that exposes a mistake. Work runs as late as the rules
// allow, and streams in no helpful order. New memory holds rubbish. The host cannot follow a device
// address, and a copy must lie inside one allocation. A free waits for nothing, and poisons.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "device.h"
#include "module.h"
#include "shim.h"

using namespace emulator;

namespace {

using Lock = std::unique_lock<std::mutex>;
constexpr int RUBBISH = 0xcd;

CUcontext current() { return caller.contexts.empty() ? nullptr : caller.contexts.back(); }

CUresult admit(const char* name, bool needs_context) {
    if (caller.tracing) caller.trace.append(name).push_back(' ');
    if (caller.countdown && --caller.countdown == 0) return CUDA_ERROR_UNKNOWN;
    if (!driver.started) return CUDA_ERROR_NOT_INITIALIZED;
    return needs_context && !current() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUstream resolve(CUstream stream) {
    if (!stream) return &current()->streams.front();
    return stream->device == current() ? stream : nullptr;
}

// Ruins the captures that `ruined` picks, and answers whether there was one.
template <class Pick>
bool ruin_captures(Pick ruined) {
    bool any = false;
    for (CUstream_st& stream : current()->streams) {
        if (stream.capture && ruined(stream)) any = stream.capture->invalid = true;
    }
    return any;
}

// For the calls that NVIDIA names potentially unsafe during a capture.
bool forbidden_by_capture() {
    return ruin_captures([](auto&) { return caller.mode != CU_STREAM_CAPTURE_MODE_RELAXED; });
}

void block_while_held(Lock& lock) {
    CUcontext device = current();
    ++device->blocked;
    driver.released.wait(lock, [&] { return !device->held; });
    --device->blocked;
}

bool inside(const std::map<uint64_t, size_t>& blocks, uint64_t address, size_t len) {
    auto block = blocks.upper_bound(address);
    return block != blocks.begin() && (--block, address + len <= block->first + block->second);
}

char* on_host(CUdeviceptr address) { return at<char>(address); }

void* allocate(std::map<uint64_t, size_t>& blocks, size_t len, uint64_t bit) {
    void* start = nullptr;
    if (posix_memalign(&start, 256, len) != 0) return nullptr;
    blocks[uint64_t(start) | bit] = len;
    return std::memset(start, RUBBISH, len);
}

bool release(std::map<uint64_t, size_t>& blocks, uint64_t address) {
    const auto block = blocks.find(address);
    if (block == blocks.end()) return false;
    void* start = reinterpret_cast<void*>(address & ~DEVICE_BIT);
    explicit_bzero(start, block->second);
    std::free(start);
    blocks.erase(block);
    return true;
}

Order thread_order() {
    const std::string name = std::getenv("BITMEND_THREAD_ORDER") ?: "shuffled";
    if (name == "forward") return Order::forward;
    if (name == "reverse") return Order::reverse;
    if (name != "shuffled") fail("BITMEND_THREAD_ORDER must be forward, reverse or shuffled");
    return Order::shuffled;
}

}  // namespace

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error
#define CALL(needs_context)  \
    Lock lock(driver.mutex); \
    if (const CUresult refusal = admit(__func__, needs_context)) return refusal
#define CALL_ON(stream) \
    CALL(true);         \
    REQUIRE(stream = resolve(stream), INVALID_HANDLE)
#define UNSAFE_CALL() \
    CALL(true);       \
    REQUIRE(!forbidden_by_capture(), STREAM_CAPTURE_UNSUPPORTED)
#define ANSWER(target, value) return *(target) = (value), CUDA_SUCCESS

#pragma GCC visibility push(default)
extern "C" {

CUresult cuInit(unsigned flags) {
    Lock lock(driver.mutex);
    REQUIRE(flags == 0, INVALID_VALUE);
    if (!std::exchange(driver.started, true)) driver.add_device();
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
    ANSWER(text, "refused by the test double");
}
CUresult cuDriverGetVersion(int* version) { ANSWER(version, 12010); }

CUresult cuDeviceGetCount(int* count) {
    CALL(false);
    ANSWER(count, int(driver.devices.size()));
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    CALL(false);
    REQUIRE(size_t(ordinal) < driver.devices.size(), INVALID_DEVICE);
    ANSWER(device, ordinal);
}

CUresult cuDeviceGetName(char* name, int len, CUdevice) {
    CALL(false);
    // Bitmend knows the double by the first word.
    std::snprintf(name, len, "Emulated device (a test double, not a GPU)");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    CALL(false);
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) ANSWER(value, 3);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) ANSWER(value, 6);
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, INVALID_VALUE);
    ANSWER(value, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    CALL(false);
    ANSWER(context, &driver.devices.at(device));
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    CALL(false);
    REQUIRE(context, INVALID_CONTEXT);
    caller.contexts.push_back(context);
    return CUDA_SUCCESS;
}

// These two only restore what belongs to the thread, so they are not made to fail.
CUresult cuCtxPopCurrent_v2(CUcontext* context) {
    REQUIRE(*context = current(), INVALID_CONTEXT);
    caller.contexts.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    std::swap(*mode, caller.mode);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { ANSWER(context, current()); }

CUresult cuCtxSynchronize() {
    CALL(true);
    REQUIRE(!ruin_captures([](auto&) { return true; }), STREAM_CAPTURE_UNSUPPORTED);
    block_while_held(lock);
    auto& streams = current()->streams;
    std::for_each(streams.rbegin(), streams.rend(),
                  [](auto& stream) { stream.run_to(stream.queued); });
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    UNSAFE_CALL();
    REQUIRE(std::strstr(static_cast<const char*>(image), "\n.target sm_60"), INVALID_PTX);
    ANSWER(module, static_cast<CUmodule>(const_cast<void*>(image)));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    UNSAFE_CALL();
    const std::string parameter = std::string(name) + "_param_0[" + std::to_string(JOB_BYTES) + "]";
    REQUIRE(std::strstr(reinterpret_cast<const char*>(module), parameter.c_str()), NOT_FOUND);
    REQUIRE(*function = find_kernel(name), NOT_FOUND);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
    CALL(true);
    ANSWER(blocks, 1);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned rows, unsigned layers,
                        unsigned threads, unsigned height, unsigned depth, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
    CALL_ON(stream);
    REQUIRE(blocks > 0 && threads == BLOCK_THREADS && rows * layers * height * depth == 1,
            INVALID_VALUE);
    REQUIRE(shared_bytes == 0 && !extra, INVALID_VALUE);
    static const Order order = thread_order();
    const auto* first = static_cast<const uint64_t*>(arguments[0]);
    std::vector<uint64_t> job(first, first + JOB_BYTES / 8);
    stream->push([=] { launch(blocks, order, function->thread, job.data()); });
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t len) {
    UNSAFE_CALL();
    REQUIRE(len > 0, INVALID_VALUE);
    void* start = allocate(current()->memory, len, DEVICE_BIT);
    REQUIRE(start, OUT_OF_MEMORY);
    ANSWER(address, uint64_t(start) | DEVICE_BIT);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    UNSAFE_CALL();
    return release(current()->memory, address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostAlloc(void** start, size_t len, unsigned) {
    UNSAFE_CALL();
    REQUIRE(*start = allocate(current()->pinned, len, 0), OUT_OF_MEMORY);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
    UNSAFE_CALL();
    return release(current()->pinned, uint64_t(start)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    CALL(false);
    REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, INVALID_VALUE);
    for (const CUctx_st& device : driver.devices) {
        if (inside(device.memory, address, 1)) ANSWER(static_cast<int*>(value), device.ordinal);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t len, CUstream stream) {
    CALL_ON(stream);
    REQUIRE(inside(current()->memory, target, len), INVALID_VALUE);
    stream->push([=] { std::memset(on_host(target), byte, len); });
    return CUDA_SUCCESS;
}

// The source is staged at once, as pageable memory is.
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr target, const void* source, size_t len, CUstream stream) {
    CALL_ON(stream);
    REQUIRE(inside(current()->memory, target, len), INVALID_VALUE);
    std::string staged(static_cast<const char*>(source), len);
    stream->push(
        [target, staged = std::move(staged)] { staged.copy(on_host(target), staged.size()); });
    return CUDA_SUCCESS;
}

// A copy to pageable memory has to wait for the stream, and a trace shows that.
CUresult cuMemcpyDtoHAsync_v2(void* target, CUdeviceptr source, size_t len, CUstream stream) {
    CALL_ON(stream);
    REQUIRE(inside(current()->memory, source, len), INVALID_VALUE);
    const bool pageable = !inside(current()->pinned, uint64_t(target), len);
    REQUIRE(!ruin_captures([&](auto& other) { return pageable && &other == stream; }),
            STREAM_CAPTURE_UNSUPPORTED);
    stream->push([=] { std::memcpy(target, on_host(source), len); });
    if (pageable && caller.tracing) caller.trace += "(pageable) ";
    if (pageable) stream->run_to(stream->queued);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr target, CUdeviceptr source, size_t len, CUstream stream) {
    CALL_ON(stream);
    REQUIRE(inside(current()->memory, target, len) && inside(current()->memory, source, len),
            INVALID_VALUE);
    stream->push([=] { std::memcpy(on_host(target), on_host(source), len); });
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    CALL(true);
    // Streams that synchronise with the default one are not emulated.
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    ANSWER(stream, &current()->streams.emplace_back(CUstream_st{current()}));
}

CUresult cuStreamSynchronize(CUstream stream) {
    CALL_ON(stream);
    REQUIRE(!ruin_captures([&](auto& other) { return &other == stream; }),
            STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!forbidden_by_capture(), STREAM_CAPTURE_UNSUPPORTED);
    block_while_held(lock);
    stream->run_to(stream->queued);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    CALL_ON(stream);
    return stream->queue.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    CALL(true);
    ++current()->events;
    ANSWER(event, (new CUevent_st{current(), flags}));
}

CUresult cuEventDestroy_v2(CUevent event) {
    CALL(true);
    --event->device->events;
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    CALL_ON(stream);
    REQUIRE(event->device == current(), INVALID_HANDLE);
    // A driver allows this, but the host could then never wait for the event.
    REQUIRE(!ruin_captures([&](auto& other) { return &other == stream; }),
            STREAM_CAPTURE_UNSUPPORTED);
    event->time = std::make_shared<double>();
    stream->push([time = event->time] {
        const auto now = std::chrono::steady_clock::now().time_since_epoch();
        *time = std::chrono::duration<double, std::milli>(now).count();
    });
    event->stream = stream;
    event->position = stream->queued;
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    UNSAFE_CALL();
    block_while_held(lock);
    if (event->stream) event->stream->run_to(event->position);
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    CALL(true);
    for (CUevent event : {start, end}) {
        REQUIRE(event->stream && !(event->flags & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
        REQUIRE(event->stream->done >= event->position, NOT_READY);
    }
    ANSWER(milliseconds, float(*end->time - *start->time));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    CALL_ON(stream);
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(!ruin_captures([&](auto& other) { return &other == stream; }),
            STREAM_CAPTURE_ISOLATION);
    if (event->stream) {
        stream->push(
            [other = event->stream, position = event->position] { other->run_to(position); });
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    CALL_ON(stream);
    if (!stream->capture) ANSWER(status, CU_STREAM_CAPTURE_STATUS_NONE);
    ANSWER(status, stream->capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                            : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

// Only the strictest mode is emulated, which is torch's.
CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    REQUIRE(stream, STREAM_CAPTURE_UNSUPPORTED);
    CALL_ON(stream);
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_GLOBAL, INVALID_VALUE);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture = std::make_unique<CUgraph_st>();
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    CALL_ON(stream);
    auto capture = std::move(stream->capture);
    REQUIRE(capture, ILLEGAL_STATE);
    REQUIRE(!capture->invalid, STREAM_CAPTURE_INVALIDATED);
    ANSWER(graph, capture.release());
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    CALL(true);
    ANSWER(executable, new CUgraphExec_st{*graph});
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    CALL_ON(stream);
    for (const Work& node : executable->nodes) stream->push(node);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return delete executable, CUDA_SUCCESS; }

}  // extern "C"
#pragma GCC visibility pop
