// Spreads the attention passes over threads.

#include <algorithm>

#include "attention.h"
#include "cpu.h"

namespace hmstunet {
namespace {

constexpr int64_t kElementsPerThread = 1 << 13;  // Below this, waking a thread costs more.

int64_t pixel_count(const AttentionProblem& p) { return p.batch * p.height * p.width; }

void run(std::initializer_list<AttentionPass> passes, const AttentionProblem& p,
         AttentionTensors tensors, std::initializer_list<Rows> outputs) {
  const int64_t pixels = pixel_count(p), channels = int64_t(p.heads) * p.head_size;
  const int64_t element_size = p.dtype == DType::kFloat32 ? 4 : 2;
  for (Rows rows : outputs) {
    prefer_huge_pages(rows.data, ((pixels - 1) * rows.pitch + channels) * element_size);
  }
  const std::vector<float> zeros(channels);
  tensors.zeros = zeros.data();

  AttentionKernel* kernel = FOR_THIS_CPU(attention);
  const int parts = clamp<int64_t>(pixels * channels / kElementsPerThread, 1, p.threads);
  const int64_t share = ceil_div<int64_t>(pixels, parts * kRangeStep) * kRangeStep;
  // The whole team even for a few parts: OpenMP ends and restarts threads when its size changes.
#pragma omp parallel num_threads(p.threads) if (parts > 1)
  for (AttentionPass pass : passes) {
#pragma omp for schedule(static)
    for (int part = 0; part < parts; ++part) {
      kernel(pass, p, tensors, part * share, std::min(pixels, (part + 1) * share));
    }
  }
}

}  // namespace

int64_t attention_workspace(const AttentionProblem& p) {
  const int64_t padded = ceil_div<int64_t>(pixel_count(p), kRangeStep) * kRangeStep;
  return padded * p.heads * p.kernel_size * p.kernel_size * kWeightsPerTap;
}

void attention_forward_cpu(const AttentionProblem& p, AttentionTensors x) {
  run({AttentionPass::kForward}, p, x, {x.out});
}

void attention_backward_cpu(const AttentionProblem& p, AttentionTensors x) {
  prefer_huge_pages(x.weights, attention_workspace(p) * sizeof(float));
  run({AttentionPass::kBackwardQueries, AttentionPass::kBackwardKeys}, p, x,
      {x.grad_q, x.grad_k, x.grad_v});
}

}  // namespace hmstunet
