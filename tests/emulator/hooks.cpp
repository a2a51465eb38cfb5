// The handles that tests have on the double, beyond the driver's own interface.

#include "device.h"
#include "schedule.h"
#include "shim.h"

using namespace emulator;

#pragma GCC visibility push(default)
extern "C" {

// Answers the ordinal of a new device, which no other test will wait for.
size_t emulator_add_device() {
    std::lock_guard lock(driver.mutex);
    return driver.add_device()->ordinal;
}

void emulator_start_trace() {
    caller.trace.clear();
    caller.tracing = true;
}

// The names of this thread's calls since the trace started.
const char* emulator_stop_trace() {
    caller.tracing = false;
    return caller.trace.c_str();
}

// Makes this thread's nth call from now fail; 0 for none. Answers how far off the last one was.
size_t emulator_fail_call(size_t n) {
    const size_t left = caller.countdown;
    caller.countdown = n;
    return left;
}

// While a device is held, waits for it block. Answers how many are blocked.
size_t emulator_hold(size_t ordinal, bool held) {
    std::lock_guard lock(driver.mutex);
    driver.devices.at(ordinal).held = held;
    driver.released.notify_all();
    return driver.devices.at(ordinal).blocked;
}

// Runs what is queued, and interleaves later work by this seed; with 0, no longer. Answers false if
// this build cannot.
bool emulator_interleave(size_t ordinal, uint64_t seed) {
    std::lock_guard lock(driver.mutex);
    interleave(&driver.devices.at(ordinal), seed);
    return CAN_INTERLEAVE;
}

// While a device is full, allocations of its memory fail.
void emulator_fill(size_t ordinal, bool full) {
    std::lock_guard lock(driver.mutex);
    driver.devices.at(ordinal).full = full;
}

// Makes an allocation that of another context on the same device.
void emulator_disown(size_t ordinal, uint64_t address) {
    std::lock_guard lock(driver.mutex);
    CUctx_st& device = driver.devices.at(ordinal);
    device.foreign[address] = device.memory.at(address);
}

// The number of allocations and events that are alive on a device.
size_t emulator_resources(size_t ordinal) {
    std::lock_guard lock(driver.mutex);
    const CUctx_st& device = driver.devices.at(ordinal);
    return device.memory.size() + device.pinned.size() + device.events;
}

// For an engine that computes on the CPU and passes for one on a GPU: from now on all host memory
// is the first device's, and streams run their work at once. Call it before anything is allocated.
void emulator_use_host_memory() { device_bit = 0; }

// With these two, such an engine replays its own operations between the nodes of a graph.
size_t emulator_captured_nodes(CUstream stream) {
    std::lock_guard lock(driver.mutex);
    return stream->capture->nodes.size();
}

void emulator_launch_nodes(CUgraph graph, CUstream stream, size_t first, size_t end) {
    std::lock_guard lock(driver.mutex);
    if (!stream) stream = &driver.devices.front().streams.front();
    for (size_t i = first; i < end; ++i) graph->nodes.at(i)(stream);
}

}  // extern "C"
#pragma GCC visibility pop
