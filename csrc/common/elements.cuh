// Reading and writing fp32, bf16 and fp16 as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "common/device.cuh"

namespace hmstunet {

constexpr int kSpan = 8;  // Elements in a thread's span: one 128-bit access of a 16-bit type.

template <class T>
struct alignas(16) Packet {
  T elements[16 / sizeof(T)];
};

// Reads the first `count` elements of a span, and zeros for the rest. If Whole, `count` is at
// least kSpan or at most 0, and the span starts on a 16-byte boundary.
template <bool Whole, class T>
__device__ __forceinline__ void load_span(const T* source, int count, float (&x)[kSpan]) {
  constexpr int kStep = 16 / sizeof(T);
#pragma unroll
  for (int i = 0; i < kSpan; i += kStep) {
    uint4 bits = {};
    if (Whole && count > 0) bits = *reinterpret_cast<const uint4*>(source + i);
    Packet<T> packet;
    memcpy(static_cast<void*>(&packet), &bits, sizeof packet);
#pragma unroll
    for (int j = 0; j < kStep; ++j) {
      x[i + j] = Whole ? float(packet.elements[j]) : i + j < count ? float(source[i + j]) : 0.f;
    }
  }
}

template <bool Whole, class T>
__device__ __forceinline__ void store_span(T* target, int count, const float (&x)[kSpan]) {
  constexpr int kStep = 16 / sizeof(T);
#pragma unroll
  for (int i = 0; i < kSpan; i += kStep) {
    Packet<T> packet;
#pragma unroll
    for (int j = 0; j < kStep; ++j) {
      packet.elements[j] = T(x[i + j]);
      if (!Whole && i + j < count) target[i + j] = packet.elements[j];
    }
    uint4 bits;
    memcpy(&bits, &packet, sizeof bits);
    if (Whole && count > 0) *reinterpret_cast<uint4*>(target + i) = bits;
  }
}

// For small tensors, whose dtypes are not worth a build each.
__device__ __forceinline__ float load_element(Typed x, int64_t i) {
  if (x.dtype == DType::kFloat32) return static_cast<const float*>(x.data)[i];
  if (x.dtype == DType::kBFloat16) return float(static_cast<const __nv_bfloat16*>(x.data)[i]);
  return float(static_cast<const __half*>(x.data)[i]);
}

// Does nothing where `x` is null.
__device__ __forceinline__ void store_element(Typed x, int64_t i, float value) {
  if (!x.data) return;
  if (x.dtype == DType::kFloat32) static_cast<float*>(x.data)[i] = value;
  if (x.dtype == DType::kBFloat16) static_cast<__nv_bfloat16*>(x.data)[i] = __nv_bfloat16(value);
  if (x.dtype == DType::kFloat16) static_cast<__half*>(x.data)[i] = __half(value);
}

}  // namespace hmstunet
