// What pointwise/cpu.py calls.

#include "common/cpu.h"
#include "common/entry.h"
#include "pointwise/pointwise.h"

namespace hmstunet {
namespace {

PointwiseProblem problem(const Fields& fields) {
  return {.samples = fields["samples"],
          .pixels = fields["pixels"],
          .in_channels = fields["in_channels"],
          .out_channels = fields["out_channels"],
          .threads = fields["threads"],
          .x = fields["x"]};
}

ENTRY(pointwise_forward) {
  const PointwiseProblem p = problem(fields);
  const PointwiseForward tensors{.weight = fields["weight"],
                                 .turned = fields["turned"],
                                 .bias = fields["bias"],
                                 .out = fields["out"]};
  prefer_huge_pages(tensors.out, p.samples * p.pixels * p.out_channels * sizeof(float));
  FOR_THIS_CPU(pointwise_forward)(p, tensors);
  return 0;
}

ENTRY(pointwise_backward) {
  const PointwiseBackward tensors{.grad_out = fields["grad_out"],
                                  .grad_weight = fields["grad_weight"],
                                  .grad_bias = fields["grad_bias"]};
  FOR_THIS_CPU(pointwise_backward)(problem(fields), tensors);
  return 0;
}

}  // namespace
}  // namespace hmstunet
