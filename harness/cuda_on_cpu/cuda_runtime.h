// Stands in for the CUDA runtime, so that a host compiler builds the real .cu files, launchers
// and all. runtime.cpp runs the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
using std::max;
using std::min;

using cudaStream_t = void*;
using cudaError_t = const char*;  // The message, or null.
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

struct Position {
  dim3 thread, block;
};
Position position();
void sync_block();
uint32_t exchange_in_warp(unsigned mask, uint32_t value, int lane_xor);
cudaError_t allow_shared(const void* kernel, size_t bytes);
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel,
                   const std::function<void()>& body);

}  // namespace emulator

#define threadIdx (emulator::position().thread)
#define blockIdx (emulator::position().block)
// A variable, because `blockDim` also names a member of cudaLaunchConfig_t.
extern dim3 blockDim;

inline void __syncthreads() { emulator::sync_block(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_xor) {
  uint32_t words[sizeof(T) / 4];
  std::memcpy(words, &value, sizeof value);
  for (uint32_t& word : words) word = emulator::exchange_in_warp(mask, word, lane_xor);
  std::memcpy(&value, words, sizeof value);
  return value;
}

cudaError_t cudaSetDevice(int device);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                          [&] { kernel(arguments...); });
}
