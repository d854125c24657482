// The ConvNeXt block on the CPU, from its normalised convolution on. depthwise/ does the rest.
#pragma once

#include "common/types.h"

namespace hmstunet {

// Saved activations are padded to this many pixels, which is a multiple of every build's panel.
constexpr int kPixelStep = 64;
constexpr int kBlockSums = 4;  // The gradients of depthwise.h's kNormSums, then of fc2's output.

// Everything is dense fp32.
struct BlockProblem {
  int64_t pixels, pixels_per_image;
  int channels, hidden;
  int threads;
  bool tanh_form;  // Of GELU.

  const float* normalised;  // [pixels, channels]
  const float *gain, *shift;
  const float *fc1_weight, *fc1_bias;  // [hidden, channels]
  const float *fc2_weight, *fc2_bias;  // [channels, hidden]
  const float* scale;                  // [channels]
  const float* sample_scale;           // [batch], or null for ones.
  // fc1's output before its bias, in panels of pixels. If it is null, the backward rebuilds it.
  float* saved;
};

struct BlockForward {
  const float* x;
  float* out;
};

struct BlockBackward {
  const float *grad_out, *rstd;
  float* grad_z;  // The gradient of the convolution's output.
  float* sums;    // [kBlockSums, channels]. The last row lacks the layer scale.
  // All null if no weight of the MLP needs a gradient.
  float *grad_fc1_weight, *grad_fc1_bias, *grad_fc2_weight, *grad_scale;
};

using BlockForwardKernel = void(const BlockProblem&, const BlockForward&);
using BlockBackwardKernel = void(const BlockProblem&, const BlockBackward&);
BlockForwardKernel block_forward_baseline, block_forward_avx2, block_forward_avx512;
BlockBackwardKernel block_backward_baseline, block_backward_avx2, block_backward_avx512;

}  // namespace hmstunet
