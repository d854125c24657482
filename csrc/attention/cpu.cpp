// Spreads the attention passes over threads.

#include <algorithm>

#include "attention/attention.h"
#include "common/cpu.h"

namespace hmstunet {
namespace {

constexpr int64_t kElementsPerThread = 1 << 13;  // Below this, waking a thread costs more.

int64_t pixel_count(const AttentionProblem& p) { return p.batch * p.height * p.width; }

int part_count(const AttentionProblem& p) {
  const int64_t elements = pixel_count(p) * p.heads * p.head_size;
  return clamp<int64_t>(elements / kElementsPerThread, 1, p.threads);
}

int64_t ring_size(const AttentionProblem& p) {
  const int groups = p.dilations.size();
  int64_t reach = 0;
  for (int group = 0; group < groups; ++group) reach = std::max(reach, attention_reach(p, group));
  const int64_t taps = p.kernel_size * p.kernel_size;
  return attention_ring_pixels(reach) * (p.heads / groups) * taps * kWeightsPerTap;
}

void run(AttentionPass pass, const AttentionProblem& p, AttentionTensors tensors,
         std::initializer_list<Rows> outputs) {
  const int64_t pixels = pixel_count(p), channels = int64_t(p.heads) * p.head_size;
  const int64_t element_size = p.dtype == DType::kFloat32 ? 4 : 2;
  for (Rows rows : outputs) {
    prefer_huge_pages(rows.data, ((pixels - 1) * rows.pitch + channels) * element_size);
  }
  const std::vector<float> zeros(channels);
  tensors.zeros = zeros.data();

  AttentionKernel* kernel = FOR_THIS_CPU(attention);
  const int parts = part_count(p);
  const int64_t share = ceil_div<int64_t>(pixels, parts * kRangeStep) * kRangeStep;
  // The whole team even for a few parts: OpenMP ends and restarts threads when its size changes.
#pragma omp parallel for schedule(static) num_threads(p.threads) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    AttentionTensors own = tensors;
    if (own.weights) own.weights += part * ring_size(p);
    const int64_t begin = part * share, end = std::min(pixels, begin + share);
    if (begin < end) kernel(pass, p, own, begin, end);
  }
}

}  // namespace

int64_t attention_reach(const AttentionProblem& p, int group) {
  const int64_t r = p.dilations[group];
  auto along = [&](int64_t size) {
    return std::min<int64_t>(p.kernel_size / 2, (size - 1) / r) * r;
  };
  return ceil_div<int64_t>(along(p.height) * p.width + along(p.width), kRangeStep) * kRangeStep;
}

int64_t attention_ring_pixels(int64_t reach) {
  int64_t pixels = kRangeStep;
  while (pixels < 2 * reach + kRangeStep) pixels *= 2;
  return pixels;
}

int64_t attention_workspace(const AttentionProblem& p) { return part_count(p) * ring_size(p); }

void attention_forward_cpu(const AttentionProblem& p, AttentionTensors x) {
  run(AttentionPass::kForward, p, x, {x.out});
}

void attention_backward_cpu(const AttentionProblem& p, AttentionTensors x) {
  run(AttentionPass::kBackward, p, x, {x.grad_q, x.grad_k, x.grad_v});
}

}  // namespace hmstunet
