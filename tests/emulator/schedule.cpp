#include "schedule.h"

#include <semaphore.h>

#include <algorithm>
#include <random>
#include <thread>

#include "shim.h"

namespace emulator {
namespace {

// A block runs for up to 2 to this power of its steps before another may.
constexpr unsigned LONGEST_TURN = 11;

struct Signal {
    sem_t semaphore;

    Signal() { sem_init(&semaphore, 0, 0); }
    void post() { sem_post(&semaphore); }
    void wait() {
        while (sem_wait(&semaphore) != 0) continue;
    }
};

// Runs one block at a time on a thread of its own, which gives the block its own shared memory.
// Only one thread is ever awake: this one, or the one that gave it a turn.
struct Runner {
    CUstream stream = nullptr;
    unsigned number = 0;
    uint64_t steps_left = 0;
    Signal resumed, paused;

    Runner() {
        std::thread([this] {
            Block* block = new_block([this] {
                if (--steps_left > 0) return;
                paused.post();
                resumed.wait();
            });
            for (;;) {
                resumed.wait();
                const Work& kernel = stream->queue.front();
                run_block(block, number, kernel.blocks, kernel.run);
                stream = nullptr;
                paused.post();
            }
        }).detach();
    }

    // Answers true if the block has ended.
    bool run(uint64_t steps) {
        steps_left = steps;
        resumed.post();
        paused.wait();
        return !stream;
    }
};

std::vector<Runner*>& idle_runners = *new std::vector<Runner*>;

void complete(CUstream stream) {
    stream->queue.pop_front();
    ++stream->done;
}

}  // namespace

class Schedule {
  public:
    explicit Schedule(uint64_t seed) : random(seed) {}

    // Lets one stream make some progress.
    void step(CUcontext device) {
        std::vector<CUstream> ready;
        for (CUstream_st& stream : device->streams) {
            if (stream.queue.empty()) continue;
            const Work& next = stream.queue.front();
            if (!next.awaited || next.awaited->done >= next.position) ready.push_back(&stream);
        }
        CUstream stream = ready.at(random() % ready.size());
        const Work& work = stream->queue.front();
        if (work.blocks == 0) return work.run(), complete(stream);

        std::vector<Runner*>& blocks = running[stream];
        if (blocks.empty()) start(stream, blocks);
        const auto block = blocks.begin() + random() % blocks.size();
        if (!(*block)->run(1ull << random() % (LONGEST_TURN + 1))) return;
        idle_runners.push_back(*block);
        blocks.erase(block);
        if (blocks.empty()) complete(stream);
    }

  private:
    std::mt19937_64 random;
    // The blocks of each stream's first kernel that have not ended.
    std::map<CUstream, std::vector<Runner*>> running;

    static void start(CUstream stream, std::vector<Runner*>& blocks) {
        for (unsigned number = 0; number < stream->queue.front().blocks; ++number) {
            if (idle_runners.empty()) idle_runners.push_back(new Runner);
            blocks.push_back(idle_runners.back());
            idle_runners.pop_back();
            blocks.back()->stream = stream;
            blocks.back()->number = number;
        }
    }
};

void run_to(CUstream stream, uint64_t position) {
    while (stream->done < position) {
        if (stream->device->schedule) {
            stream->device->schedule->step(stream->device);
            continue;
        }
        const Work& work = stream->queue.front();
        if (work.awaited) run_to(work.awaited, work.position);
        work.blocks ? launch(work.blocks, work.run) : work.run();
        complete(stream);
    }
}

void drain(CUcontext device) {
    std::for_each(device->streams.rbegin(), device->streams.rend(),
                  [](CUstream_st& stream) { run_to(&stream, stream.queued); });
}

void interleave(CUcontext device, uint64_t seed) {
    drain(device);
    device->schedule = seed && CAN_INTERLEAVE ? std::make_shared<Schedule>(seed) : nullptr;
}

}  // namespace emulator

void CUstream_st::push(Work work) {
    if (capture) return capture->nodes.push_back([work](CUstream on) { on->push(work); });
    queue.push_back(std::move(work));
    ++queued;
    // The host uses such memory without waiting for any stream.
    if (!emulator::device_bit) emulator::run_to(this, queued);
}
