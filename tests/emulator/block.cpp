// Runs the threads of a block as fibres.
//
// One warp runs until it meets a block-wide barrier before the next one starts, and each lane until
// it meets a shuffle. That is as far apart as a GPU may let them drift, so a missing barrier
// changes the result in one order or another. Threads that disagree about a barrier abort the
// process.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "shim.h"

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {
namespace {

constexpr unsigned WARPS = BLOCK_THREADS / WARP_THREADS;
// The odd size spreads the tops of the stacks over the cache.
constexpr size_t STACK_BYTES = 64 * 1024 + 320;

#ifdef __x86_64__
// swapcontext makes a system call for each switch, and this makes none.
struct Fibre {
    void* stack_pointer;
};

extern "C" void bitmend_switch_fibres(Fibre* from, const Fibre* to);
asm(R"(
    .text
    .hidden bitmend_switch_fibres
    .globl bitmend_switch_fibres
bitmend_switch_fibres:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
)");

void switch_fibres(Fibre& from, Fibre& to) { bitmend_switch_fibres(&from, &to); }

void prepare(Fibre& fibre, char* stack, void (*entry)()) {
    // Six registers, then the address to return to, placed so that `entry` seems to be called.
    auto* top = reinterpret_cast<void**>(stack + STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(entry);
    fibre.stack_pointer = top - 8;
}
#else
using Fibre = ucontext_t;

void switch_fibres(Fibre& from, Fibre& to) { swapcontext(&from, &to); }

void prepare(Fibre& fibre, char* stack, void (*entry)()) {
    getcontext(&fibre);
    fibre.uc_stack = {stack, 0, STACK_BYTES};
    makecontext(&fibre, entry, 0);
}
#endif

// Where a thread stopped: a barrier's line, or one of these.
constexpr int EXITED = -1, SHUFFLING = -2;

// The order in which blocks, warps and lanes take their turns.
enum class Order { forward, reverse, shuffled };

Order thread_order() {
    const std::string name = std::getenv("BITMEND_THREAD_ORDER") ?: "shuffled";
    if (name == "forward") return Order::forward;
    if (name == "reverse") return Order::reverse;
    if (name != "shuffled") fail("BITMEND_THREAD_ORDER must be forward, reverse or shuffled");
    return Order::shuffled;
}

template <class Numbers>
void arrange(Numbers& numbers, std::minstd_rand& random) {
    static const Order order = thread_order();
    std::iota(std::begin(numbers), std::end(numbers), 0);
    if (order == Order::reverse) std::reverse(std::begin(numbers), std::end(numbers));
    if (order == Order::shuffled) std::shuffle(std::begin(numbers), std::end(numbers), random);
}

// The block that is running.
Block* block;

}  // namespace

struct Block {
    std::function<void()> pause;
    std::minstd_rand random;
    Fibre scheduler, fibres[BLOCK_THREADS];
    const std::function<void()>* kernel;

    // The warp that is running: its threads in the order of their turns, and whose turn it is.
    unsigned turns[WARP_THREADS], turn;
    int warp_stop;
    uint64_t offered[WARP_THREADS], swapped[WARP_THREADS];
    bool votes, verdict;

    void resume(Fibre& from) {
        threadIdx.x = turns[turn];
        switch_fibres(from, fibres[threadIdx.x]);
    }

    // Passes the turn to the next lane, or after the last one to the scheduler.
    void stop(int where) {
        if (turn == 0) warp_stop = where;
        if (where != warp_stop) fail("the lanes of a warp stopped in different places");
        Fibre& self = fibres[threadIdx.x];
        ++turn < WARP_THREADS ? resume(self) : switch_fibres(self, scheduler);
    }

    // Runs a warp to its next barrier or its end, and answers which.
    int run_warp(unsigned warp, const unsigned* lanes) {
        step();
        for (unsigned i = 0; i < WARP_THREADS; ++i) turns[i] = warp * WARP_THREADS + lanes[i];
        do {
            turn = 0;
            resume(scheduler);
            if (warp_stop == SHUFFLING) std::copy(std::begin(offered), std::end(offered), swapped);
        } while (warp_stop == SHUFFLING);
        return warp_stop;
    }

    void run() {
        unsigned lanes[WARP_THREADS];
        arrange(lanes, random);
        for (int where = 0; where != EXITED;) {
            std::array<unsigned, WARPS> warps;
            arrange(warps, random);
            votes = false;
            where = run_warp(warps[0], lanes);
            for (unsigned i = 1; i < WARPS; ++i) {
                if (run_warp(warps[i], lanes) != where) {
                    fail("the warps of a block met different barriers");
                }
            }
            verdict = votes;
        }
    }
};

void fail(const char* what) {
    std::fprintf(stderr, "emulator: %s (block %u, thread %u)\n", what, blockIdx.x, threadIdx.x);
    std::abort();
}

void step() {
    if (!block->pause) return;
    const auto place = std::tuple(block, threadIdx, blockIdx, gridDim);
    block->pause();
    std::tie(block, threadIdx, blockIdx, gridDim) = place;
}

bool barrier(bool vote, int line) {
    block->votes |= vote;
    block->stop(line);
    return block->verdict;
}

uint64_t exchange(uint64_t value, unsigned distance) {
    block->offered[threadIdx.x % WARP_THREADS] = value;
    block->stop(SHUFFLING);
    return block->swapped[threadIdx.x % WARP_THREADS ^ distance];
}

Block* new_block(std::function<void()> pause) {
    Block* made = new Block();
    made->pause = std::move(pause);
    char* stacks = static_cast<char*>(std::calloc(BLOCK_THREADS, STACK_BYTES));
    for (unsigned i = 0; i < BLOCK_THREADS; ++i) {
        prepare(made->fibres[i], stacks + i * STACK_BYTES, [] {
            for (;;) {
                (*block->kernel)();
                block->stop(EXITED);
            }
        });
    }
    return made;
}

void run_block(Block* on, unsigned number, unsigned blocks, const std::function<void()>& thread) {
    block = on;
    block->kernel = &thread;
    // What an interleaved block does must depend on the schedule's seed alone.
    if (block->pause) block->random.seed(number + 1);
    gridDim.x = blocks;
    blockIdx.x = number;
    block->run();
}

void launch(unsigned blocks, const std::function<void()>& thread) {
    static Block* const only = new_block(nullptr);
    std::vector<unsigned> numbers(blocks);
    arrange(numbers, only->random);
    for (const unsigned number : numbers) run_block(only, number, blocks, thread);
}

}  // namespace emulator
