// Spreads the depthwise passes over threads.

#include <algorithm>
#include <memory>

#include "common/cpu.h"
#include "depthwise/depthwise.h"

namespace hmstunet {
namespace {

// The parts don't depend on the thread count, and so neither do the bits of a gradient.
constexpr int64_t kMaxParts = 64;

void run(DepthwisePass pass, const DepthwiseProblem& p, const DepthwiseTensors& x, void* output) {
  const int64_t element_size = p.dtype == DType::kFloat32 ? 4 : 2;
  prefer_huge_pages(output, p.batch * p.height * p.width * p.channels * element_size);
  DepthwiseKernel* kernel = FOR_THIS_CPU(depthwise);
  const int parts = depthwise_parts(p);
  const int64_t tiles = p.tiles(), tile_size = kTileRows * kTileColumns * p.channels;
  const int workers = std::min(parts, p.threads);
  const std::unique_ptr<float[]> scratch(new float[workers * tile_size]);
#pragma omp parallel for schedule(static) num_threads(p.threads) if (workers > 1)
  for (int worker = 0; worker < workers; ++worker) {
    for (int part = worker * parts / workers; part < (worker + 1) * parts / workers; ++part) {
      DepthwiseTensors own = x;
      if (own.partial) own.partial += part * p.table_size();
      kernel(pass, p, own, &scratch[worker * tile_size], part * tiles / parts,
             (part + 1) * tiles / parts);
    }
  }
}

}  // namespace

int depthwise_parts(const DepthwiseProblem& p) { return std::min(p.tiles(), kMaxParts); }

void depthwise_forward_cpu(const DepthwiseProblem& p, const DepthwiseTensors& x) {
  run(DepthwisePass::kForward, p, x, x.out);
}

void depthwise_backward_cpu(const DepthwiseProblem& p, const DepthwiseTensors& x) {
  run(DepthwisePass::kBackwardParameters, p, x, x.grad_z);
  if (x.grad_x) run(DepthwisePass::kBackwardInput, p, x, x.grad_x);
}

}  // namespace hmstunet
