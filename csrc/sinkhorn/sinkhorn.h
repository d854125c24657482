// The windowed Sinkhorn solver: its interface, and the maths that the CPU and the GPU share.
//
// K = exp(-distance^2 / reg) factors into Ky * Kx and underflows fp32 a few cells from a point.
// So a point only meets a small window of cells: 8 x 8 at stride 8 and reg 10.
#pragma once

#include <cmath>

#include "common/types.h"

namespace hmstunet {

constexpr float kSinkhornEps = 1e-16f;
constexpr float kMassEps = 1e-6f;
// exp(-x) is under the smallest normal float from here on. u and v stay below 1 / kSinkhornEps,
// so a term that the window leaves out is under 1e-6 of the kSinkhornEps beside it.
constexpr double kUnderflow = 87.34;

struct SinkhornProblem {
  int batch, height, width;
  int capacity;  // Rows of `points`.
  int stride;
  double reg;
  int iterations;
  const float* density;    // [batch, height, width]
  const float* points;     // [capacity, 2]
  const int64_t* offsets;  // [batch + 1]
  float* beta;             // [batch, height, width]
  float* cost;             // [batch]
};

// One axis of the map, and the windows along it. A window always lies inside the map.
struct Axis {
  int cells, window;
  float stride, reach;

  Axis(int cells, int stride, double reg) : cells(cells), stride(stride) {
    const double radius = std::sqrt(kUnderflow * reg);
    window = int(std::fmin(std::floor(2 * radius / stride) + 1, cells));
    reach = radius;
  }

  // The first cell of a point's window. In range for any coordinate, even NaN.
  HOST_DEVICE int origin(float coordinate) const {
    const float first = ceilf((coordinate - reach) / stride - 0.5f);
    return clamp(int(fminf(fmaxf(first, 0.f), float(cells))), 0, cells - window);
  }

  HOST_DEVICE float centre(int cell) const { return (float(cell) + 0.5f) * stride; }

  // Kept finite, so that a far point costs 0 and not 0 * inf.
  HOST_DEVICE float squared_distance(float coordinate, int cell) const {
    const float d = coordinate - centre(cell);
    return d * d > 1e37f ? 1e37f : d * d;
  }
};

// Half a Sinkhorn step: v from b and K^T u, or u from 1 / N and K v.
HOST_DEVICE float rescale(float marginal, float sum) { return marginal / (sum + kSinkhornEps); }

HOST_DEVICE float potential(float v, float reg) { return reg * logf(v + kSinkhornEps); }

// A point's cost over the cells for which `is_zero(dx, dy)` says that fp32 lost K. They matter
// only if the point is starved of mass: its u, and their v, then near 1 / kSinkhornEps.
template <class IsZero>
HOST_DEVICE double lost_cost(const Axis& x, const Axis& y, double reg, float px, float py, float u,
                             const float* v, int64_t pitch, IsZero is_zero) {
  if (!(u > 1e-6f / kSinkhornEps)) return 0;
  const int x0 = x.origin(px), y0 = y.origin(py), margin = 1 + fminf(x.reach / x.stride / 8, 1e6f);
  const int left = clamp(x0 - margin, 0, x0), right = clamp(x0 + x.window + margin, 0, x.cells);
  const int top = clamp(y0 - margin, 0, y0), bottom = clamp(y0 + y.window + margin, 0, y.cells);
  double cost = 0;
  for (int row = top; row < bottom; ++row) {
    for (int column = left; column < right; ++column) {
      const float dx = px - x.centre(column), dy = py - y.centre(row);
      const double squared = double(dx) * dx + double(dy) * dy;
      if (squared < 1.25 * kUnderflow * reg && is_zero(dx, dy)) {
        cost += squared * exp(-squared / reg) * v[row * pitch + column];
      }
    }
  }
  return u * cost;
}

// On the CPU the offsets and points must be valid.
void sinkhorn_cpu(const SinkhornProblem&, int threads);

// On the GPU they may hold anything. Sort the keys, stably, between these two calls.
void sinkhorn_keys(const SinkhornProblem&, int* keys, Queue);
void sinkhorn_solve(const SinkhornProblem&, const int* sorted_keys, const int64_t* order,
                    float* workspace, bool one_block, Queue);
int64_t sinkhorn_workspace(const SinkhornProblem&);

}  // namespace hmstunet
