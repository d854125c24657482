// One sweep over the points does a point's gather and then its scatter, while its factors are
// in registers. A window's row is one vector.

#include "sinkhorn/simd.h"

#include "common/simd.h"
#include "sinkhorn/sinkhorn.h"

namespace hmstunet {
namespace {

constexpr int N = kMaxLanes < kChunk ? kMaxLanes : kChunk;

// Size is the window's side, or 0 to read its shape at run time.
template <int Size>
void sweep(const Windows& windows, float a, const float* v, float* u, float* sums) {
  const int rows = Size ? Size : windows.rows, columns = Size ? Size : windows.chunks * kChunk;
  const int64_t pitch = windows.pitch;
  const int count = windows.count;
  // N points at a time share one reduction and one division.
  for (int first = 0; first < count; first += N) {
    const int group = count - first < N ? count - first : N;
    const int64_t* corners = windows.corners + first;
    const float* factors = windows.factors + int64_t(first) * (columns + rows);

    Floats<N> scalings = splat<N>(a);
    if (v) {
      Floats<N> products[N];
      for (int i = 0; i < N; ++i) {
        const int point = i < group ? i : 0;
        const float *kx = factors + int64_t(point) * (columns + rows), *ky = kx + columns;
        Floats<N> total = {};
        for (int x = 0; x < columns; x += N) {
          const float* cell = v + corners[point] + x;
          Floats<N> column = ky[0] * load<N>(cell);
          SIMD_UNROLL
          for (int y = 1; y < rows; ++y) column += ky[y] * load<N>(cell + y * pitch);
          total += column * load<N>(kx + x);
        }
        products[i] = total;
      }
      scalings = a / (lane_sums<N>(products) + kSinkhornEps);
    }
    store<N>(u + first, scalings);

    for (int i = 0; i < group; ++i) {
      const float *kx = factors + int64_t(i) * (columns + rows), *ky = kx + columns;
      for (int x = 0; x < columns; x += N) {
        const Floats<N> row = u[first + i] * load<N>(kx + x);
        float* cell = sums + corners[i] + x;
        SIMD_UNROLL
        for (int y = 0; y < rows; ++y, cell += pitch) store<N>(cell, load<N>(cell) + ky[y] * row);
      }
    }
  }
}

}  // namespace

void SIMD_ENTRY(sweep_points)(const Windows& windows, float a, const float* v, float* u,
                              float* sums) {
  const bool usual = windows.rows == kChunk && windows.chunks == 1;
  (usual ? sweep<kChunk> : sweep<0>)(windows, a, v, u, sums);
}

__attribute__((flatten)) void SIMD_ENTRY(sweep_cells)(int64_t cells, const float* __restrict b,
                                                      float* __restrict sums, float* __restrict v) {
  for (int64_t i = 0; i < cells; ++i) v[i] = rescale(b[i], sums[i]), sums[i] = 0;
}

}  // namespace hmstunet
