// What dynamic_conv/cpu.py and dynamic_conv/gpu.py call.

#include "common/cpu.h"
#include "common/entry.h"
#include "dynamic_conv/dynamic_conv.h"
#include "dynamic_conv/simd.h"

namespace hmstunet {
namespace {

Typed typed(const Fields& fields, const std::string& name) {
  return {.data = fields[name], .dtype = fields[name + "_dtype"]};
}

DynamicConvProblem problem(const Fields& fields) {
  return {.batch = fields["batch"],
          .kernels = fields["kernels"],
          .out_channels = fields["out_channels"],
          .in_channels = fields["in_channels"],
          .taps = fields["taps"],
          .weight = typed(fields, "weight"),
          .kernel_gate = typed(fields, "kernel_gate"),
          .spatial_gate = typed(fields, "spatial_gate"),
          .in_gate = typed(fields, "in_gate"),
          .out_gate = typed(fields, "out_gate"),
          .out_dtype = fields["out_dtype"]};
}

ENTRY(dynamic_conv_cpu) {
  FOR_THIS_CPU(mixing)({.batch = fields["batch"],
                        .kernels = fields["kernels"],
                        .rows = fields["rows"],
                        .columns = fields["columns"],
                        .threads = fields["threads"],
                        .weight = fields["weight"],
                        .kernel_gate = fields["kernel_gate"],
                        .column_gate = fields["column_gate"],
                        .row_gate = fields["row_gate"],
                        .out = fields["out"],
                        .grad_weight = fields["grad_weight"],
                        .grad_kernel_gate = fields["grad_kernel_gate"],
                        .grad_column_gate = fields["grad_column_gate"],
                        .grad_row_gate = fields["grad_row_gate"]});
  return 0;
}

ENTRY(dynamic_conv_workspace) { return dynamic_conv_workspace(problem(fields)); }

ENTRY(dynamic_conv_forward) {
  dynamic_conv_forward(problem(fields), fields["out"], fields.queue());
  return 0;
}

ENTRY(dynamic_conv_backward) {
  const DynamicConvGradients grads{.weight = fields["grad_weight"],
                                   .kernel_gate = fields["grad_kernel_gate"],
                                   .spatial_gate = fields["grad_spatial_gate"],
                                   .in_gate = fields["grad_in_gate"],
                                   .out_gate = fields["grad_out_gate"]};
  dynamic_conv_backward(problem(fields), fields["grad_out"], grads, fields["workspace"],
                        fields.queue());
  return 0;
}

}  // namespace
}  // namespace hmstunet
