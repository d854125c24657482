// What attention/cpu.py calls.

#include "attention/attention.h"
#include "common/entry.h"

namespace hmstunet {
namespace {

AttentionProblem problem(const Fields& fields) {
  return {.batch = fields["batch"],
          .height = fields["height"],
          .width = fields["width"],
          .heads = fields["heads"],
          .head_size = fields["head_size"],
          .kernel_size = fields["kernel_size"],
          .dilations = fields["dilations"].list(),
          .scale = fields["scale"],
          .masked = fields["masked"],
          .dtype = fields["dtype"],
          .threads = fields["threads"]};
}

Rows rows(const Fields& fields, const std::string& name) {
  return {.data = fields[name], .pitch = fields[name + "_pitch"]};
}

ENTRY(attention_workspace) { return attention_workspace(problem(fields)); }

ENTRY(attention_forward) {
  attention_forward_cpu(problem(fields), {.q = rows(fields, "q"),
                                          .k = rows(fields, "k"),
                                          .v = rows(fields, "v"),
                                          .out = rows(fields, "out")});
  return 0;
}

ENTRY(attention_backward) {
  attention_backward_cpu(problem(fields), {.q = rows(fields, "q"),
                                           .k = rows(fields, "k"),
                                           .v = rows(fields, "v"),
                                           .out = rows(fields, "grad_out"),
                                           .grad_q = rows(fields, "grad_q"),
                                           .grad_k = rows(fields, "grad_k"),
                                           .grad_v = rows(fields, "grad_v"),
                                           .weights = fields["workspace"]});
  return 0;
}

}  // namespace
}  // namespace hmstunet
