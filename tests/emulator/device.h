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

using Work = std::function<void()>;

struct CUgraph_st {
    std::vector<Work> nodes;
    bool invalid = false;
};

struct CUgraphExec_st : CUgraph_st {};

// Nothing on a stream runs until something waits for it, and then only as far as it must.
struct CUstream_st {
    CUcontext device;
    std::deque<Work> queue{};
    uint64_t queued = 0, done = 0;
    std::unique_ptr<CUgraph_st> capture{};

    void run_to(uint64_t position) {
        while (done < position) {
            const Work work = std::move(queue.front());
            queue.pop_front();
            work();
            ++done;
        }
    }

    void push(Work work) {
        if (capture) return capture->nodes.push_back(std::move(work));
        queue.push_back(std::move(work));
        ++queued;
    }
};

struct CUevent_st {
    CUcontext device;
    unsigned flags;
    CUstream stream = nullptr;
    uint64_t position = 0;
    // When the stream reached it, in milliseconds.
    std::shared_ptr<double> time{};
};

// A device, and its primary context.
struct CUctx_st {
    int ordinal;
    // The first is the default stream. None is ever freed, so events can point to them.
    std::deque<CUstream_st> streams{};
    // Sizes by address.
    std::map<uint64_t, size_t> memory{}, pinned{};
    size_t events = 0;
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
