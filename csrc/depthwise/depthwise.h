// Depthwise convolution and LayerNorm on the CPU.
#pragma once

#include "common/types.h"

namespace hmstunet {

constexpr int kTileRows = 8, kTileColumns = 16;
constexpr int kMaxDepthwiseSize = 7;
constexpr int kNormSums = 3;  // The gradients of the bias, LayerNorm's gain and its shift.

struct DepthwiseProblem {
  int64_t batch, height, width;
  int channels, kernel_size;
  float eps;
  DType dtype;  // fp32 or bf16.
  int threads;

  int64_t pixels() const { return batch * height * width; }
  int64_t tiles() const {
    return batch * ceil_div<int64_t>(height, kTileRows) * ceil_div<int64_t>(width, kTileColumns);
  }
  int taps() const { return kernel_size * kernel_size; }
};

// Maps are dense [B, H, W, C], and parameters are fp32. An output that isn't wanted is null.
struct DepthwiseTensors {
  const float* weight;  // [C, K * K]. If it is null, the forward is LayerNorm alone.
  const float *bias, *gain, *shift;
  const void* x;
  void* out;             // The forward writes it; in LayerNorm's backward it is the gradient.
  void* normalised;      // `out` before the gain and the shift.
  float* rstd;           // [B, H, W]
  void* grad_z;          // The gradient of the convolution's output.
  const void* residual;  // Added to grad_x, unless it is null.
  void* grad_x;
  float* grad_weight;  // [C, K * K]
  float* grad_norm;    // [kNormSums, C]
};

enum class DepthwisePass { kForward, kNormBackward, kConvolutionBackward };

// Floats of scratch memory that one part of a pass sums its gradients in, and that a thread needs.
struct DepthwiseScratch {
  float *part, *thread;
  const float* taps;  // [K * K, C], with padded rows.
  int64_t pitch;      // C, rounded up to the widest vector.
};

// Runs one pass over a range of tiles. simd.cpp defines one per instruction set.
using DepthwiseKernel = void(DepthwisePass, const DepthwiseProblem&, const DepthwiseTensors&,
                             const DepthwiseScratch&, int64_t begin, int64_t end);
DepthwiseKernel depthwise_baseline, depthwise_avx2, depthwise_avx512;

void depthwise_cpu(DepthwisePass, const DepthwiseProblem&, const DepthwiseTensors&);

}  // namespace hmstunet
