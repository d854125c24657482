// Dynamic convolution on the CPU: mixing the kernels of each sample.
#pragma once

#include "common/types.h"

namespace hmstunet {

constexpr int kMostKernels = 8;

// Everything is dense fp32. A column is an input channel and a tap.
struct Mixing {
  int64_t batch;
  int kernels, rows, columns;
  int threads;
  const float* weight;       // [kernels, rows, columns]
  const float* kernel_gate;  // [batch, kernels]
  const float* column_gate;  // [batch, columns]
  const float* row_gate;     // [batch, rows]
  float* out;                // [batch, rows, columns]. In the backward it is the gradient.

  // All null in the forward.
  float* grad_weight;
  float* grad_kernel_gate;  // [rows, batch, kernels], for the caller to add up.
  float *grad_column_gate, *grad_row_gate;
};

using MixingKernel = void(const Mixing&);
MixingKernel mixing_baseline, mixing_avx2, mixing_avx512;

}  // namespace hmstunet
