// What convnext_block/cpu.py calls.

#include "common/cpu.h"
#include "common/entry.h"
#include "convnext_block/convnext_block.h"

namespace hmstunet {
namespace {

BlockProblem problem(const Fields& fields) {
  return {.pixels = fields["pixels"],
          .pixels_per_image = fields["pixels_per_image"],
          .channels = fields["channels"],
          .hidden = fields["hidden"],
          .threads = fields["threads"],
          .tanh_form = fields["tanh_form"],
          .normalised = fields["normalised"],
          .gain = fields["gain"],
          .shift = fields["shift"],
          .fc1_weight = fields["fc1_weight"],
          .fc1_bias = fields["fc1_bias"],
          .fc2_weight = fields["fc2_weight"],
          .fc2_bias = fields["fc2_bias"],
          .scale = fields["scale"],
          .sample_scale = fields["sample_scale"],
          .saved = fields["saved"]};
}

ENTRY(convnext_block_forward) {
  const BlockProblem p = problem(fields);
  const BlockForward tensors{.x = fields["x"], .out = fields["out"]};
  prefer_huge_pages(p.saved, p.pixels * p.hidden * sizeof(float));
  prefer_huge_pages(tensors.out, p.pixels * p.channels * sizeof(float));
  FOR_THIS_CPU(block_forward)(p, tensors);
  return 0;
}

ENTRY(convnext_block_backward) {
  const BlockProblem p = problem(fields);
  const BlockBackward tensors{.grad_out = fields["grad_out"],
                              .rstd = fields["rstd"],
                              .grad_z = fields["grad_z"],
                              .sums = fields["sums"],
                              .grad_fc1_weight = fields["grad_fc1_weight"],
                              .grad_fc1_bias = fields["grad_fc1_bias"],
                              .grad_fc2_weight = fields["grad_fc2_weight"],
                              .grad_scale = fields["grad_scale"]};
  prefer_huge_pages(tensors.grad_z, p.pixels * p.channels * sizeof(float));
  FOR_THIS_CPU(block_backward)(p, tensors);
  return 0;
}

}  // namespace
}  // namespace hmstunet
