// Spreads the depthwise passes over threads, and adds up their parts' gradients.

#include "common/cpu.h"

#include <omp.h>

#include <algorithm>

#include "depthwise/depthwise.h"

namespace hmstunet {
namespace {

// The parts don't depend on the thread count, and so neither do the bits of a gradient.
constexpr int64_t kMaxParts = 64;

}  // namespace

void depthwise_cpu(DepthwisePass pass, const DepthwiseProblem& p, const DepthwiseTensors& x) {
  const bool forward = pass == DepthwisePass::kForward, norm = pass == DepthwisePass::kNormBackward;
  const int64_t bytes = p.pixels() * p.channels * (p.dtype == DType::kFloat32 ? 4 : 2);
  prefer_huge_pages(forward ? x.out : norm ? x.grad_z : x.grad_x, bytes);
  if (forward) prefer_huge_pages(x.normalised, bytes);

  const int64_t pitch = ceil_div(p.channels, kWidestLanes) * kWidestLanes, tiles = p.tiles();
  const int parts = std::min(tiles, kMaxParts);
  const int64_t part_size = norm ? kNormSums * pitch : x.grad_weight ? p.taps() * pitch : 0;
  const int64_t thread_size = forward ? kTileRows * kTileColumns * pitch : 0;
  float* const taps = scratch(p.taps() * pitch + parts * part_size + p.threads * thread_size);
  float* const sums = taps + p.taps() * pitch;
  DepthwiseKernel* kernel = FOR_THIS_CPU(depthwise);

#pragma omp parallel num_threads(p.threads) if (parts > 1)
  {
    if (x.weight) {
#pragma omp for schedule(static)
      for (int t = 0; t < p.taps(); ++t) {
        for (int c = 0; c < pitch; ++c) {
          taps[t * pitch + c] = c < p.channels ? x.weight[c * p.taps() + t] : 0;
        }
      }
    }
    float* const own = sums + parts * part_size + omp_get_thread_num() * thread_size;
#pragma omp for schedule(guided)
    for (int part = 0; part < parts; ++part) {
      const DepthwiseScratch memory{sums + part * part_size, own, taps, pitch};
      std::fill_n(memory.part, part_size, 0.f);
      kernel(pass, p, x, memory, part * tiles / parts, (part + 1) * tiles / parts);
    }
    if (norm) {
#pragma omp single
      std::copy_n(add_parts(sums, parts, part_size, part_size), kNormSums * p.channels,
                  x.grad_norm);
    } else if (x.grad_weight) {
#pragma omp for schedule(static)
      for (int t = 0; t < p.taps(); ++t) {
        const float* total = add_parts(sums + t * pitch, parts, part_size, pitch);
        for (int c = 0; c < p.channels; ++c) x.grad_weight[c * p.taps() + t] = total[c];
      }
    }
  }
}

}  // namespace hmstunet
