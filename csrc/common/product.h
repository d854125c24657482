// The fp32 matrix product inside the CPU kernels.
//
// The left matrix is read in place, a scalar at a time, so weights need no packing and no copy of
// them can go stale. The right matrix is a row of panels, each as wide as a tile of registers.
#pragma once

#include "common/lanes.h"

namespace hmstunet {
namespace {

constexpr int kProductRows = 6;
// With the rows, as many sums as the registers hold: 24 of AVX-512's 32, or 12 of 16.
constexpr int kProductVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanel = kProductVectors * kLanes;
// A panel of the right matrix serves this many rows before the next one is read.
constexpr int kBandRows = 8 * kProductRows;
// Rounding grows with the length of one running sum, so a deeper product is added up in pieces.
constexpr int kMostTerms = 384;

// A row-major matrix.
struct Matrix {
  const float* data;
  int64_t pitch;
};

// A matrix whose columns are cut into panels of kPanel.
struct Panels {
  float* data;
  int64_t panel_step, row_step;

  static Panels packed(float* data, int64_t rows) { return {data, rows * kPanel, kPanel}; }
  static Panels row_major(float* data, int64_t pitch) { return {data, kPanel, pitch}; }

  SIMD_INLINE float* at(int64_t row, unsigned column) const {
    return data + column / kPanel * panel_step + row * row_step + column % kPanel;
  }
  Panels from(int64_t row, unsigned column = 0) const {
    return {at(row, column), panel_step, row_step};
  }
};

struct Product {
  Matrix left;   // [rows, depth]
  Panels right;  // [depth, columns], packed, and readable to the end of the last vector.
  Panels out;    // [rows, columns]
  int rows, depth, columns;
  bool accumulate;
};

// One tile of `Vectors` vectors by up to kProductRows rows. Missing rows repeat the last one.
template <int Vectors>
__attribute__((noinline)) void multiply_tile(const Product& p, int top, int left) {
  const int rows = lesser(p.rows - top, kProductRows), depth = p.depth;
  const int last_lanes = lesser(p.columns - left - (Vectors - 1) * kLanes, kLanes);
  const int64_t out_step = p.out.row_step, ahead = kProductRows * p.left.pitch * sizeof(float);
  const float* b = p.right.at(0, left);
  float* out = p.out.at(top, left);
  const float* a[kProductRows];
  Lanes sums[kProductRows][Vectors];
  SIMD_UNROLL
  for (int r = 0; r < kProductRows; ++r) {
    a[r] = p.left.data + (top + lesser(r, rows - 1)) * p.left.pitch;
    SIMD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = Lanes{};
      if (v * kLanes % 16 == 0)
        __builtin_prefetch(out + lesser(r, rows - 1) * out_step + v * kLanes, 1);
    }
  }
  auto step = [&](int64_t k) SIMD_LAMBDA {
    Lanes row[Vectors];
    SIMD_UNROLL
    for (int v = 0; v < Vectors; ++v) row[v] = read(b + k * kPanel + v * kLanes);
    SIMD_UNROLL
    for (int r = 0; r < kProductRows; ++r) {
      SIMD_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] += a[r][k] * row[v];
    }
  };
  int64_t k = 0;
  for (; k + 16 <= depth; k += 16) {  // A line of each row, while the next tile's are fetched.
    SIMD_UNROLL
    for (int r = 0; r < kProductRows; ++r) {
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(a[r] + k) + ahead), 0, 2);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 16; ++i) step(k + i);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) step(k);

  auto finish = [&](bool accumulate, int rows, int last_lanes) SIMD_LAMBDA {
    SIMD_UNROLL
    for (int r = 0; r < kProductRows; ++r) {
      if (r >= rows) break;
      SIMD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* target = out + r * out_step + v * kLanes;
        const int count = v + 1 < Vectors ? kLanes : last_lanes;
        write(target, accumulate ? sums[r][v] + read(target, count) : sums[r][v], count);
      }
    }
  };
  if (rows < kProductRows || last_lanes < kLanes) return finish(p.accumulate, rows, last_lanes);
  p.accumulate ? finish(true, kProductRows, kLanes) : finish(false, kProductRows, kLanes);
}

template <int Vectors = kProductVectors>
SIMD_INLINE void multiply_narrowest_tile(const Product& p, int top, int left) {
  if constexpr (Vectors > 1) {
    if (p.columns - left <= (Vectors - 1) * kLanes) {
      return multiply_narrowest_tile<Vectors - 1>(p, top, left);
    }
  }
  multiply_tile<Vectors>(p, top, left);
}

// out (+)= left * right. `finish(top, rows, left, columns)` sees each tile while it is in L1.
template <class Finish>
SIMD_INLINE void multiply(const Product& p, Finish finish) {
  for (int band = 0; band < p.rows; band += kBandRows) {
    const int end = lesser(band + kBandRows, p.rows);
    for (int left = 0; left < p.columns; left += kPanel) {
      for (int top = band; top < end; top += kProductRows) {
        for (int k = 0; k < p.depth; k += kMostTerms) {
          Product piece = p;
          piece.left.data += k;
          piece.right = p.right.from(k);
          piece.depth = lesser(p.depth - k, kMostTerms);
          piece.accumulate |= k > 0;
          multiply_narrowest_tile(piece, top, left);
        }
        finish(top, lesser(end - top, kProductRows), left, lesser(p.columns - left, kPanel));
      }
    }
  }
}

SIMD_INLINE void multiply(const Product& p) {
  multiply(p, [](int, int, int, int) {});
}

}  // namespace
}  // namespace hmstunet
