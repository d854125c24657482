// Launching, and the block-level helpers that the CUDA kernels share.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/types.h"

// Every kernel's shared memory is dynamic, sized by its launch.
extern __shared__ float4 dynamic_shared[];

namespace hmstunet {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr size_t kMaxShared = 99 * 1024;  // The most that sm_86, sm_89 and sm_120 give a block.

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that it is reported once.
  throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
}

// Launches on a queue's device and stream. It leaves that device current: switching back here would
// open a context on the earlier device, so native.py has torch do it, which knows when not to.
class Launcher {
 public:
  explicit Launcher(Queue queue) : queue(queue) {
    check(cudaSetDevice(queue.device), "cudaSetDevice");
  }

  // Grids have one axis, because the other two stop at 65,535 blocks.
  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), int64_t blocks, int threads, size_t shared_bytes,
                  const Arguments&... arguments) const {
    if (blocks > INT32_MAX) throw std::length_error("the launch needs over 2**31 - 1 blocks");
    if (shared_bytes > 48 * 1024) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxShared),
            "cudaFuncSetAttribute");
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(blocks));
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = static_cast<cudaStream_t>(queue.stream);
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "a kernel launch");
  }

 private:
  const Queue queue;
};

template <class T>
__device__ __forceinline__ T* shared_memory() {
  return reinterpret_cast<T*>(dynamic_shared);
}

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

// The sum over each aligned group of Lanes lanes, in all of them. The whole warp must call it.
template <int Lanes = kWarp, class T>
__device__ __forceinline__ T lane_sum(T x) {
#pragma unroll
  for (int step = Lanes / 2; step; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// The sum over the block, in every thread. `scratch` is kWarp doubles of shared memory.
__device__ __forceinline__ double block_sum(double x, double* scratch) {
  const unsigned lane = threadIdx.x % kWarp;
  x = lane_sum(x);
  if (lane == 0) scratch[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = lane_sum(lane < blockDim.x / kWarp ? scratch[lane] : 0.0);
  __syncthreads();  // The next call writes `scratch` again.
  return x;
}

}  // namespace hmstunet
