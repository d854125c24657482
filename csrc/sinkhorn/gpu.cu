// The GPU Sinkhorn.
//
// Points are sorted by the first cell of their window. The points that reach a cell are then one
// range of that list per window row, so both half-steps are gathers, in a fixed order. K is
// computed where it is used: one exponential is cheaper than two loads from a table.
//
// A small image runs all its iterations in one block, from shared memory. A large one would leave
// the GPU idle that way, so each half-step is a launch with a thread per cell or point.

#include <algorithm>

#include "common/device.cuh"
#include "sinkhorn/sinkhorn.h"

namespace hmstunet {
namespace {

constexpr int kImageThreads = 1024;  // In a block that owns an image.
constexpr int kThreads = 128;        // In a block of a thread per cell or point.
constexpr int kColumns = 8;          // Of a window, whose distances a thread holds in registers.

struct alignas(16) Point {
  float x, y, u;
  int key;  // (image * height + row) * width + column, of the window's first cell.
};

struct Solver {
  SinkhornProblem p;
  Axis x, y;
  // K = 2^((exponent + exponent_rest) * distance^2). In one float, its rounding would bias every K.
  float exponent, exponent_rest;
  Point* points;  // [capacity], in the order of their keys.
  int* starts;    // [batch * cells + 1]: how many points have a smaller key.
  float* b;       // [batch * cells]
  float* v;       // [batch * cells]

  Solver(const SinkhornProblem& p, float* workspace)
      : p(p),
        x(p.width, p.stride, p.reg),
        y(p.height, p.stride, p.reg),
        exponent(nextafterf(-M_LOG2E / p.reg, 0)),  // Both are negative, so inf gives no NaN.
        exponent_rest(-M_LOG2E / p.reg - exponent),
        points(reinterpret_cast<Point*>(workspace)) {
    if (!workspace) return;
    b = workspace + 4 * int64_t(p.capacity);
    v = b + all_cells();
    starts = reinterpret_cast<int*>(v + all_cells());
  }

  HOST_DEVICE int cells() const { return p.height * p.width; }
  HOST_DEVICE int all_cells() const { return p.batch * cells(); }
  __device__ int first_point(int image) const { return starts[image * cells()]; }
  __device__ int count(int image) const { return first_point(image + 1) - first_point(image); }

  // Both half-steps must round K alike: any difference scales u and v again in each iteration.
  __device__ __forceinline__ float kernel(float dx, float dy) const {
    const float squared = fmaf(dx, dx, dy * dy);
    const float power = fmaf(exponent, squared, exponent_rest * squared);
#ifdef __CUDA_ARCH__
    float k;  // exp2f would add three instructions for subnormal results.
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(k) : "f"(power));
    return k;
#else
    return power < -126 ? 0.f : exp2f(power);
#endif
  }

  // K^T u at one cell of an image. `bins` is that image's part of `starts`.
  __device__ __forceinline__ float sum_over_points(int row, int column, const int* bins,
                                                   const Point* sorted) const {
    const float cx = x.centre(column), cy = y.centre(row);
    const int left = max(column - x.window + 1, 0);
    float sum = 0;
    for (int r = max(row - y.window + 1, 0); r <= row; ++r) {
      const int end = bins[r * p.width + column + 1];
      for (int i = bins[r * p.width + left]; i < end; ++i) {
        const Point point = sorted[i];
        sum += point.u * kernel(point.x - cx, point.y - cy);
      }
    }
    return sum;
  }

  // K v at one point. `map` is that image's v.
  __device__ __forceinline__ float sum_over_cells(const Point& point, const float* map) const {
    const int x0 = x.origin(point.x), y0 = y.origin(point.y);
    float sum = 0;
    for (int first = 0; first < x.window; first += kColumns) {
      float dx[kColumns];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) dx[c] = point.x - x.centre(x0 + first + c);
      for (int r = y0; r < y0 + y.window; ++r) {
        const float* cell = map + r * p.width + x0 + first;
        const float dy = point.y - y.centre(r);
        float row = 0;
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          if (first + c < x.window) row += kernel(dx[c], dy) * cell[c];
        }
        sum += row;
      }
    }
    return sum;
  }

  // A point's cost times N, since u = (1 / N) / (K v + eps). It runs once, so it affords doubles.
  __device__ double mean_squared_distance(const Point& point, const float* map) const {
    const int x0 = x.origin(point.x), y0 = y.origin(point.y);
    double mass = kSinkhornEps, moment = 0;
    for (int r = y0; r < y0 + y.window; ++r) {
      for (int c = x0; c < x0 + x.window; ++c) {
        const double dx = double(point.x) - x.centre(c), dy = double(point.y) - y.centre(r);
        const double share = double(kernel(dx, dy)) * map[r * p.width + c];
        mass += share, moment += share * (dx * dx + dy * dy);
      }
    }
    return moment / mass;
  }
};

// How many of the first `size` values are below `bound`. In range even if they aren't sorted.
template <class T>
__device__ int count_below(const T* values, int size, int64_t bound) {
  int low = 0;
  for (int high = size; low < high;) {
    const int middle = low + (high - low) / 2;
    if (values[middle] < bound) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A thread per row of `points`. A row that no image owns gets a key past every cell. Nothing else
// reads the offsets, so bad ones cannot lead out of bounds.
__global__ void keys_kernel(Solver s, int* keys) {
  const int64_t i = thread_in_grid();
  if (i >= s.p.capacity) return;
  const int image = count_below(s.p.offsets, s.p.batch + 1, i + 1) - 1;
  const int cell = s.y.origin(s.p.points[2 * i + 1]) * s.p.width + s.x.origin(s.p.points[2 * i]);
  keys[i] = image >= 0 && image < s.p.batch ? image * s.cells() + cell : s.all_cells();
}

// A thread per cell and per point: fills `starts` and `points`, with u = 1 / N.
__global__ void bin_kernel(Solver s, const int* keys, const int64_t* order) {
  const int64_t i = thread_in_grid();
  const int capacity = s.p.capacity;
  if (i <= s.all_cells()) s.starts[i] = count_below(keys, capacity, i);
  if (i >= capacity) return;
  const int64_t first_key = keys[i] / s.cells() * s.cells();
  const int count =
      count_below(keys, capacity, first_key + s.cells()) - count_below(keys, capacity, first_key);
  s.points[i] = {s.p.points[2 * order[i]], s.p.points[2 * order[i] + 1], 1.f / count, keys[i]};
}

// A block per image: b = density / (its sum + eps).
__global__ void __launch_bounds__(kImageThreads, 1) normalise_kernel(Solver s) {
  const int first = blockIdx.x * s.cells();
  double sum = 0;
  for (int i = threadIdx.x; i < s.cells(); i += kImageThreads) sum += s.p.density[first + i];
  const double mass = block_sum(sum, shared_memory<double>()) + kMassEps;
  for (int i = threadIdx.x; i < s.cells(); i += kImageThreads) {
    s.b[first + i] = s.p.density[first + i] / mass;
  }
}

__global__ void update_cells_kernel(Solver s) {
  const int64_t i = thread_in_grid();
  if (i >= s.all_cells()) return;
  const int cell = int(i) % s.cells();
  const float sum =
      s.sum_over_points(cell / s.p.width, cell % s.p.width, s.starts + i - cell, s.points);
  s.v[i] = rescale(s.b[i], sum);
}

__global__ void update_points_kernel(Solver s) {
  const int64_t i = thread_in_grid();
  if (i >= s.first_point(s.p.batch)) return;
  const Point point = s.points[i];
  const int image = point.key / s.cells();
  s.points[i].u = rescale(1.f / s.count(image), s.sum_over_cells(point, s.v + image * s.cells()));
}

// All iterations of one image, by one block. `bins` counts from `points`.
__device__ __forceinline__ void iterate(const Solver& s, int count, const float* b, const int* bins,
                                        Point* points, float* v) {
  const int width = s.p.width, rows_per_step = kImageThreads / width;
  const int first_row = threadIdx.x / width, first_column = threadIdx.x % width;
  for (int iteration = 0; iteration < s.p.iterations; ++iteration) {
    int row = first_row, column = first_column;
    for (int i = threadIdx.x; i < s.cells(); i += kImageThreads) {
      v[i] = rescale(b[i], s.sum_over_points(row, column, bins, points));
      row += rows_per_step, column += kImageThreads - rows_per_step * width;
      if (column >= width) column -= width, ++row;
    }
    __syncthreads();  // v is complete.
    for (int i = threadIdx.x; i < count; i += kImageThreads) {
      const Point point = points[i];
      points[i].u = rescale(1.f / count, s.sum_over_cells(point, v));
    }
    __syncthreads();  // u is complete.
  }
}

// A block per image. Shared memory holds `room` points, then v and the bins. An image with more
// points leaves them in global memory.
__global__ void __launch_bounds__(kImageThreads) solve_image_kernel(Solver s, int room) {
  const int first_cell = blockIdx.x * s.cells();
  const int first = s.first_point(blockIdx.x), count = s.count(blockIdx.x);
  if (count == 0) return;
  Point* points = shared_memory<Point>();
  float* v = reinterpret_cast<float*>(points + room);
  int* bins = reinterpret_cast<int*>(v + s.cells());
  for (int i = threadIdx.x; i <= s.cells(); i += kImageThreads) {
    bins[i] = s.starts[first_cell + i] - first;
  }
  const int copied = count <= room ? count : 0;
  for (int i = threadIdx.x; i < copied; i += kImageThreads) points[i] = s.points[first + i];
  __syncthreads();

  // Two calls, so that each is compiled for its own address space.
  if (copied) {
    iterate(s, count, s.b + first_cell, bins, points, v);
  } else {
    iterate(s, count, s.b + first_cell, bins, s.points + first, v);
  }
  for (int i = threadIdx.x; i < copied; i += kImageThreads) s.points[first + i].u = points[i].u;
  for (int i = threadIdx.x; i < s.cells(); i += kImageThreads) s.v[first_cell + i] = v[i];
}

// A block per image: beta and the cost.
__global__ void __launch_bounds__(kImageThreads) report_kernel(Solver s) {
  const int first_cell = blockIdx.x * s.cells();
  const int first = s.first_point(blockIdx.x), count = s.count(blockIdx.x);
  const float reg = s.p.reg;
  for (int i = threadIdx.x; i < s.cells(); i += kImageThreads) {
    s.p.beta[first_cell + i] = count ? potential(s.v[first_cell + i], reg) : 0.f;
  }
  double total = 0;
  for (int i = threadIdx.x; i < count; i += kImageThreads) {
    const Point point = s.points[first + i];
    const float* v = s.v + first_cell;
    total += s.mean_squared_distance(point, v) / count;
    total += lost_cost(s.x, s.y, s.p.reg, point.x, point.y, point.u, v, s.p.width,
                       [&](float dx, float dy) { return s.kernel(dx, dy) == 0; });
  }
  const float cost = block_sum(total, shared_memory<double>());
  if (threadIdx.x == 0) s.p.cost[blockIdx.x] = cost;
}

}  // namespace

int64_t sinkhorn_workspace(const SinkhornProblem& p) {
  return 4 * int64_t(p.capacity) + 3 * int64_t(p.batch) * p.height * p.width + 1;
}

void sinkhorn_keys(const SinkhornProblem& p, int* keys, Queue queue) {
  const Launcher launch(queue);
  launch(keys_kernel, ceil_div(p.capacity, kThreads), kThreads, 0, Solver(p, nullptr), keys);
}

void sinkhorn_solve(const SinkhornProblem& p, const int* sorted_keys, const int64_t* order,
                    float* workspace, bool one_block, Queue queue) {
  const Launcher launch(queue);
  const Solver s(p, workspace);
  const int cell_blocks = ceil_div(s.all_cells() + 1, kThreads);
  const int point_blocks = ceil_div(p.capacity, kThreads);
  const size_t sum_bytes = kWarp * sizeof(double), map_bytes = (2 * size_t(s.cells()) + 1) * 4;

  launch(bin_kernel, std::max(cell_blocks, point_blocks), kThreads, 0, s, sorted_keys, order);
  launch(normalise_kernel, p.batch, kImageThreads, sum_bytes, s);
  if (one_block && map_bytes <= kMaxShared) {
    const int room = std::min<size_t>(p.capacity, (kMaxShared - map_bytes) / sizeof(Point));
    launch(solve_image_kernel, p.batch, kImageThreads, room * sizeof(Point) + map_bytes, s, room);
  } else {
    for (int iteration = 0; iteration < p.iterations; ++iteration) {
      launch(update_cells_kernel, cell_blocks, kThreads, 0, s);
      launch(update_points_kernel, point_blocks, kThreads, 0, s);
    }
  }
  launch(report_kernel, p.batch, kImageThreads, sum_bytes, s);
}

}  // namespace hmstunet
