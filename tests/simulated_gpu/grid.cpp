// Runs a kernel's grid a block at a time, with a fiber for each of the block's threads.
//
// Each warp runs all the way to the next __syncthreads before another starts, and each lane to the next
// shuffle, so a kernel that lacks a barrier reads stale values every time.
#include <cuda_runtime.h>

#include <memory>

#include "simulated_gpu/machine.h"

// Saves the registers that a call must keep on this stack, and returns on another. ucontext does the same
// with a system call, which would make the tests ten times slower.
extern "C" void switch_stack(void** leaving, void* entering);
asm(R"(.pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");

namespace {

constexpr unsigned warp_size = 32;
constexpr unsigned most_threads = 1024;

struct Fiber {
  enum class State { shuffling, at_barrier, done };

  alignas(16) std::array<void*, 2048> stack;
  void* top;
  State state;
  float offered;
  float taken;
  int distance;
};

struct Block {
  std::array<Fiber, most_threads> fibers;
  void* scheduler;
  const std::function<void()>* body;
};

thread_local std::unique_ptr<Block> block;

void pause(Fiber::State state) {
  Fiber& fiber = block->fibers[threadIdx.x];
  fiber.state = state;
  switch_stack(&fiber.top, block->scheduler);
}

void fiber_main() {
  (*block->body)();
  pause(Fiber::State::done);
}

// Runs a warp until it reaches a barrier or ends. False if only some of its lanes joined a shuffle.
bool run_warp(unsigned first) {
  const std::span channels(&block->fibers[first], warp_size);
  while (true) {
    for (unsigned channel = 0; channel < warp_size; ++channel) {
      threadIdx.x = first + channel;
      if (channels[channel].state != Fiber::State::done) {
        switch_stack(&block->scheduler, channels[channel].top);
      }
    }
    const auto shuffling = std::ranges::count(channels, Fiber::State::shuffling, &Fiber::state);
    if (shuffling < warp_size) {
      return shuffling == 0;
    }
    for (unsigned channel = 0; channel < warp_size; ++channel) {
      channels[channel].taken = channels[channel ^ channels[channel].distance].offered;
    }
  }
}

bool run_block() {
  const std::span fibers(block->fibers.data(), blockDim.x);
  for (Fiber& fiber : fibers) {
    // Six registers, the address to return to, and a slot that aligns the stack as a call would.
    fiber.top = static_cast<void*>(&fiber.stack[fiber.stack.size() - 8]);
    fiber.stack[fiber.stack.size() - 2] = reinterpret_cast<void*>(&fiber_main);
    fiber.state = Fiber::State::at_barrier;
  }
  while (true) {
    for (unsigned first = 0; first < blockDim.x; first += warp_size) {
      if (!run_warp(first)) {
        return false;
      }
    }
    const auto ended = std::ranges::count(fibers, Fiber::State::done, &Fiber::state);
    if (ended > 0) {
      return ended == blockDim.x;
    }
  }
}

}  // namespace

void __syncthreads() { pause(Fiber::State::at_barrier); }

float __shfl_xor_sync(unsigned /*channels*/, float value, int distance) {
  Fiber& fiber = block->fibers[threadIdx.x];
  fiber.offered = value;
  fiber.distance = distance;
  pause(Fiber::State::shuffling);
  return fiber.taken;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, std::initializer_list<const void*> pointers,
                     const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x == 0 || gridDim.y == 0 || gridDim.y > 65535 || blockDim.x == 0 || blockDim.x > most_threads ||
      blockDim.x % warp_size != 0 || config.stream != nullptr) {
    return cudaErrorInvalidConfiguration;
  }
  std::vector<braid::simulated::Bytes> starts;
  for (const void* pointer : pointers) {
    starts.emplace_back(static_cast<std::byte*>(const_cast<void*>(pointer)), pointer != nullptr ? 1 : 0);
  }
  braid::simulated::compute_on(starts);
  braid::simulated::count_traffic("kernel", braid::simulated::rest_of_allocations(starts));

  if (!block) {
    block = std::make_unique_for_overwrite<Block>();
  }
  block->body = &thread;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      if (run_block()) {
        continue;
      }
      const std::scoped_lock lock(braid::simulated::machine().mutex);
      braid::simulated::machine().fail("only some threads reached a barrier or a shuffle");
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}
