// The block's forward: out = x + scale * fc2(gelu(fc1(normalised * gain + shift))).
//
// A thread takes a chunk of pixels through all of it. The hidden activation goes from fc1 to fc2 a
// band at a time, and never leaves L2.

#include <omp.h>

#include "convnext_block/chunk.h"
#include "convnext_block/gelu.h"

namespace hmstunet {
namespace {

void forward(const Chunk chunk, const BlockForward x, float* memory) {
  const BlockProblem p = chunk.p;
  const int64_t size = round_up(chunk.pixels, kPanel) * p.channels;
  const Panels input = Panels::packed(memory, p.channels);
  const Panels output = Panels::packed(memory + size, p.channels);
  const Panels band = Panels::packed(memory + 2 * size, kHiddenBand);
  const int64_t start = chunk.offset(0, 0), bytes = size * sizeof(float);
  Prefetcher residual(x.x + start, bytes), target(x.out + start, bytes);
  Prefetcher next(p.normalised + chunk.offset(chunk.pixels, 0), bytes);

  chunk.turn(input, [&](int i, int c, int count) SIMD_LAMBDA { return chunk.input(i, c, count); });
  for (int hidden = 0; hidden < p.hidden; hidden += kHiddenBand) {
    const Panels raw = p.saved ? chunk.saved(hidden) : band;
    multiply(chunk.fc1(hidden, input, raw), [&](int top, int rows, int left, int columns) {
      const int lines = round_up(kPanel * kProductRows / 4, 16) / 16;  // If hidden is 4 * channels.
      residual(lines), target(lines), next(lines);
      const float* source = raw.at(top, left);
      float* active = band.at(top, left);
      for (int r = 0; r < rows; ++r) {
        const float bias = p.fc1_bias[hidden + top + r];
        for (int i = r * kPanel; i < r * kPanel + columns; i += kLanes) {
          write(active + i, gelu(read(source + i) + bias, p.tanh_form).value);
        }
      }
    });
    multiply(chunk.contract(p.fc2_weight, hidden, band, output));
  }
  float factors[kMostChunkPixels];
  chunk.sample_scales(factors);
  chunk.turn_back(output, [&](int i, int c, Lanes sum, int count) SIMD_LAMBDA {
    const Lanes branch = (sum + read(p.fc2_bias + c, count)) * read(p.scale + c, count);
    const int64_t at = start + i * p.channels + c;
    write(x.out + at, read(x.x + at, count) + factors[i] * branch, count);
  });
}

}  // namespace

void SIMD_ENTRY(block_forward)(const BlockProblem& p, const BlockForward& x) {
  const int pixels = chunk_pixels(p);
  const int64_t per_thread = pixels * (2 * p.channels + kHiddenBand);
  float* const memory = scratch(p.threads * per_thread);
#pragma omp parallel for schedule(guided) num_threads(p.threads) if (p.pixels > pixels)
  for (int64_t first = 0; first < p.pixels; first += pixels) {
    const Chunk chunk{p, first, int(lesser(p.pixels - first, pixels))};
    forward(chunk, x, memory + omp_get_thread_num() * per_thread);
  }
}

}  // namespace hmstunet
