// A linear layer over a map's channels on the CPU, with one weight or one for each sample.
#pragma once

#include "common/types.h"

namespace hmstunet {

// Everything is dense fp32. With a shared weight, the whole batch is one sample.
struct PointwiseProblem {
  int64_t samples, pixels;
  int in_channels, out_channels;
  int threads;
  const float* x;  // [samples, pixels, in_channels]
};

struct PointwiseForward {
  // [samples, out_channels, in_channels]. If `turned`, [samples, in_channels, out_channels], which
  // makes this the pass that gives the input's gradient.
  const float* weight;
  bool turned;
  const float* bias;  // Or null.
  float* out;
};

struct PointwiseBackward {
  const float* grad_out;
  float* grad_weight;  // [samples, out_channels, in_channels]
  float* grad_bias;    // [samples, out_channels]
};

using PointwiseForwardKernel = void(const PointwiseProblem&, const PointwiseForward&);
using PointwiseBackwardKernel = void(const PointwiseProblem&, const PointwiseBackward&);
PointwiseForwardKernel pointwise_forward_baseline, pointwise_forward_avx2, pointwise_forward_avx512;
PointwiseBackwardKernel pointwise_backward_baseline, pointwise_backward_avx2,
    pointwise_backward_avx512;

}  // namespace hmstunet
