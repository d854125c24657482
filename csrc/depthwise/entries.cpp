// What depthwise/cpu.py calls.

#include "common/entry.h"
#include "depthwise/depthwise.h"

namespace hmstunet {
namespace {

int64_t run(DepthwisePass pass, const Fields& fields, const DepthwiseTensors& tensors) {
  const DepthwiseProblem problem{.batch = fields["batch"],
                                 .height = fields["height"],
                                 .width = fields["width"],
                                 .channels = fields["channels"],
                                 .kernel_size = fields["kernel_size"],
                                 .eps = fields["eps"],
                                 .dtype = fields["dtype"],
                                 .threads = fields["threads"]};
  depthwise_cpu(pass, problem, tensors);
  return 0;
}

ENTRY(depthwise_forward) {
  return run(DepthwisePass::kForward, fields,
             {.weight = fields["weight"],
              .bias = fields["bias"],
              .gain = fields["gain"],
              .shift = fields["shift"],
              .x = fields["x"],
              .out = fields["out"],
              .normalised = fields["normalised"],
              .rstd = fields["rstd"]});
}

ENTRY(depthwise_norm_backward) {
  return run(DepthwisePass::kNormBackward, fields,
             {.gain = fields["gain"],
              .out = fields["grad_out"],
              .normalised = fields["normalised"],
              .rstd = fields["rstd"],
              .grad_z = fields["grad_z"],
              .grad_norm = fields["grad_norm"]});
}

ENTRY(depthwise_convolution_backward) {
  return run(DepthwisePass::kConvolutionBackward, fields,
             {.weight = fields["weight"],
              .x = fields["x"],
              .grad_z = fields["grad_z"],
              .residual = fields["residual"],
              .grad_x = fields["grad_x"],
              .grad_weight = fields["grad_weight"]});
}

}  // namespace
}  // namespace hmstunet
