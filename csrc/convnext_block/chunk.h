// What the block's two passes share: a chunk of pixels, turned so that pixels go in the lanes.
//
// That way every product has a weight matrix on its left, where it is read as it is stored, and
// any number of channels fills the vectors.
#pragma once

#include "common/cpu.h"
#include "common/product.h"
#include "convnext_block/convnext_block.h"

namespace hmstunet {
namespace {

constexpr int kMostChunkPixels = 256;
constexpr int kHiddenBand = 192;  // Hidden channels that are made and used up at a time.

// Pixels in a chunk: as many as L2 holds, unless that would leave threads idle. No bit of a result
// depends on it.
inline int chunk_pixels(const BlockProblem& p) {
  int pixels = kMostChunkPixels;
  while (pixels > kPixelStep && (pixels * p.channels > 48 << 10 || p.pixels < pixels * p.threads)) {
    pixels /= 2;
  }
  return pixels;
}

struct Chunk {
  const BlockProblem& p;
  int64_t first;
  int pixels;

  int lanes() const { return round_up(pixels, kLanes); }
  int64_t offset(int pixel, int c) const { return (first + pixel) * p.channels + c; }

  void sample_scales(float* scales) const {
    for (int i = 0; i < pixels; ++i) {
      scales[i] = p.sample_scale ? p.sample_scale[(first + i) / p.pixels_per_image] : 1.f;
    }
  }

  // LayerNorm's output.
  SIMD_INLINE Lanes input(int pixel, int c, int count) const {
    return read(p.normalised + offset(pixel, c), count) * read(p.gain + c, count) +
           read(p.shift + c, count);
  }

  // Fills [channels, pixels] from `source(pixel, channel, count)`.
  template <class Source>
  SIMD_INLINE void turn(Panels target, Source source) const {
    transpose(pixels, p.channels, source,
              [=](int c, int pixel, Lanes x, int) SIMD_LAMBDA { write(target.at(c, pixel), x); });
  }

  // Gives [channels, pixels] to `emit(pixel, channel, values, count)`.
  template <class Emit>
  SIMD_INLINE void turn_back(Panels source, Emit emit) const {
    transpose(
        p.channels, pixels,
        [=](int c, int pixel, int) SIMD_LAMBDA { return read(source.at(c, pixel)); }, emit);
  }

  // This chunk's part of fc1's saved output, from a hidden channel on.
  Panels saved(int hidden) const {
    return Panels::packed(p.saved + first * p.hidden, p.hidden).from(hidden);
  }

  Product fc1(int hidden, Panels input, Panels out) const {
    return {.left = {p.fc1_weight + int64_t(hidden) * p.channels, p.channels},
            .right = input,
            .out = out,
            .rows = lesser(p.hidden - hidden, kHiddenBand),
            .depth = p.channels,
            .columns = lanes()};
  }

  // out (+)= weight[:, hidden:] * band
  Product contract(const float* weight, int hidden, Panels band, Panels out) const {
    return {.left = {weight + hidden, p.hidden},
            .right = band,
            .out = out,
            .rows = p.channels,
            .depth = lesser(p.hidden - hidden, kHiddenBand),
            .columns = lanes(),
            .accumulate = hidden > 0};
  }
};

}  // namespace
}  // namespace hmstunet
