// The state of the driver's test double: devices, their memory, and streams of deferred work.

#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "api.h"

namespace emulator {
struct Caller;
class Schedule;
}  // namespace emulator

// One item on a stream. A kernel has `blocks`, and `run` is then the work of one of its threads.
struct Work {
    std::function<void()> run;
    unsigned blocks = 0;
    // It cannot start before this stream has done so many items.
    CUstream awaited = nullptr;
    uint64_t position = 0;
};

// Its destructor is called when no graph, and no launch of one, holds it any longer.
struct CUuserObject_st {
    std::shared_ptr<void> held;
};

struct CUgraph_st {
    // Each queues its work on the stream that the graph is launched on.
    std::vector<std::function<void(CUstream)>> nodes;
    std::vector<std::shared_ptr<void>> objects;
    // The rest matters while it is being captured.
    CUstreamCaptureMode mode;
    const emulator::Caller* capturer;
    // True once it is ruined.
    std::shared_ptr<bool> invalid = std::make_shared<bool>();
    // A node that was added directly, and that the stream does not yet follow.
    bool has_loose_node = false;
};

struct CUgraphExec_st : CUgraph_st {};

// Nothing on a stream runs until something waits for it; see schedule.h.
struct CUstream_st {
    CUcontext device;
    std::deque<Work> queue{};
    uint64_t queued = 0, done = 0;
    std::unique_ptr<CUgraph_st> capture{};

    void push(Work work);
};

struct CUevent_st {
    CUcontext device;
    unsigned flags;
    CUstream stream = nullptr;
    uint64_t position = 0;
    // When the stream reached it, in milliseconds.
    std::shared_ptr<double> time{};
    // The capture that it was last recorded in, while that is open.
    std::weak_ptr<bool> capture{};
};

// A device, and its primary context.
struct CUctx_st {
    int ordinal;
    // The first is the default stream. None is ever freed, so events can point to them.
    std::deque<CUstream_st> streams{};
    // Sizes by address.
    std::map<uint64_t, size_t> memory{}, pinned{};
    // The part of `memory` that belongs to another context, so that kernels cannot reach it.
    std::map<uint64_t, size_t> foreign{};
    size_t events = 0;
    // While it is full, no device memory can be allocated.
    bool full = false;
    // Set while its streams are interleaved.
    std::shared_ptr<emulator::Schedule> schedule{};
    // While it is held, all that waits for this device blocks.
    bool held = false;
    size_t blocked = 0;
};

namespace emulator {

// What a test sees of one thread.
struct Caller {
    std::vector<CUcontext> contexts;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    // The names of its calls, each followed by a space, if it is tracing.
    bool tracing = false;
    std::string trace;
    // The call that is to fail: 1 for the next, and 0 for none.
    uint64_t countdown = 0;
};

struct Driver {
    std::mutex mutex;
    std::condition_variable released;
    bool started = false;
    std::deque<CUctx_st> devices;

    CUcontext add_device() {
        CUcontext device = &devices.emplace_back(CUctx_st{int(devices.size())});
        device->streams.push_back({device});
        return device;
    }
};

// Never destroyed, since guards may be dropped while the process exits.
inline Driver& driver = *new Driver;
inline thread_local Caller caller;

}  // namespace emulator
