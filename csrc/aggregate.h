// Dynamic-kernel aggregation on the GPU.
#pragma once

#include "common.h"

namespace hmstunet {

// Every tensor is contiguous, and the weight and the output start on a 16-byte boundary.
struct AggregateProblem {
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
struct AggregateGradients {
  void *weight, *kernel_gate, *spatial_gate, *in_gate, *out_gate;
};

void aggregate_forward(const AggregateProblem&, void* out, Queue);
// `workspace` holds aggregate_workspace() floats, or is null if no gate needs a gradient.
void aggregate_backward(const AggregateProblem&, const void* grad_out, const AggregateGradients&,
                        float* workspace, Queue);
int64_t aggregate_workspace(const AggregateProblem&);

}  // namespace hmstunet
