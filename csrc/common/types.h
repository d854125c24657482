// Types that the bindings, the CPU kernels and the CUDA kernels share.
#pragma once

#include <cstdint>
#include <string>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace hmstunet {

// The values of DTYPE_CODES in native.py.
enum class DType : int { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

struct Typed {
  void* data;
  DType dtype;
};

// Where a launch goes: torch's device index and its current stream there.
struct Queue {
  int device;
  void* stream;
};

template <class T>
HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
HOST_DEVICE constexpr T clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// Why the CUDA kernels cannot run on a device, or an empty string if they can.
std::string cuda_problem(int device);

}  // namespace hmstunet
