// The inner loops of the CPU Sinkhorn, built once per instruction set.
#pragma once

#include <cstdint>

namespace hmstunet {

constexpr int kChunk = 8;  // A window's rows are padded with zeros to whole chunks.

// Some points' windows into one map.
struct Windows {
  int count, rows, chunks;
  int64_t pitch;           // Floats per row of the map.
  const int64_t* corners;  // [count]: each window's first cell.
  const float* factors;    // [count, chunks * kChunk + rows]: Kx, then Ky.
};

// For each point, sets u = a / (K v + eps), or u = a if `v` is null, and adds K^T u to `sums`.
using SweepPoints = void(const Windows&, float a, const float* v, float* u, float* sums);
// Sets v = b / (sums + eps), and clears `sums`.
using SweepCells = void(int64_t cells, const float* b, float* sums, float* v);

SweepPoints sweep_points_baseline, sweep_points_avx2, sweep_points_avx512;
SweepCells sweep_cells_baseline, sweep_cells_avx2, sweep_cells_avx512;

}  // namespace hmstunet
