// Depthwise convolution and LayerNorm on the CPU.
#pragma once

#include "common/types.h"

namespace hmstunet {

constexpr int kTileRows = 8, kTileColumns = 16;
constexpr int kMaxDepthwiseSize = 7;
constexpr int kVectorRows = 3;  // The table's last rows: bias, norm weight and norm bias.

struct DepthwiseProblem {
  int64_t batch, height, width;
  int channels, kernel_size;
  float eps;
  DType dtype;  // fp32 or bf16.
  int threads;

  int64_t tiles() const {
    return batch * ceil_div<int64_t>(height, kTileRows) * ceil_div<int64_t>(width, kTileColumns);
  }
  int64_t table_size() const { return (kernel_size * kernel_size + kVectorRows) * channels; }
};

// Maps are dense [B, H, W, C].
struct DepthwiseTensors {
  const float* table;  // [K * K + kVectorRows, C]: a row for each tap, then the vectors.
  const void* x;
  void* out;       // The forward writes it; in the backward it is the gradient.
  void* grad_z;    // Carries the convolution's gradient to the pass that makes grad_x.
  void* grad_x;    // With grad_z, null if it is not wanted.
  float* partial;  // Zeroed tables, one for each part, that add up to the table's gradient.
  bool weight_grad;
};

enum class DepthwisePass { kForward, kBackwardParameters, kBackwardInput };

// Runs one pass over a range of tiles. `scratch` holds a tile of floats.
using DepthwiseKernel = void(DepthwisePass, const DepthwiseProblem&, const DepthwiseTensors&,
                             float* scratch, int64_t begin, int64_t end);
DepthwiseKernel depthwise_baseline, depthwise_avx2, depthwise_avx512;

int depthwise_parts(const DepthwiseProblem&);
void depthwise_forward_cpu(const DepthwiseProblem&, const DepthwiseTensors&);
void depthwise_backward_cpu(const DepthwiseProblem&, const DepthwiseTensors&);

}  // namespace hmstunet
