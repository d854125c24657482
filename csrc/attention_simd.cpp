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

#include "attention.h"
#include "simd.h"

namespace hmstunet {
namespace {

// One run of pixels under one dilation. T is the element type; K is the window's side, or 0 to
// read it at run time.
template <int N, class T, int K>
class Run {
  static constexpr int kMaxSide = K ? K : kMaxKernelSize;
  static constexpr int kMaxTaps = kMaxSide * kMaxSide;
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
      prefetch(head, {x.q, x.out}, {x.k, x.v});
      softmax(q, k, head, weights);
      weighted_sum(weights, v, head, x.out);
    }
  }

  void backward_queries(bool owned) const {
    Pointers q, grad_out, k[kMaxTaps], v[kMaxTaps];
    locate(x.q, taps() / 2, q), locate(x.out, taps() / 2, grad_out), locate(x.k, k), locate(x.v, v);
    for (int head = first_head; head < end_head; ++head) {
      Lanes weights[kMaxTaps], grads[kMaxTaps], mean = {};
      prefetch(head, {x.q, x.out, x.grad_q}, {x.k, x.v});
      softmax(q, k, head, weights);
      for (int t = 0; t < taps(); ++t) {
        grads[t] = dots(grad_out, v[t], head);
        mean += weights[t] * grads[t];
      }
      for (int t = 0; t < taps(); ++t) grads[t] = weights[t] * (grads[t] - mean) * p.scale;
      if (x.grad_q.data && owned) weighted_sum(grads, k, head, x.grad_q);
      if (!x.weights) continue;
      for (int t = 0; t < taps(); ++t) {
        store<N>(saved(first / N, head, 0, t), grads[t]);
        store<N>(saved(first / N, head, 1, t), weights[t]);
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

  // Asks for what the next run will touch first: its own pixels in `own`, and its last tap in
  // `tapped`. The hardware's prefetcher loses track of a head at a time.
  SIMD_INLINE void prefetch(int head, std::initializer_list<Rows> own,
                            std::initializer_list<Rows> tapped) const {
    auto fetch = [&](Rows rows, int64_t pixel) {
      if (!rows.data) return;
      const uintptr_t pitch = rows.pitch * sizeof(T), bytes = p.head_size * sizeof(T);
      const uintptr_t start = reinterpret_cast<uintptr_t>(rows.data) + pixel * pitch + head * bytes;
      for (uintptr_t line = 0; line < bytes; line += 64) {
        SIMD_UNROLL
        for (int i = 0; i < N; ++i) {
          __builtin_prefetch(reinterpret_cast<void*>(start + i * pitch + line), 0, 2);
        }
      }
    };
    for (Rows rows : own) fetch(rows, first + N);
    for (Rows rows : tapped) fetch(rows, first + N + shift[taps() - 1]);
  }

  // Lane i is the dot product of one head of a[i] and b[i].
  SIMD_INLINE Lanes dots(const Pointers& a, const Pointers& b, int head) const {
    const int64_t begin = int64_t(head) * p.head_size;
    Lanes sums[N];
    SIMD_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = load<N>(a[i] + begin) * load<N>(b[i] + begin);
    for (int64_t c = begin + N; c < begin + p.head_size; c += N) {
      SIMD_UNROLL
      for (int i = 0; i < N; ++i) sums[i] += load<N>(a[i] + c) * load<N>(b[i] + c);
    }
    return lane_sums<N>(sums);
  }

  void softmax(const Pointers& q, const Pointers* k, int head, Lanes* weights) const {
    const Lanes lowest = splat<N>(-__builtin_inff());
    Lanes top = lowest, total = {};
    for (int t = 0; t < taps(); ++t) {
      Lanes logit = dots(q, k[t], head) * p.scale;
      if (p.masked) logit = inside[t] ? logit : lowest;
      weights[t] = logit;
      top = logit > top ? logit : top;
    }
    for (int t = 0; t < taps(); ++t) total += weights[t] = exp_negative<N>(weights[t] - top);
    const Lanes inverse = 1.f / total;
    for (int t = 0; t < taps(); ++t) weights[t] *= inverse;
  }

  // Writes one head of each pixel: the sum over t of weights[t][i] * source[t][i].
  SIMD_INLINE void weighted_sum(const Lanes* weights, const Pointers* source, int head,
                                Rows target) const {
    const float* scalars = reinterpret_cast<const float*>(weights);
    const int64_t begin = int64_t(head) * p.head_size, end = begin + p.head_size;
    T* row = static_cast<T*>(target.data) + first * target.pitch;
    for (int i = 0; i < pixels; ++i, row += target.pitch) {
      for (int64_t c = begin; c < end; c += N) {
        Lanes sum = scalars[i] * load<N>(source[0][i] + c);
        for (int t = 1; t < taps(); ++t) sum += scalars[t * N + i] * load<N>(source[t][i] + c);
        store<N>(row + c, sum);
      }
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
      prefetch(head, {target}, {rows});
      float pairs[kMaxTaps][2 * N];  // A tap's N weights straddle two runs.
      Lanes weights[kMaxTaps];
      for (int t = 0; t < taps(); ++t) {
        const int64_t run = ((first + shift[t]) & -N) / N;
        for (int half = 0; half < 2; ++half) {
          store<N>(pairs[t] + half * N, load<N>(saved(run + half, head, kind, taps() - 1 - t)));
        }
      }
      for (int t = 0; t < taps(); ++t) {
        weights[t] = inside[t] ? load<N>(pairs[t] + (shift[t] & (N - 1))) : Lanes{};
      }
      weighted_sum(weights, source, head, target);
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

template <int N, class T, int K>
void run_range(AttentionPass pass, const AttentionProblem& p, const AttentionTensors& x,
               int64_t begin, int64_t end) {
  const int64_t area = p.height * p.width, pixels = p.batch * area;
  const int groups = p.dilations.size();
  auto run = [&](int64_t first, int group, const AttentionTensors& tensors) {
    return Run<N, T, K>(p, tensors, first, pixels - first < N ? pixels - first : N, group);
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
  return p.kernel_size == 3 ? run_range<N, T, 3> : run_range<N, T, 0>;
}

}  // namespace

void SIMD_ENTRY(attention)(AttentionPass pass, const AttentionProblem& p,
                           const AttentionTensors& x, int64_t begin, int64_t end) {
  const bool wide = p.dtype == DType::kFloat32;
  (wide ? choose<kMaxLanes, float>(p) : choose<kMaxLanes, BFloat16>(p))(pass, p, x, begin, end);
}

}  // namespace hmstunet
