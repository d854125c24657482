// Dynamic-kernel aggregation: out[b,o,j] = out_gate[b,o] * c[b,j] * sum_n kernel_gate[b,n] *
// W[n,o,j], where column j is an (input channel, tap) pair and c is the product of their two gates.
//
// A block owns a tile of rows and columns, and a thread one span of a row. The thread keeps its
// part of all n kernels in registers and walks the batch, so W is read once, and its gradient is
// summed over the batch with no atomics. The gates' gradients sum over tiles: each block writes
// its partial sums, and two small kernels add them up in a fixed order.

#include "dynamic_conv/dynamic_conv.h"

#include "common/elements.cuh"

namespace hmstunet {
namespace {

constexpr int kRowLanes = 16;  // Threads along a row: 256 bytes of bf16.
constexpr int kTileRows = 16, kTileColumns = kRowLanes * kSpan;
constexpr int kThreads = kTileRows * kRowLanes, kWarps = kThreads / kWarp;
constexpr int kSamples = 8;  // Whose gates are staged between two barriers.
constexpr int kMaxKernels = 8;

struct Layout : DynamicConvProblem {
  int columns, row_tiles, column_tiles;

  explicit Layout(const DynamicConvProblem& p)
      : DynamicConvProblem(p),
        columns(p.in_channels * p.taps),
        row_tiles(ceil_div(p.out_channels, kTileRows)),
        column_tiles(ceil_div(columns, kTileColumns)) {}

  HOST_DEVICE int64_t kernel_size() const { return int64_t(out_channels) * columns; }
  HOST_DEVICE int64_t tiles() const { return int64_t(row_tiles) * column_tiles; }

  __device__ float spatial(int64_t b, int tap) const {
    return spatial_gate.data ? load_element(spatial_gate, b * taps + tap) : 1.f;
  }

  // The workspace. With g the output's gradient, it holds two arrays of partial sums:
  //   [row_tiles, batch, columns]                    the gradient of c
  //   [column_tiles, batch, out_channels, kernels]   sum_j g * c * W[n]
  // Summing over tiles leaves each total in the first tile's place.
  HOST_DEVICE int64_t column_sums() const { return batch * columns; }
  HOST_DEVICE int64_t row_sums() const { return batch * out_channels * kernels; }
  HOST_DEVICE int64_t row_sums_start() const { return row_tiles * column_sums(); }
};

// The gates of kSamples samples over one tile. Zero past the tensor's edges.
struct StagedGates {
  float column[kSamples][kTileColumns];
  float row[kSamples][kTileRows];
  float kernel[kSamples][kMaxKernels];
};

struct BackwardShared {
  StagedGates gates;
  float grad_column[kSamples][kWarps][kTileColumns];
};

// A thread's place in the tensor.
struct Place {
  int row_tile, column_tile, tile_row, tile_column, row;
  int count;       // Elements from the span's start to the row's end; not positive if outside.
  int64_t offset;  // Of the span in one kernel.

  __device__ explicit Place(const Layout& p) {
    row_tile = blockIdx.x / p.column_tiles, column_tile = blockIdx.x % p.column_tiles;
    tile_row = threadIdx.x / kRowLanes, tile_column = threadIdx.x % kRowLanes * kSpan;
    row = row_tile * kTileRows + tile_row;
    const int column = column_tile * kTileColumns + tile_column;
    count = row < p.out_channels ? p.columns - column : 0;
    offset = count > 0 ? int64_t(row) * p.columns + column : 0;
  }
};

// Stages the gates of the samples from `first` on, and returns how many there are.
__device__ __forceinline__ int stage(const Layout& p, const Place& at, int64_t first,
                                     StagedGates& gates) {
  const int samples = p.batch - first < kSamples ? p.batch - first : kSamples;
  const int j = threadIdx.x % kTileColumns, column = at.column_tile * kTileColumns + j;
  const int channel = column / p.taps, tap = column % p.taps;
  const int row = at.row_tile * kTileRows + j;
  __syncthreads();  // Everyone is done with the samples before.
  for (int s = threadIdx.x / kTileColumns; s < samples; s += kThreads / kTileColumns) {
    const int64_t b = first + s;
    gates.column[s][j] = column < p.columns ? load_element(p.in_gate, b * p.in_channels + channel) *
                                                  p.spatial(b, tap)
                                            : 0.f;
    if (j < kTileRows) {
      gates.row[s][j] =
          row < p.out_channels ? load_element(p.out_gate, b * p.out_channels + row) : 0.f;
    }
    if (j < kMaxKernels) {
      gates.kernel[s][j] = j < p.kernels ? load_element(p.kernel_gate, b * p.kernels + j) : 0.f;
    }
  }
  __syncthreads();  // The gates are staged.
  return samples;
}

// N is the number of kernels, rounded up; the extra ones are zeros.
template <class Weight, int N, bool Whole>
__device__ __forceinline__ void load_weights(const Layout& p, const Place& at,
                                             float (&w)[N][kSpan]) {
  const Weight* source = static_cast<const Weight*>(p.weight.data) + at.offset;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const bool real = n < p.kernels;
    load_span<Whole>(source + (real ? n * p.kernel_size() : 0), real ? at.count : 0, w[n]);
  }
}

template <class Weight, class Out, int N, bool Whole>
__global__ void __launch_bounds__(kThreads) dynamic_conv_forward_kernel(Layout p, Out* out) {
  StagedGates& gates = *shared_memory<StagedGates>();
  const Place at(p);
  float w[N][kSpan];
  load_weights<Weight, N, Whole>(p, at, w);
  for (int64_t first = 0; first < p.batch; first += kSamples) {
    const int samples = stage(p, at, first, gates);
    for (int s = 0; s < samples; ++s) {
      float c[kSpan], mixed[kSpan] = {};
      load_span<true>(&gates.column[s][at.tile_column], kSpan, c);
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const float gate = gates.kernel[s][n] * gates.row[s][at.tile_row];
#pragma unroll
        for (int i = 0; i < kSpan; ++i) mixed[i] += gate * w[n][i];
      }
#pragma unroll
      for (int i = 0; i < kSpan; ++i) mixed[i] *= c[i];
      store_span<Whole>(out + (first + s) * p.kernel_size() + at.offset, at.count, mixed);
    }
  }
}

template <class Weight, class Out, int N, bool Whole>
__global__ void __launch_bounds__(kThreads)
    dynamic_conv_backward_kernel(Layout p, const Out* grad_out, Weight* grad_weight,
                                 float* partials) {
  BackwardShared& shared = *shared_memory<BackwardShared>();
  const Place at(p);
  const int lane = threadIdx.x % kWarp;
  float w[N][kSpan], grad_w[N][kSpan] = {}, next[kSpan];
  load_weights<Weight, N, Whole>(p, at, w);
  load_span<Whole>(grad_out + at.offset, at.count, next);

  for (int64_t first = 0; first < p.batch; first += kSamples) {
    const int samples = stage(p, at, first, shared.gates);
    for (int s = 0; s < samples; ++s) {
      const int64_t b = first + s;
      float g[kSpan], gc[kSpan], grad_c[kSpan] = {}, row_sum = 0;
      load_span<true>(&shared.gates.column[s][at.tile_column], kSpan, gc);
#pragma unroll
      for (int i = 0; i < kSpan; ++i) g[i] = next[i], gc[i] *= g[i];
      if (b + 1 < p.batch) {  // In flight while this sample is computed.
        load_span<Whole>(grad_out + (b + 1) * p.kernel_size() + at.offset, at.count, next);
      }
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const float gate = shared.gates.kernel[s][n] * shared.gates.row[s][at.tile_row];
        float dot = 0;
#pragma unroll
        for (int i = 0; i < kSpan; ++i) {
          grad_w[n][i] += gate * gc[i];
          grad_c[i] += gate * w[n][i];
          dot += gc[i] * w[n][i];
        }
        dot = lane_sum<kRowLanes>(dot);
        if (lane % kRowLanes == n) row_sum = dot;
      }
      if (!partials) continue;
      if (lane % kRowLanes < p.kernels && at.row < p.out_channels) {
        const int64_t tile = p.row_sums_start() + at.column_tile * p.row_sums();
        partials[tile + (b * p.out_channels + at.row) * p.kernels + lane % kRowLanes] = row_sum;
      }
      // A warp holds two rows. Each adds up half of the span, and hands the other half over.
      const bool upper = lane >= kRowLanes;
      float* target =
          &shared.grad_column[s][threadIdx.x / kWarp][at.tile_column + upper * kSpan / 2];
#pragma unroll
      for (int i = 0; i < kSpan / 2; ++i) {
        const float low = g[i] * grad_c[i], high = g[i + kSpan / 2] * grad_c[i + kSpan / 2];
        target[i] =
            (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kRowLanes);
      }
    }
    if (!partials) continue;
    __syncthreads();  // Every warp's column sums are written.
    const int j = threadIdx.x % kTileColumns, column = at.column_tile * kTileColumns + j;
    for (int s = threadIdx.x / kTileColumns; s < samples; s += kThreads / kTileColumns) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += shared.grad_column[s][warp][j];
      if (column < p.columns) {
        partials[at.row_tile * p.column_sums() + (first + s) * p.columns + column] = sum;
      }
    }
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (grad_weight && n < p.kernels) {
      store_span<Whole>(grad_weight + n * p.kernel_size() + at.offset, at.count, grad_w[n]);
    }
  }
}

// A thread per total.
__global__ void sum_tiles_kernel(Layout p, float* partials) {
  const int64_t i = thread_in_grid();
  if (i >= p.column_sums() + p.row_sums()) return;
  const bool column = i < p.column_sums();
  float* total = partials + (column ? i : p.row_sums_start() + i - p.column_sums());
  const int64_t step = column ? p.column_sums() : p.row_sums();
  float sum = 0;
#pragma unroll 8
  for (int tile = 0; tile < (column ? p.row_tiles : p.column_tiles); ++tile)
    sum += total[tile * step];
  *total = sum;
}

// A block per sample. Each pair of gates shares a matrix of totals: one's gradient is that matrix
// times the other gate. The long gate takes a thread per entry, and the short one a warp.
__global__ void gate_gradients_kernel(Layout p, const float* totals, DynamicConvGradients grads) {
  const int64_t b = blockIdx.x;
  auto contract = [&](const float* matrix, Typed tall, void* grad_tall, int rows, Typed flat,
                      void* grad_flat, int columns) {
    for (int r = threadIdx.x; r < rows; r += blockDim.x) {
      float sum = 0;
      for (int c = 0; c < columns; ++c) {
        sum += matrix[int64_t(r) * columns + c] *
               (flat.data ? load_element(flat, b * columns + c) : 1.f);
      }
      store_element({grad_tall, tall.dtype}, b * rows + r, sum);
    }
    for (int c = threadIdx.x / kWarp; grad_flat && c < columns; c += blockDim.x / kWarp) {
      float sum = 0;
#pragma unroll 4
      for (int r = threadIdx.x % kWarp; r < rows; r += kWarp) {
        sum += matrix[int64_t(r) * columns + c] * load_element(tall, b * rows + r);
      }
      sum = lane_sum(sum);
      if (threadIdx.x % kWarp == 0) store_element({grad_flat, flat.dtype}, b * columns + c, sum);
    }
  };
  contract(totals + b * p.columns, p.in_gate, grads.in_gate, p.in_channels, p.spatial_gate,
           grads.spatial_gate, p.taps);
  contract(totals + p.row_sums_start() + b * p.out_channels * p.kernels, p.out_gate, grads.out_gate,
           p.out_channels, p.kernel_gate, grads.kernel_gate, p.kernels);
}

template <class Weight_, class Out_, int N_, bool Whole_>
struct Build {
  using Weight = Weight_;
  using Out = Out_;
  static constexpr int N = N_;
  static constexpr bool Whole = Whole_;
};

// Calls `function` with the Build that suits a problem.
template <class Weight, class Out, class Function>
void dispatch_shape(const Layout& p, Function function) {
  if (p.columns % kSpan) return function(Build<Weight, Out, kMaxKernels, false>{});
  if (p.kernels > 4) return function(Build<Weight, Out, kMaxKernels, true>{});
  function(Build<Weight, Out, 4, true>{});
}

template <class Function>
void dispatch(const Layout& p, Function function) {
  using BFloat16 = __nv_bfloat16;
  if (p.weight.dtype == DType::kBFloat16) return dispatch_shape<BFloat16, BFloat16>(p, function);
  if (p.weight.dtype == DType::kFloat16) return dispatch_shape<__half, __half>(p, function);
  if (p.out_dtype == DType::kBFloat16) return dispatch_shape<float, BFloat16>(p, function);
  if (p.out_dtype == DType::kFloat16) return dispatch_shape<float, __half>(p, function);
  dispatch_shape<float, float>(p, function);
}

}  // namespace

int64_t dynamic_conv_workspace(const DynamicConvProblem& problem) {
  const Layout p(problem);
  return p.row_sums_start() + p.column_tiles * p.row_sums();
}

void dynamic_conv_forward(const DynamicConvProblem& problem, void* out, Queue queue) {
  const Launcher launch(queue);
  const Layout p(problem);
  dispatch(p, [&](auto build) {
    using B = decltype(build);
    launch(dynamic_conv_forward_kernel<typename B::Weight, typename B::Out, B::N, B::Whole>,
           p.tiles(), kThreads, sizeof(StagedGates), p, static_cast<typename B::Out*>(out));
  });
}

void dynamic_conv_backward(const DynamicConvProblem& problem, const void* grad_out,
                           const DynamicConvGradients& grads, float* workspace, Queue queue) {
  const Launcher launch(queue);
  const Layout p(problem);
  dispatch(p, [&](auto build) {
    using B = decltype(build);
    launch(dynamic_conv_backward_kernel<typename B::Weight, typename B::Out, B::N, B::Whole>,
           p.tiles(), kThreads, sizeof(BackwardShared), p,
           static_cast<const typename B::Out*>(grad_out),
           static_cast<typename B::Weight*>(grads.weight), workspace);
  });
  if (!workspace) return;
  const int64_t totals = p.column_sums() + p.row_sums();
  launch(sum_tiles_kernel, ceil_div<int64_t>(totals, kThreads), kThreads, 0, p, workspace);
  launch(gate_gradients_kernel, p.batch, kThreads, 0, p, workspace, grads);
}

}  // namespace hmstunet
