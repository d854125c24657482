// Dynamic convolution on the GPU: mixing the kernels of each sample.
#pragma once

#include "common/types.h"

namespace hmstunet {

// Every tensor is contiguous, and the weight and the output start on a 16-byte boundary.
struct DynamicConvProblem {
  int64_t batch;
  int kernels, out_channels, in_channels, taps;
  Typed weight;        // [kernels, out_channels, in_channels, taps]: fp32, or out_dtype.
  Typed kernel_gate;   // [batch, kernels]
  Typed spatial_gate;  // [batch, taps], or null.
  Typed in_gate;       // [batch, in_channels]
  Typed out_gate;      // [batch, out_channels]
  DType out_dtype;
};

// Each has the shape and dtype of its input, or is null where it isn't wanted.
struct DynamicConvGradients {
  void *weight, *kernel_gate, *spatial_gate, *in_gate, *out_gate;
};

void dynamic_conv_forward(const DynamicConvProblem&, void* out, Queue);
// `workspace` holds dynamic_conv_workspace() floats, or is null if no gate needs a gradient.
void dynamic_conv_backward(const DynamicConvProblem&, const void* grad_out,
                           const DynamicConvGradients&, float* workspace, Queue);
int64_t dynamic_conv_workspace(const DynamicConvProblem&);

}  // namespace hmstunet
