// What depthwise/cpu.py calls.

#include "common/entry.h"
#include "depthwise/depthwise.h"

namespace hmstunet {
namespace {

DepthwiseProblem problem(const Fields& fields) {
  return {.batch = fields["batch"],
          .height = fields["height"],
          .width = fields["width"],
          .channels = fields["channels"],
          .kernel_size = fields["kernel_size"],
          .eps = fields["eps"],
          .dtype = fields["dtype"],
          .threads = fields["threads"]};
}

ENTRY(depthwise_parts) { return depthwise_parts(problem(fields)); }

ENTRY(depthwise_forward) {
  depthwise_forward_cpu(problem(fields),
                        {.table = fields["table"], .x = fields["x"], .out = fields["out"]});
  return 0;
}

ENTRY(depthwise_backward) {
  depthwise_backward_cpu(problem(fields), {.table = fields["table"],
                                           .x = fields["x"],
                                           .out = fields["grad_out"],
                                           .grad_z = fields["grad_z"],
                                           .grad_x = fields["grad_x"],
                                           .partial = fields["partials"],
                                           .weight_grad = fields["weight_grad"]});
  return 0;
}

}  // namespace
}  // namespace hmstunet
