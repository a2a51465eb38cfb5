// What the double's entry points share.

#pragma once

#include <chrono>

#include "device.h"

namespace emulator {

using Lock = std::unique_lock<std::mutex>;

inline CUcontext current() { return caller.contexts.empty() ? nullptr : caller.contexts.back(); }

inline CUresult admit(const char* name, bool needs_context) {
    if (caller.tracing) caller.trace.append(name).push_back(' ');
    if (caller.countdown && --caller.countdown == 0) return CUDA_ERROR_UNKNOWN;
    if (!driver.started) return CUDA_ERROR_NOT_INITIALIZED;
    return needs_context && !current() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

inline CUstream resolve(CUstream stream) {
    if (!stream) return &current()->streams.front();
    return stream->device == current() ? stream : nullptr;
}

// An event stands for its stream's work so far.
inline void record(CUevent event, CUstream stream) {
    event->time = std::make_shared<double>();
    stream->push({[time = event->time] {
        const auto now = std::chrono::steady_clock::now().time_since_epoch();
        *time = std::chrono::duration<double, std::milli>(now).count();
    }});
    event->capture.reset();
    event->stream = stream;
    event->position = stream->queued;
}

}  // namespace emulator

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error
#define CALL(needs_context)  \
    Lock lock(driver.mutex); \
    if (const CUresult refusal = admit(__func__, needs_context)) return refusal
#define CALL_ON(stream) \
    CALL(true);         \
    REQUIRE(stream = resolve(stream), INVALID_HANDLE)
#define ANSWER(target, value) return *(target) = (value), CUDA_SUCCESS
