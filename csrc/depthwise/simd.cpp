// The CPU depthwise convolution and LayerNorm.
//
// Work goes in tiles of 8 x 16 pixels, and channels go in the lanes. For each vector of channels
// the tile and its halo are copied, as floats, into a buffer that fits L1. Zeros there stand for
// what is outside the map, so borders need no code of their own. The convolution z of a whole tile
// stays in L2 for LayerNorm, and is never written to memory: the backward convolves again.

#include "depthwise/depthwise.h"
#include "common/simd.h"

namespace hmstunet {
namespace {

constexpr int kRun = 8;  // Pixels in registers at once: with a row of taps, that fills AVX2's 16.

// T is the element type; K is the kernel's side, or 0 to read it at run time.
template <int N, class T, int K>
class Tile {
  static constexpr int kMaxSide = K ? K : kMaxDepthwiseSize;
  using Lanes = Floats<N>;
  using Block = Lanes[kTileRows][kTileColumns];
  struct Moments {
    float mean, rstd;
  };

 public:
  Tile(const DepthwiseProblem& problem, const DepthwiseTensors& tensors, float* z, int64_t index)
      : p(problem), x(tensors), z(z), channels(problem.channels) {
    const int64_t across = (p.width + kTileColumns - 1) / kTileColumns;
    const int64_t down = (p.height + kTileRows - 1) / kTileRows;
    image = index / across / down;
    top = index / across % down * kTileRows, left = index % across * kTileColumns;
    rows = p.height - top < kTileRows ? p.height - top : kTileRows;
    columns = p.width - left < kTileColumns ? p.width - left : kTileColumns;
  }

  void forward() {
    convolve_input();
    const float *weight = vector_row(1), *bias = vector_row(2);
    each_pixel([&](int i, int j) {
      const float* source = z_at(i, j);
      const Moments m = moments(source);
      T* out = static_cast<T*>(x.out) + offset(i, j);
      for (int c = 0; c < channels; c += N) {
        const Lanes normal = (load<N>(source + c) - m.mean) * m.rstd;
        store<N>(out + c, normal * load<N>(weight + c) + load<N>(bias + c));
      }
    });
  }

  void backward_parameters() {
    convolve_input();
    const T* grad_out = static_cast<const T*>(x.out);
    const float* weight = vector_row(1);
    struct {
      float rstd, mean, projection;
    } stats[kTileRows][kTileColumns];
    each_pixel([&](int i, int j) {  // Leaves z normalised.
      float* values = z_at(i, j);
      const Moments m = moments(values);
      Lanes mean = {}, projection = {};
      for (int c = 0; c < channels; c += N) {
        const Lanes normal = (load<N>(values + c) - m.mean) * m.rstd;
        const Lanes scaled = load<N>(grad_out + offset(i, j) + c) * load<N>(weight + c);
        mean += scaled, projection += scaled * normal;
        store<N>(values + c, normal);
      }
      stats[i][j] = {m.rstd, total(mean) / channels, total(projection) / channels};
    });
    for (int c = 0; c < channels; c += N) {
      Block grad_z = {};
      for (int i = 0; i < rows; ++i) {
        Lanes sums[kVectorRows] = {};
        for (int j = 0; j < columns; ++j) {
          const auto& s = stats[i][j];
          const Lanes dy = load<N>(grad_out + offset(i, j) + c), normal = load<N>(z_at(i, j) + c);
          const Lanes dz = (dy * load<N>(weight + c) - s.mean - normal * s.projection) * s.rstd;
          sums[0] += dz, sums[1] += dy * normal, sums[2] += dy;
          grad_z[i][j] = dz;
          if (x.grad_z) store<N>(static_cast<T*>(x.grad_z) + offset(i, j) + c, dz);
        }
        for (int v = 0; v < kVectorRows; ++v) add_gradient(side() * side() + v, c, sums[v]);
      }
      if (x.weight_grad) correlate(grad_z, c);
    }
  }

  void backward_input() {
    const int last_tap = side() * side() - 1;
    for (int c = 0; c < channels; c += N) {
      stage(x.grad_z, c);
      convolve(x.table + last_tap * channels + c, -channels, Lanes{}, [&](int i, int j, Lanes sum) {
        store<N>(static_cast<T*>(x.grad_x) + offset(i, j) + c, sum);
      });
    }
  }

 private:
  int side() const { return K ? K : p.kernel_size; }
  const float* vector_row(int v) const { return x.table + (side() * side() + v) * channels; }
  float* z_at(int i, int j) const { return z + (i * kTileColumns + j) * channels; }
  int64_t offset(int i, int j) const {
    return ((image * p.height + top + i) * p.width + left + j) * channels;
  }

  template <class Visit>
  SIMD_INLINE void each_pixel(Visit visit) const {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) visit(i, j);
    }
  }

  SIMD_INLINE Moments moments(const float* values) const {
    Lanes sum = {}, squares = {};
    for (int c = 0; c < channels; c += N) sum += load<N>(values + c);
    const float mean = total(sum) / channels;
    for (int c = 0; c < channels; c += N) {
      const Lanes centred = load<N>(values + c) - mean;
      squares += centred * centred;
    }
    return {mean, 1 / __builtin_sqrtf(total(squares) / channels + p.eps)};
  }

  // Fills `halo` with one vector of channels of a map.
  void stage(const void* map, int c) {
    const int reach = side() / 2, span = (columns + kRun - 1) / kRun * kRun + 2 * reach;
    const int first = left < reach ? reach - left : 0;
    const int last = p.width - left + reach < span ? p.width - left + reach : span;
    for (int i = 0; i < rows + 2 * reach; ++i) {
      const bool inside = uint64_t(top + i - reach) < uint64_t(p.height);
      const int64_t start = offset(i - reach, -reach) + c;
      for (int j = 0; j < span; ++j) {
        halo[i][j] = inside && j >= first && j < last
                         ? load<N>(static_cast<const T*>(map) + (start + j * channels))
                         : Lanes{};
      }
    }
  }

  // Convolves `halo` with the taps that lie `step` floats apart, and gives each pixel to `emit`.
  template <class Emit>
  SIMD_INLINE void convolve(const float* taps, int step, Lanes bias, Emit emit) const {
    const int k = side();
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; j += kRun) {
        Lanes sums[kRun] = {};
        for (int a = 0; a < k; ++a) {
          SIMD_UNROLL
          for (int b = 0; b < k; ++b) {
            const Lanes tap = load<N>(taps + (a * k + b) * step);
            SIMD_UNROLL
            for (int r = 0; r < kRun; ++r) sums[r] += tap * halo[i + a][j + r + b];
          }
        }
        SIMD_UNROLL
        for (int r = 0; r < kRun; ++r) {
          if (j + r < columns) emit(i, j + r, sums[r] + bias);
        }
      }
    }
  }

  void convolve_input() {
    for (int c = 0; c < channels; c += N) {
      stage(x.x, c);
      convolve(x.table + c, channels, load<N>(vector_row(0) + c),
               [&](int i, int j, Lanes sum) { store<N>(z_at(i, j) + c, sum); });
    }
  }

  // Adds this tile's share of the taps' gradients.
  void correlate(const Block& grad_z, int c) {
    stage(x.x, c);
    const int k = side();
    for (int a = 0; a < k; ++a) {
      Lanes sums[kMaxSide] = {};
      for (int i = 0; i < rows; ++i) {
        Lanes row[kMaxSide] = {};  // A sum per row keeps rounding errors small.
        for (int j = 0; j < columns; j += kRun) {
          SIMD_UNROLL
          for (int r = 0; r < kRun; ++r) {
            SIMD_UNROLL
            for (int b = 0; b < k; ++b) row[b] += grad_z[i][j + r] * halo[i + a][j + r + b];
          }
        }
        SIMD_UNROLL
        for (int b = 0; b < k; ++b) sums[b] += row[b];
      }
      for (int b = 0; b < k; ++b) add_gradient(a * k + b, c, sums[b]);
    }
  }

  SIMD_INLINE void add_gradient(int row, int c, Lanes value) const {
    float* target = x.partial + row * channels + c;
    store<N>(target, load<N>(target) + value);
  }

  const DepthwiseProblem& p;
  const DepthwiseTensors& x;
  float* const z;  // [kTileRows, kTileColumns, C]
  const int channels;
  int64_t image, top, left;
  int rows, columns;  // Those inside the map.
  Lanes halo[kTileRows + kMaxSide - 1][kTileColumns + kMaxSide - 1];
};

template <int N, class T, int K>
void run_range(DepthwisePass pass, const DepthwiseProblem& p, const DepthwiseTensors& x,
               float* scratch, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    Tile<N, T, K> tile(p, x, scratch, index);
    switch (pass) {
      case DepthwisePass::kForward: tile.forward(); break;
      case DepthwisePass::kBackwardParameters: tile.backward_parameters(); break;
      case DepthwisePass::kBackwardInput: tile.backward_input(); break;
    }
  }
}

// The kernel with the widest vectors that divide the channels.
template <int N, class T>
DepthwiseKernel* choose(const DepthwiseProblem& p) {
  if constexpr (N > 1) {
    if (p.channels % N) return choose<N == 4 ? 1 : N / 2, T>(p);
  }
  return p.kernel_size == 7 ? run_range<N, T, 7> : run_range<N, T, 0>;
}

}  // namespace

void SIMD_ENTRY(depthwise)(DepthwisePass pass, const DepthwiseProblem& p, const DepthwiseTensors& x,
                           float* scratch, int64_t begin, int64_t end) {
  const bool wide = p.dtype == DType::kFloat32;
  const auto kernel = wide ? choose<kMaxLanes, float>(p) : choose<kMaxLanes, BFloat16>(p);
  kernel(pass, p, x, scratch, begin, end);
}

}  // namespace hmstunet
