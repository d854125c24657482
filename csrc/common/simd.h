// Portable vectors, on the vector extensions of GCC and Clang.
//
// A *simd.cpp file is compiled once per instruction set. Everything it defines, apart from its
// entry point, has internal linkage, so the linker never hands AVX-512 code to a plainer build.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define SIMD_INLINE inline __attribute__((always_inline))
#define SIMD_LAMBDA __attribute__((always_inline))
#define SIMD_UNROLL _Pragma("GCC unroll 16")
// Makes the compiler load a vector once, where it would read it from memory at each use.
#ifdef __x86_64__
#define SIMD_IN_REGISTER(x) asm("" : "+v"(x))
#else
#define SIMD_IN_REGISTER(x)
#endif
// Lane i of the result is the lane of a, then b, that the i-th index names.
#ifdef __clang__
#define SIMD_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SIMD_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif
#define SIMD_PASTE(a, b) a##_##b
#define SIMD_EXPAND(a, b) SIMD_PASTE(a, b)
// The entry point's name in this build. The build script defines SIMD_ISA.
#define SIMD_ENTRY(name) SIMD_EXPAND(name, SIMD_ISA)

namespace hmstunet {
namespace {

#if defined(__AVX512F__)
constexpr int kMaxLanes = 16;
#elif defined(__AVX2__)
constexpr int kMaxLanes = 8;
#else
constexpr int kMaxLanes = 4;
#endif

struct BFloat16 {
  uint16_t bits;
};

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::type;
template <int N>
using Floats = Vector<float, N>;

template <int N>
SIMD_INLINE Floats<N> splat(float x) {
  return x - Floats<N>{};
}

template <int N>
SIMD_INLINE Floats<N> load(const float* source) {
  Floats<N> x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

template <int N>
SIMD_INLINE Floats<N> load(const BFloat16* source) {
  Vector<uint16_t, N> bits;
  std::memcpy(&bits, source, sizeof bits);
  // GCC widens a vector half at a time, where one instruction would do.
#ifdef __AVX512F__
  if constexpr (N == 16) {
    return (Floats<N>)((Vector<uint32_t, N>)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)bits) << 16);
  }
#endif
#ifdef __AVX2__
  if constexpr (N == 8) {
    return (Floats<N>)((Vector<uint32_t, N>)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
  }
#endif
  return (Floats<N>)(__builtin_convertvector(bits, Vector<uint32_t, N>) << 16);
}

template <int N>
SIMD_INLINE void store(float* target, Floats<N> x) {
  std::memcpy(target, &x, sizeof x);
}

// Rounds to nearest even.
template <int N>
SIMD_INLINE void store(BFloat16* target, Floats<N> x) {
  auto bits = (Vector<uint32_t, N>)x;
  bits = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Vector<uint32_t, N>{} + 0x7fc0;
  const auto narrow = __builtin_convertvector(bits, Vector<uint16_t, N>);
  std::memcpy(target, &narrow, sizeof narrow);
}

// exp(x) for x <= 0, to about one unit in the last place. Gives 0 below -87, and keeps NaN.
template <int N>
SIMD_INLINE Floats<N> exp_negative(Floats<N> x) {
  constexpr float kRounder = 12582912.f + 127;  // Leaves the biased exponent in the low bits.
  const Floats<N> shifted = x * 1.44269504f + kRounder;
  const Floats<N> n = shifted - kRounder;
  const Floats<N> r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts.
  Floats<N> series = splat<N>(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  return x < -87.f ? Floats<N>{} : series * (Floats<N>)((Vector<uint32_t, N>)shifted << 23);
}

// The sum of the lanes.
template <class Lanes>
SIMD_INLINE float total(Lanes x) {
  constexpr int kHalf = sizeof(Lanes) / sizeof(float) / 2;
  if constexpr (kHalf == 0) {
    return x[0];
  } else {
    Floats<kHalf> halves[2];
    std::memcpy(halves, &x, sizeof x);
    return total(halves[0] + halves[1]);
  }
}

// One level of a transposing reduction: adds the lanes that are `Step` apart. A lane whose number
// has that bit takes its sum from b, and the others take theirs from a.
template <int N, int Step, int... I>
SIMD_INLINE Floats<N> fold(Floats<N> a, Floats<N> b, std::integer_sequence<int, I...>) {
  return SIMD_SHUFFLE(a, b, (I & Step ? N + I : I)...) +
         SIMD_SHUFFLE(a, b, (I & Step ? N + I - Step : I + Step)...);
}

// Lane i of the result is the sum of the lanes of `vectors[i]`. That takes three operations per
// sum, where reducing each vector alone would take 2 log2(N).
//
// It can go in stages: the result for `Count` vectors is an input with `Done` = `Count`.
template <int N, int Count = N, int Done = 1>
SIMD_INLINE Floats<N> lane_sums(const Floats<N>* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = Count / 2;
    return fold<N, kHalf * Done>(lane_sums<N, kHalf, Done>(vectors),
                                 lane_sums<N, kHalf, Done>(vectors + kHalf),
                                 std::make_integer_sequence<int, N>{});
  }
}

}  // namespace
}  // namespace hmstunet
