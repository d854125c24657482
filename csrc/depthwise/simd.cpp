// The CPU depthwise convolution and LayerNorm.
//
// Work goes in tiles of 8 x 16 pixels, and channels go in the lanes. For each vector of channels
// the tile and its halo are copied, as floats, into a buffer that fits L1. Zeros there stand for
// what is outside the map, so borders need no code of their own. The forward keeps a whole tile's
// convolution in L2 for LayerNorm. The backward gets both its gradients from one copy of grad_z.

#include "depthwise/depthwise.h"
#include "layer_norm/norm.h"

namespace hmstunet {
namespace {

// T is the element type; K is the kernel's side, or 0 to read it at run time.
template <class T, int K>
class Tile {
  static constexpr int kMaxSide = K ? K : kMaxDepthwiseSize;
  static constexpr int kRun = 8;  // Pixels in registers: with a row of taps, that fills AVX2's 16.
  static constexpr int kRowsAtOnce = kLanes == 16 ? 2 : 1;

 public:
  Tile(const DepthwiseProblem& problem, const DepthwiseTensors& tensors,
       const DepthwiseScratch& memory, int64_t index)
      : p(problem), x(tensors), memory(memory), channels(problem.channels) {
    const int64_t across = round_up(p.width, kTileColumns) / kTileColumns;
    const int64_t down = round_up(p.height, kTileRows) / kTileRows;
    image = index / across / down;
    top = index / across % down * kTileRows, left = index % across * kTileColumns;
    rows = lesser(p.height - top, kTileRows), columns = lesser(p.width - left, kTileColumns);
  }

  void forward() {
    float* const z = memory.thread;
    const int64_t pitch = memory.pitch;
    each_vector(channels, [&](int c, int count) SIMD_LAMBDA {
      stage(x.x, c, count);
      const Lanes bias = read(x.bias + c, count);
      convolve(c, false, x.x, x.normalised ? x.normalised : x.out,
               [=](int i, int j, Lanes sum)
                   SIMD_LAMBDA { write(z + (i * kTileColumns + j) * pitch + c, sum + bias); });
    });
    for (int i = 0; i < rows; ++i) {
      const NormForward<float, T> row{.z = z + i * kTileColumns * pitch,
                                      .z_pitch = pitch,
                                      .gain = x.gain,
                                      .shift = x.shift,
                                      .normalised = row_of(x.normalised, i),
                                      .rstd = x.rstd ? x.rstd + pixel(i, 0) : nullptr,
                                      .out = row_of(x.out, i)};
      normalise(row, columns, channels, p.eps);
    }
  }

  void backward() {
    T* const grad_x = row_of(x.grad_x, 0);
    const T* const residual = row_of(x.residual, 0);
    const int64_t row_step = p.width * channels, step = channels;
    each_vector(channels, [&](int c, int count) SIMD_LAMBDA {
      stage(x.grad_z, c, count);
      if (grad_x) {
        convolve(c, true, x.grad_z, x.grad_x, [=](int i, int j, Lanes sum) SIMD_LAMBDA {
          const int64_t at = i * row_step + j * step + c;
          write(grad_x + at, residual ? sum + read(residual + at, count) : sum, count);
        });
      }
      if (x.grad_weight) correlate(c, count);
    });
  }

 private:
  int side() const { return K ? K : p.kernel_size; }
  int64_t pixel(int i, int j) const { return (image * p.height + top + i) * p.width + left + j; }
  T* row_of(const void* map, int i) const {
    return map ? static_cast<T*>(const_cast<void*>(map)) + pixel(i, 0) * channels : nullptr;
  }

  // Asks for a share of row i of the next tile: the share that goes with this vector of channels.
  SIMD_INLINE void fetch_ahead(const void* map, int i, int j, int c) const {
    if (!map) return;
    const int64_t start = pixel(i, j + kTileColumns) * channels + c * kTileColumns;
    SIMD_UNROLL
    for (unsigned byte = 0; byte < kLanes * kTileColumns * sizeof(T); byte += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(map) + start * sizeof(T) + byte), 0, 2);
    }
  }

  // Fills `halo` with one vector of channels of a map.
  SIMD_INLINE void stage(const void* map, int c, int count) {
    const int reach = side() / 2, span = round_up(columns, kRun) + 2 * reach;
    const int first = left < reach ? reach - left : 0, last = lesser(p.width - left + reach, span);
    const int64_t step = channels;
    for (int i = 0, end = round_up(rows, kRowsAtOnce) + 2 * reach; i < end; ++i) {
      Lanes* row = halo[i];
      int j = 0;
      if (uint64_t(top + i - reach) < uint64_t(p.height)) {
        const T* source = static_cast<const T*>(map) + pixel(i - reach, first - reach) * step + c;
        for (; j < first; ++j) row[j] = Lanes{};
#pragma GCC unroll 4
        for (; j < last; ++j) row[j] = read(source + (j - first) * step, count);
      }
      for (; j < span; ++j) row[j] = Lanes{};
    }
  }

  // Convolves `halo`, and gives each pixel to `emit`. Meanwhile it fetches for the next tile.
  template <class Emit>
  SIMD_INLINE void convolve(int c, bool mirrored, const void* source, const void* target,
                            Emit emit) const {
    const int k = side(), reach = k / 2, height = rows, width = columns;
    const int64_t step = mirrored ? -memory.pitch : memory.pitch;
    const float* taps = memory.taps + c + mirrored * (k * k - 1) * memory.pitch;
    for (int i = 0; i < height; i += kRowsAtOnce) {
      for (int row = i; row < i + kRowsAtOnce; ++row) {
        fetch_ahead(source, row - reach, reach, c), fetch_ahead(target, row, 0, c);
        if (row < 2 * reach) fetch_ahead(source, kTileRows + row - reach, reach, c);
      }
      for (int j = 0; j < width; j += kRun) {
        Lanes sums[kRowsAtOnce][kRun];
        SIMD_UNROLL
        for (int r = 0; r < kRowsAtOnce * kRun; ++r) sums[r / kRun][r % kRun] = Lanes{};
#pragma GCC unroll 1
        for (int a = 0; a < k; ++a) {
          Lanes tap[kMaxSide];
          SIMD_UNROLL
          for (int b = 0; b < kMaxSide; ++b)
            tap[b] = b < k ? read(taps + (a * k + b) * step) : Lanes{};
          SIMD_UNROLL
          for (int column = 0; column < kRun + kMaxSide - 1; ++column) {
            if (column >= kRun + k - 1) break;
            SIMD_UNROLL
            for (int row = 0; row < kRowsAtOnce; ++row) {
              Lanes value = halo[i + row + a][j + column];
              SIMD_IN_REGISTER(value);
              SIMD_UNROLL
              for (int b = 0; b < kMaxSide; ++b) {
                if (b < k && unsigned(column - b) < kRun) sums[row][column - b] += tap[b] * value;
              }
            }
          }
        }
        SIMD_UNROLL
        for (int r = 0; r < kRowsAtOnce * kRun; ++r) {
          const int row = i + r / kRun, column = j + r % kRun;
          if (row < height && column < width) emit(row, column, sums[r / kRun][r % kRun]);
        }
      }
    }
  }

  // Adds this tile's share of the taps' gradients. With x at the centre, they come mirrored.
  SIMD_INLINE void correlate(int c, int count) const {
    const int k = side(), width = round_up(columns, kRun);
    Lanes centres[kTileRows][kTileColumns];
    for (int i = 0; i < rows; ++i) {
      const T* row = row_of(x.x, i) + c;
      for (int j = 0; j < width; ++j) {
        centres[i][j] = j < columns ? read(row + int64_t(j) * channels, count) : Lanes{};
      }
    }
    for (int a = 0; a < k; ++a) {
      Lanes totals[kMaxSide] = {};
      for (int i = a; i < kTileRows; i += k) {
        fetch_ahead(x.x, i, 0, c), fetch_ahead(x.residual, i, 0, c);
      }
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < width; j += kRun) {
          Lanes sums[kMaxSide] = {}, centre[kRun];  // Short sums keep rounding errors small.
          SIMD_UNROLL
          for (int r = 0; r < kRun; ++r) centre[r] = centres[i][j + r];
          SIMD_UNROLL
          for (int column = 0; column < kRun + kMaxSide - 1; ++column) {
            if (column >= kRun + k - 1) break;
            Lanes value = halo[i + a][j + column];
            SIMD_IN_REGISTER(value);
            SIMD_UNROLL
            for (int b = 0; b < kMaxSide; ++b) {
              if (b >= k || unsigned(column - b) >= kRun) continue;
              sums[b] = column == b ? centre[0] * value : sums[b] + centre[column - b] * value;
            }
          }
          SIMD_UNROLL
          for (int b = 0; b < kMaxSide; ++b) {
            if (b < k) totals[b] += sums[b];
          }
        }
      }
      SIMD_UNROLL
      for (int b = 0; b < kMaxSide; ++b) {
        if (b >= k) break;
        float* target = memory.part + (k * k - 1 - (a * k + b)) * memory.pitch + c;
        write(target, read(target) + totals[b]);
      }
    }
  }

  const DepthwiseProblem& p;
  const DepthwiseTensors& x;
  const DepthwiseScratch& memory;
  const int channels;
  int64_t image, top, left;
  int rows, columns;  // Those inside the map.
  Lanes halo[kTileRows + kMaxSide - 1][kTileColumns + kMaxSide - 1];
};

// LayerNorm needs no neighbours, so a range of tiles stands for as large a share of the pixels.
template <class T>
void norm_range(DepthwisePass pass, const DepthwiseProblem& p, const DepthwiseTensors& x,
                const DepthwiseScratch& memory, int64_t begin, int64_t end) {
  const int64_t share = round_up(p.pixels(), p.tiles()) / p.tiles();
  const int64_t first = lesser(begin * share, p.pixels());
  const int pixels = lesser(end * share, p.pixels()) - first;
  auto from = [&](const void* map) {
    return map ? static_cast<T*>(const_cast<void*>(map)) + first * p.channels : nullptr;
  };
  float* rstd = x.rstd ? x.rstd + first : nullptr;
  if (pass == DepthwisePass::kForward) {
    const NormForward<T, T> maps{.z = from(x.x),
                                 .z_pitch = p.channels,
                                 .gain = x.gain,
                                 .shift = x.shift,
                                 .normalised = from(x.normalised),
                                 .rstd = rstd,
                                 .out = from(x.out)};
    return normalise(maps, pixels, p.channels, p.eps);
  }
  const NormBackward<T> maps{.grad_out = from(x.out),
                             .normalised = from(x.normalised),
                             .rstd = rstd,
                             .gain = x.gain,
                             .grad_z = from(x.grad_z),
                             .sums = memory.part};
  normalise_backward(maps, pixels, p.channels);
}

template <class T, int K>
void tile_range(DepthwisePass pass, const DepthwiseProblem& p, const DepthwiseTensors& x,
                const DepthwiseScratch& memory, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) {
    Tile<T, K> tile(p, x, memory, index);
    pass == DepthwisePass::kForward ? tile.forward() : tile.backward();
  }
}

template <class T>
DepthwiseKernel* choose(const DepthwiseProblem& p, const DepthwiseTensors& x) {
  if (!x.weight) return norm_range<T>;
  return p.kernel_size == 7 ? tile_range<T, 7> : tile_range<T, 0>;
}

}  // namespace

void SIMD_ENTRY(depthwise)(DepthwisePass pass, const DepthwiseProblem& p, const DepthwiseTensors& x,
                           const DepthwiseScratch& memory, int64_t begin, int64_t end) {
  const bool wide = p.dtype == DType::kFloat32;
  (wide ? choose<float>(p, x) : choose<BFloat16>(p, x))(pass, p, x, memory, begin, end);
}

}  // namespace hmstunet
