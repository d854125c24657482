// The CPU attention kernels.
//
// Work goes in runs of N consecutive pixels, N being the vector width. Dot products and weighted
// sums put a head's channels in the lanes; the softmax puts the run's pixels there. A tap outside
// the map points at a row of zeros, so borders need no code of their own.
//
// The backward is two gathers and no scatter, so its bits don't depend on the thread count. The
// pass over queries saves each tap's weights in a ring. The pass over keys follows a few rows
// behind, while everything is still in cache, and reads them mirrored. A thread computes for itself
// the weights of the rows just outside its range, and so waits for no other.

#include "common/simd.h"
#include "attention/attention.h"

namespace hmstunet {
namespace {

constexpr int kLineBytes = 64;

// Asks for lines that the next run will read or write, one with each vector that this run handles.
// The hardware's prefetcher loses track of a head at a time, and a burst of requests would stall
// the arithmetic. Addresses are integers, because they run past the tensor's ends.
template <int N, class T, int RowCount>
struct Prefetch {
  uintptr_t address, pitch, row_step;

  SIMD_INLINE void operator()(int pixel, int64_t channel) const {
    if (N * sizeof(T) < kLineBytes && channel * sizeof(T) % kLineBytes) return;
    for (int row = 0; row < RowCount; ++row) {
      const uintptr_t line = address + pixel * pitch + row * row_step + channel * sizeof(T);
      __builtin_prefetch(reinterpret_cast<void*>(line), 0, 2);
    }
  }
};

// One run of pixels under one dilation. T is the element type. K is the window's side and D a
// head's size; either may be 0, to read it at run time.
template <int N, class T, int K, int D>
class Run {
  static constexpr int kMaxSide = K ? K : kMaxKernelSize;
  static constexpr int kMaxTaps = kMaxSide * kMaxSide;
  // The pixels and the taps whose dot products are summed in registers at once. With 16 registers,
  // that is a row of the window.
  static constexpr bool kByRows = K == 3 && N >= 4 && kMaxLanes < 16;
  static constexpr int kBlock = N == 1 ? 1 : kByRows ? 4 : 2;
  using Lanes = Floats<N>;
  using Mask = Vector<int32_t, N>;
  using Pointers = const T* [N];

 public:
  Run(const AttentionProblem& problem, const AttentionTensors& tensors, int64_t first, int pixels,
      int group)
      : p(problem), x(tensors), first(first), pixels(pixels) {
    const int heads = p.heads / p.dilations.size();
    first_head = group * heads, end_head = first_head + heads;

    Mask lane = {}, row = {}, column = {};
    int32_t px = first % p.width, py = first / p.width % p.height;
    for (int i = 0; i < N; ++i) {
      lane[i] = i, row[i] = py, column[i] = px;
      if (++px == p.width) px = 0, py = py + 1 == p.height ? 0 : py + 1;
    }
    // Steps are cut to the map's size, which changes no tap that is inside it.
    auto step = [&](int index, int64_t size) {
      const int64_t whole = int64_t(index - side() / 2) * p.dilations[group];
      return int32_t(whole < -size ? -size : whole > size ? size : whole);
    };
    auto within = [](Mask position, int32_t step, int64_t size) {
      return (Vector<uint32_t, N>)position + uint32_t(step) < uint32_t(size);
    };
    for (int a = 0, t = 0; a < side(); ++a) {
      for (int b = 0; b < side(); ++b, ++t) {
        const int32_t dy = step(a, p.height), dx = step(b, p.width);
        shift[t] = dy * p.width + dx;
        inside[t] = (lane < pixels) & within(row, dy, p.height) & within(column, dx, p.width);
      }
    }
  }

  void forward() const {
    Pointers q, k[kMaxTaps], v[kMaxTaps];
    locate(x.q, taps() / 2, q), locate(x.k, k), locate(x.v, v);
    for (int head = first_head; head < end_head; ++head) {
      Lanes weights[kMaxTaps];
      softmax(q, k, head, weights);
      weighted_sum(weights, v, head, x.out, next_taps(x.v, head));
    }
  }

  void backward_queries(bool owned) const {
    Pointers q, grad_out, k[kMaxTaps], v[kMaxTaps];
    locate(x.q, taps() / 2, q), locate(x.out, taps() / 2, grad_out), locate(x.k, k), locate(x.v, v);
    for (int head = first_head; head < end_head; ++head) {
      Lanes weights[kMaxTaps], grads[kMaxTaps], mean = {};
      softmax(q, k, head, weights);
      dots(grad_out, v, head, grads, next_pixels(x.out, head), next_taps(x.v, head));
      for (int t = 0; t < taps(); ++t) mean += weights[t] * grads[t];
      for (int t = 0; t < taps(); ++t) grads[t] = weights[t] * (grads[t] - mean) * p.scale;
      if (x.grad_q.data && owned) weighted_sum(grads, k, head, x.grad_q);
      if (!x.weights) continue;
      for (int t = 0; t < taps(); ++t) {
        for (int kind = 0; kind < kWeightsPerTap; ++kind) {
          __builtin_prefetch(saved(first / N + 1, head, kind, t), 1, 2);
          store<N>(saved(first / N, head, kind, t), kind ? weights[t] : grads[t]);
        }
      }
    }
  }

  void backward_keys() const {
    if (x.grad_k.data) gather_mirrored(0, x.q, x.grad_k);
    if (x.grad_v.data) gather_mirrored(1, x.out, x.grad_v);
  }

 private:
  int side() const { return K ? K : p.kernel_size; }
  int taps() const { return side() * side(); }
  int head_size() const { return D ? D : p.head_size; }

  // Where tap t of each pixel starts in `rows`.
  SIMD_INLINE void locate(Rows rows, int t, Pointers& pointers) const {
    // Integers, because an address outside the map is computed before it is discarded.
    const uintptr_t pitch = rows.pitch * sizeof(T), zeros = reinterpret_cast<uintptr_t>(x.zeros);
    const uintptr_t start = reinterpret_cast<uintptr_t>(rows.data) + (first + shift[t]) * pitch;
    int32_t keep[N];
    std::memcpy(keep, &inside[t], sizeof keep);
    for (int i = 0; i < N; ++i) {
      pointers[i] = reinterpret_cast<const T*>(keep[i] ? start + i * pitch : zeros);
    }
  }

  void locate(Rows rows, Pointers* pointers) const {
    for (int t = 0; t < taps(); ++t) locate(rows, t, pointers[t]);
  }

  using NextPixels = Prefetch<N, T, 1>;
  using NextTaps = Prefetch<N, T, 3>;

  SIMD_INLINE NextPixels next_pixels(Rows rows, int head, int64_t offset = 0) const {
    const uintptr_t pitch = rows.pitch * sizeof(T), start = reinterpret_cast<uintptr_t>(rows.data);
    return {start + (first + N + offset) * pitch + head * head_size() * sizeof(T), pitch, 0};
  }

  // The window's last column, in its first, middle and last row. Only the last is new, but on a
  // wide map the others have left the L2 cache.
  SIMD_INLINE NextTaps next_taps(Rows rows, int head) const {
    const NextPixels top = next_pixels(rows, head, shift[side() - 1]);
    return {top.address, top.pitch, shift[taps() - 1 - side() / 2] * top.pitch};
  }

  // Lane i of sums[t] is the dot product of one head of a[i] and b[t][i].
  __attribute__((noinline)) void dots(const Pointers& a, const Pointers* b, int head, Lanes* sums,
                                      NextPixels next_a, NextTaps next_b) const {
    const int64_t size = head_size(), begin = head * size;
    Lanes blocks[kMaxTaps][N / kBlock];
#pragma GCC unroll 1
    for (int block = 0; block < N / kBlock; ++block) {
      const int count = kByRows ? K : taps();
      for (int row = 0; row < (kByRows ? K : 1); ++row) {
        const Pointers* tap = b + row * count;
        Lanes products[kMaxTaps][kBlock];
        SIMD_UNROLL
        for (int j = 0; j < kBlock; ++j) {
          const int i = block * kBlock + j;
          if (row == 0) next_a(i, 0), next_b(i, 0);
          const Lanes start = load<N>(a[i] + begin);
          for (int t = 0; t < count; ++t) products[t][j] = start * load<N>(tap[t][i] + begin);
          for (int64_t c = N; c < size; c += N) {
            if (row == 0) next_a(i, c), next_b(i, c);
            const Lanes own = load<N>(a[i] + begin + c);
            for (int t = 0; t < count; ++t) products[t][j] += own * load<N>(tap[t][i] + begin + c);
          }
        }
        for (int t = 0; t < count; ++t) {
          blocks[row * count + t][block] = lane_sums<N, kBlock>(products[t]);
        }
      }
    }
    for (int t = 0; t < taps(); ++t) sums[t] = lane_sums<N, N / kBlock, kBlock>(blocks[t]);
  }

  void softmax(const Pointers& q, const Pointers* k, int head, Lanes* weights) const {
    const Lanes lowest = splat<N>(-__builtin_inff());
    Lanes top = lowest, total = {};
    dots(q, k, head, weights, next_pixels(x.q, head), next_taps(x.k, head));
    for (int t = 0; t < taps(); ++t) {
      Lanes logit = weights[t] * p.scale;
      if (p.masked) logit = inside[t] ? logit : lowest;
      weights[t] = logit;
      top = logit > top ? logit : top;
    }
    for (int t = 0; t < taps(); ++t) total += weights[t] = exp_negative<N>(weights[t] - top);
    const Lanes inverse = 1.f / total;
    for (int t = 0; t < taps(); ++t) weights[t] *= inverse;
  }

  // Writes one head of each pixel: the sum over t of weights[t][i] * source[t][i].
  template <class... Next>
  SIMD_INLINE void weighted_sum(const Lanes* weights, const Pointers* source, int head, Rows target,
                                Next... next_source) const {
    const float* scalars = reinterpret_cast<const float*>(weights);
    const int64_t size = head_size(), begin = head * size;
    const NextPixels next_target = next_pixels(target, head);
    T* row = static_cast<T*>(target.data) + first * target.pitch;
    // Locals, because for all the compiler knows a store changes any member or array.
    for (int i = 0, count = pixels; i < count; ++i, row += target.pitch) {
      const T* tap[kMaxTaps];
      float weight[kMaxTaps];
      for (int t = 0; t < taps(); ++t) tap[t] = source[t][i], weight[t] = scalars[t * N + i];
      int64_t c = 0;
      do {
        next_target(i, c), (next_source(i, c), ...);
        Lanes sum = weight[0] * load<N>(tap[0] + begin + c);
        for (int t = 1; t < taps(); ++t) sum += weight[t] * load<N>(tap[t] + begin + c);
        store<N>(row + begin + c, sum);
      } while ((c += N) < size);
    }
  }

  // The ring is [runs, heads of this dilation, kWeightsPerTap, taps, N].
  float* saved(int64_t run, int head, int kind, int t) const {
    const int64_t slot = run & (x.ring_pixels / N - 1);
    const int64_t item = slot * (end_head - first_head) + head - first_head;
    return x.weights + ((item * kWeightsPerTap + kind) * taps() + t) * N;
  }

  // A pixel is tap -t of the pixel at its own tap t, so it takes that one's weight for -t.
  void gather_mirrored(int kind, Rows rows, Rows target) const {
    Pointers source[kMaxTaps];
    locate(rows, source);
    for (int head = first_head; head < end_head; ++head) {
      float pairs[kMaxTaps][2 * N];  // A tap's N weights straddle two runs.
      Lanes weights[kMaxTaps];
      for (int t = 0; t < taps(); ++t) {
        const int64_t run = ((first + shift[t]) & -N) / N;
        __builtin_prefetch(saved(run + 2, head, kind, taps() - 1 - t), 0, 2);
        for (int half = 0; half < 2; ++half) {
          store<N>(pairs[t] + half * N, load<N>(saved(run + half, head, kind, taps() - 1 - t)));
        }
      }
      for (int t = 0; t < taps(); ++t) {
        weights[t] = inside[t] ? load<N>(pairs[t] + (shift[t] & (N - 1))) : Lanes{};
      }
      weighted_sum(weights, source, head, target, next_taps(rows, head));
    }
  }

  const AttentionProblem& p;
  const AttentionTensors& x;
  const int64_t first;  // The run's first pixel, counted through the batch.
  const int pixels;     // Under N only at the end of the batch.
  int first_head, end_head;
  int64_t shift[kMaxTaps];  // From a pixel to its tap, in pixels.
  Mask inside[kMaxTaps];    // The lanes whose tap is in the map.
};

template <int N, class T, int K, int D>
void run_range(AttentionPass pass, const AttentionProblem& p, const AttentionTensors& x,
               int64_t begin, int64_t end) {
  const int64_t area = p.height * p.width, pixels = p.batch * area;
  const int groups = p.dilations.size();
  auto run = [&](int64_t first, int group, const AttentionTensors& tensors) {
    return Run<N, T, K, D>(p, tensors, first, pixels - first < N ? pixels - first : N, group);
  };
  if (pass == AttentionPass::kForward) {
    for (int64_t first = begin; first < end; first += N) {
      for (int group = 0; group < groups; ++group) run(first, group, x).forward();
    }
    return;
  }
  for (int group = 0; group < groups; ++group) {
    const int64_t lag = x.weights ? attention_reach(p, group) : 0;
    AttentionTensors own = x;
    own.ring_pixels = attention_ring_pixels(lag);
    // No tap leaves its image.
    const int64_t start = clamp(begin - lag, begin / area * area / N * N, begin);
    const int64_t stop = clamp(end + lag, end, ((end - 1) / area + 1) * area);
    for (int64_t first = start; first - lag < end; first += N) {
      if (first < stop) run(first, group, own).backward_queries(first >= begin && first < end);
      if (x.weights && first - lag >= begin) run(first - lag, group, own).backward_keys();
    }
  }
}

// The kernel with the widest vectors that divide a head.
template <int N, class T>
AttentionKernel* choose(const AttentionProblem& p) {
  if constexpr (N > 1) {
    if (p.head_size % N) return choose<N == 4 ? 1 : N / 2, T>(p);
  }
  if (p.kernel_size != 3) return run_range<N, T, 0, 0>;
  if constexpr (N == kMaxLanes) {  // The largest maps' heads: loops over so few channels cost 10%.
    if (p.head_size == 16) return run_range<N, T, 3, 16>;
  }
  return run_range<N, T, 3, 0>;
}

}  // namespace

void SIMD_ENTRY(attention)(AttentionPass pass, const AttentionProblem& p, const AttentionTensors& x,
                           int64_t begin, int64_t end) {
  const bool wide = p.dtype == DType::kFloat32;
  (wide ? choose<kMaxLanes, float>(p) : choose<kMaxLanes, BFloat16>(p))(pass, p, x, begin, end);
}

}  // namespace hmstunet
