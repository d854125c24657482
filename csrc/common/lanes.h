// The widest vectors of this build, over rows of any length.
#pragma once

#include "common/simd.h"

namespace hmstunet {
namespace {

constexpr int kLanes = kMaxLanes;
using Lanes = Floats<kLanes>;
using LaneIndices = Vector<int32_t, kLanes>;

// std::min has external linkage, so its AVX-512 build could be linked into a plainer one.
template <class A, class B>
SIMD_INLINE constexpr auto lesser(A a, B b) {
  return a < b ? a : b;
}

SIMD_INLINE constexpr int64_t round_up(int64_t x, int64_t step) {
  return (x + step - 1) / step * step;
}

SIMD_INLINE LaneIndices first_lanes(int count) {
  LaneIndices index;
  for (int i = 0; i < kLanes; ++i) index[i] = i;
  return index < count;
}

SIMD_INLINE Lanes keep_first(Lanes x, int count) {
  return count == kLanes ? x : first_lanes(count) ? x : Lanes{};
}

// Reads `count` elements, and gives zeros in the other lanes.
template <class T>
SIMD_INLINE Lanes read(const T* source, int count = kLanes) {
  if (count == kLanes) return load<kLanes>(source);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, source);
  const __m256i bits = _mm256_maskz_loadu_epi16((1u << count) - 1, source);
  return load<kLanes>(reinterpret_cast<const BFloat16*>(&bits));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(source, (__m256i)first_lanes(count));
#endif
  T whole[kLanes] = {};
  for (int i = 0; i < count; ++i) whole[i] = source[i];
  return load<kLanes>(whole);
}

template <class T>
SIMD_INLINE void write(T* target, Lanes x, int count = kLanes) {
  if (count == kLanes) return store<kLanes>(target, x);
  T whole[kLanes];
  store<kLanes>(whole, x);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(target, (1u << count) - 1, x);
  return _mm256_mask_storeu_epi16(target, (1u << count) - 1, _mm256_loadu_epi16(whole));
#else
  for (int i = 0; i < count; ++i) target[i] = whole[i];
#endif
}

// Calls `visit(first, count)` for each vector of a row. For whole vectors `count` is a constant.
template <class Visit>
SIMD_INLINE void each_vector(int length, Visit visit) {
  int first = 0;
  for (; first + kLanes <= length; first += kLanes) visit(first, kLanes);
  if (first < length) visit(first, (length - first) % kLanes);
}

SIMD_INLINE float row_sum(const float* row, int length) {
  Lanes sum = {};
  each_vector(length, [&](int first, int count) SIMD_LAMBDA { sum += read(row + first, count); });
  return total(sum);
}

// Both give their second argument if it is NaN.
SIMD_INLINE Lanes at_least(float bound, Lanes x) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(-1, splat<kLanes>(bound), x);
#elif defined(__AVX2__)
  return _mm256_max_ps(splat<kLanes>(bound), x);
#else
  return bound > x ? splat<kLanes>(bound) : x;
#endif
}

SIMD_INLINE Lanes at_most(float bound, Lanes x) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(-1, splat<kLanes>(bound), x);
#elif defined(__AVX2__)
  return _mm256_min_ps(splat<kLanes>(bound), x);
#else
  return bound < x ? splat<kLanes>(bound) : x;
#endif
}

SIMD_INLINE Lanes square_root(Lanes x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(-1, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// One level of a transposition: swaps the off-diagonal blocks of side `Step`.
template <int Step, int... I>
SIMD_INLINE void swap_blocks(Lanes* rows, std::integer_sequence<int, I...> lanes) {
  SIMD_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & Step) continue;
    const Lanes a = rows[row], b = rows[row + Step];
    rows[row] = SIMD_SHUFFLE(a, b, (I & Step ? kLanes + I - Step : I)...);
    rows[row + Step] = SIMD_SHUFFLE(a, b, (I & Step ? kLanes + I : I + Step)...);
  }
  if constexpr (Step > 1) swap_blocks<Step / 2>(rows, lanes);
}

// Transposes a matrix. `source(row, column, count)` gives `count` elements of a row, and
// `emit(column, row, values, count)` takes `count` of a column, with zeros in the other lanes.
template <class Source, class Emit>
SIMD_INLINE void transpose(int rows, int columns, Source source, Emit emit) {
  each_vector(rows, [&](int top, int height) SIMD_LAMBDA {
    each_vector(columns, [&](int left, int width) SIMD_LAMBDA {
      Lanes block[kLanes];
      SIMD_UNROLL
      for (int i = 0; i < kLanes; ++i)
        block[i] = i < height ? source(top + i, left, width) : Lanes{};
      swap_blocks<kLanes / 2>(block, std::make_integer_sequence<int, kLanes>{});
      SIMD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) emit(left + i, top, block[i], height);
      }
    });
  });
}

// Asks for the lines of a range, a few at a time, so that they arrive during the arithmetic.
// Addresses are integers, because a range may run past its tensor.
struct Prefetcher {
  uintptr_t next = 0, end = 0;

  Prefetcher() = default;
  Prefetcher(const void* start, int64_t bytes) : next(uintptr_t(start)), end(next + bytes) {}

  SIMD_INLINE void operator()(int lines) {
    for (; lines > 0 && next < end; --lines, next += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(next), 0, 2);
    }
  }
};

}  // namespace
}  // namespace hmstunet
