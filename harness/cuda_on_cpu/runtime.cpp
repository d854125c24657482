// Runs CUDA kernels on the CPU, with a user-level thread for each CUDA thread.
//
// Blocks run one after another, last first. Within a block each warp runs as far ahead as the
// barriers let it, so a missing barrier reads shared memory that is still NaN. Barriers that not
// every thread reaches end the launch with an error, where a GPU would hang.
//
// Under ThreadSanitizer only barriers order the threads, so it sees every race within
// a block. Under AddressSanitizer, shared memory ends where the launch says it does.

#include <ucontext.h>

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif
// This file is built without ThreadSanitizer's checks, since its own state needs none.
#ifdef EMULATE_UNDER_TSAN
#include <sanitizer/tsan_interface.h>
#endif

constexpr size_t kDefaultShared = 48 * 1024, kMaxShared = 99 * 1024;
constexpr int kDevices = 2, kWarp = 32, kMaxThreads = 1024;

float4 dynamic_shared[kMaxShared / sizeof(float4)];
dim3 blockDim;

namespace emulator {
namespace {

enum class State { kAtBarrier, kAtShuffle, kDone };

struct Thread {
  ucontext_t context;
  void* tsan = nullptr;
  const void* stack = nullptr;
  size_t stack_size = 0;
  State state = State::kDone;
  unsigned shuffles = 0, barriers = 0;
};

std::mutex one_launch_at_a_time;
Thread scheduler;
std::vector<std::unique_ptr<Thread>> threads;
Position current;
const std::function<void()>* kernel_body;
uint32_t lane_values[2][kMaxThreads];  // Successive shuffles alternate.
char launch_token, end_token, barrier_tokens[2];

thread_local int current_device = 0;
std::map<std::pair<int, const void*>, size_t> shared_allowed;
int last_device = -1, opened_devices = 0;
void* last_stream = nullptr;
int64_t launches = 0;
bool only_counting = false;

void release([[maybe_unused]] void* token) {
#ifdef EMULATE_UNDER_TSAN
  __tsan_release(token);
#endif
}

void acquire([[maybe_unused]] void* token) {
#ifdef EMULATE_UNDER_TSAN
  __tsan_acquire(token);
#endif
}

// Tells AddressSanitizer that a switch has arrived, and learns the scheduler's stack from it.
void arrive([[maybe_unused]] Thread& self, [[maybe_unused]] void* fake_stack) {
#ifdef __SANITIZE_ADDRESS__
  const bool from_scheduler = &self != &scheduler;
  __sanitizer_finish_switch_fiber(fake_stack, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_size : nullptr);
#endif
}

void switch_to(Thread& from, Thread& to) {
  void* fake_stack = nullptr;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
#endif
#ifdef EMULATE_UNDER_TSAN
  __tsan_switch_to_fiber(to.tsan, __tsan_switch_to_fiber_no_sync);
#endif
  swapcontext(&from.context, &to.context);
  arrive(from, fake_stack);
}

Thread& self() { return *threads[current.thread.x]; }

void wait(State state) {
  self().state = state;
  switch_to(self(), scheduler);
}

void thread_main() {
  arrive(self(), nullptr);
  for (;;) {
    acquire(&launch_token);
    (*kernel_body)();
    release(&end_token);
    wait(State::kDone);
  }
}

void add_thread() {
  Thread& thread = *threads.emplace_back(std::make_unique<Thread>());
  thread.stack_size = 64 * 1024;
  thread.stack = new char[thread.stack_size];
  getcontext(&thread.context);
  thread.context.uc_stack = {const_cast<void*>(thread.stack), 0, thread.stack_size};
  makecontext(&thread.context, thread_main, 0);
  thread.context.uc_stack = {};  // Or AddressSanitizer clears the stack's shadow at every switch.
#ifdef EMULATE_UNDER_TSAN
  thread.tsan = __tsan_create_fiber(0);
#endif
}

unsigned count(unsigned first, unsigned size, State state) {
  return std::count_if(threads.begin() + first, threads.begin() + first + size,
                       [&](auto& thread) { return thread->state == state; });
}

cudaError_t run_block(unsigned size) {
  for (unsigned i = 0; i < size; ++i) threads[i]->shuffles = threads[i]->barriers = 0;
  do {
    for (unsigned first = 0; first < size; first += kWarp) {
      unsigned shuffling;
      do {
        for (unsigned i = first; i < first + kWarp; ++i) {
          current.thread = dim3(i, 0, 0);
          switch_to(scheduler, *threads[i]);
        }
        shuffling = count(first, kWarp, State::kAtShuffle);
        if (shuffling % kWarp) return "only part of a warp reached a shuffle";
      } while (shuffling);
    }
    if (count(0, size, State::kDone) % size) return "only part of a block reached a barrier";
  } while (threads[0]->state != State::kDone);
  return cudaSuccess;
}

}  // namespace

Position position() { return current; }

void sync_block() {
  void* token = &barrier_tokens[self().barriers++ % 2];
  release(token);
  wait(State::kAtBarrier);
  acquire(token);
}

// A shuffle orders no memory, so ThreadSanitizer is told nothing.
uint32_t exchange_in_warp(unsigned, uint32_t value, int lane_xor) {
  uint32_t* values = lane_values[self().shuffles++ % 2];
  values[current.thread.x] = value;
  wait(State::kAtShuffle);
  return values[current.thread.x ^ lane_xor];
}

cudaError_t allow_shared(const void* kernel, size_t bytes) {
  if (bytes > kMaxShared) return "more shared memory than sm_86 has";
  const std::lock_guard lock(one_launch_at_a_time);
  shared_allowed[{current_device, kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& body) {
  const std::lock_guard lock(one_launch_at_a_time);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t shared = config.dynamicSmemBytes;
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y * grid.z != 1) return "invalid grid";
  if (block.x < 1 || block.x > kMaxThreads || block.x % kWarp || block.y * block.z != 1) {
    return "invalid block";
  }
  if (shared > std::max(kDefaultShared, shared_allowed[{current_device, kernel}])) {
    return "shared memory over 48 KB needs cudaFuncSetAttribute on this device";
  }
  last_device = current_device, last_stream = config.stream, ++launches;
  if (only_counting) return cudaSuccess;

#ifdef EMULATE_UNDER_TSAN
  scheduler.tsan = __tsan_get_current_fiber();
#endif
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(dynamic_shared, kMaxShared);
  ASAN_UNPOISON_MEMORY_REGION(dynamic_shared, shared);
#endif
  while (threads.size() < block.x) add_thread();
  kernel_body = &body, blockDim = block;
  for (unsigned index = grid.x; index--;) {
    current.block = dim3(index, 0, 0);
    std::memset(dynamic_shared, 0xff, shared);
    release(&launch_token);
    if (cudaError_t error = run_block(block.x)) {
      threads.clear();  // They are stuck inside the kernel.
      return error;
    }
    acquire(&end_token);
  }
  return cudaSuccess;
}

}  // namespace emulator

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return "invalid device ordinal";
  emulator::current_device = device;
  emulator::opened_devices |= 1 << device;  // Since CUDA 12, this opens a context.
  return cudaSuccess;
}

// For ctypes: the last launch's device and stream, and a bit for each device opened since
// the last call.
extern "C" __attribute__((visibility("default"))) void emulator_state(int64_t* state) {
  state[0] = emulator::last_device;
  state[1] = reinterpret_cast<int64_t>(emulator::last_stream);
  state[2] = std::exchange(emulator::opened_devices, 0);
}

// For ctypes: the launches since the last call. From now on they run, or are only counted.
extern "C" __attribute__((visibility("default"))) int emulator_launches(int only_counting) {
  emulator::only_counting = only_counting;
  return std::exchange(emulator::launches, 0);
}
