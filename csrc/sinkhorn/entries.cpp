// What sinkhorn/cpu.py and sinkhorn/gpu.py call.

#include "common/entry.h"
#include "sinkhorn/sinkhorn.h"

namespace hmstunet {
namespace {

SinkhornProblem problem(const Fields& fields) {
  return {.batch = fields["batch"],
          .height = fields["height"],
          .width = fields["width"],
          .capacity = fields["capacity"],
          .stride = fields["stride"],
          .reg = fields["reg"],
          .iterations = fields["iterations"],
          .density = fields["density"],
          .points = fields["points"],
          .offsets = fields["offsets"],
          .beta = fields["beta"],
          .cost = fields["cost"]};
}

ENTRY(sinkhorn_cpu) {
  sinkhorn_cpu(problem(fields), fields["threads"]);
  return 0;
}

ENTRY(sinkhorn_workspace) { return sinkhorn_workspace(problem(fields)); }

ENTRY(sinkhorn_keys) {
  sinkhorn_keys(problem(fields), fields["keys"], fields.queue());
  return 0;
}

ENTRY(sinkhorn_solve) {
  sinkhorn_solve(problem(fields), fields["sorted_keys"], fields["order"], fields["workspace"],
                 fields["one_block"], fields.queue());
  return 0;
}

}  // namespace
}  // namespace hmstunet
