// LayerNorm over the channels of a few pixels at a time, so that their sums are reduced together.
#pragma once

#include "common/lanes.h"

namespace hmstunet {
namespace {

// Lane i is the mean over the channels of `term(i, channel, count)`, for up to kLanes pixels.
template <class Term>
SIMD_INLINE Lanes channel_means(int pixels, int channels, Term term) {
  Lanes sums[kLanes];
  SIMD_UNROLL
  for (int i = 0; i < kLanes; ++i) sums[i] = Lanes{};
  each_vector(channels, [&](int c, int count) SIMD_LAMBDA {
    SIMD_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < pixels) sums[i] += term(i, c, count);
    }
  });
  return lane_sums<kLanes>(sums) / float(channels);
}

// Pixels that follow each other in memory. Any output may be null.
template <class Source, class T>
struct NormForward {
  const Source* z;
  int64_t z_pitch;
  const float *gain, *shift;
  T* normalised;  // Zero mean and unit variance.
  float* rstd;    // The factor that scaled each pixel.
  T* out;         // With the gain and the shift.
};

template <class Source, class T>
void normalise(const NormForward<Source, T> x, int pixels, int channels, float eps) {
  each_vector(pixels, [&](int first, int run) SIMD_LAMBDA {
    auto z = [&](int i, int c, int count)
                 SIMD_LAMBDA { return read(x.z + (first + i) * x.z_pitch + c, count); };
    const Lanes mean = channel_means(run, channels, z);
    const Lanes variance = channel_means(run, channels, [&](int i, int c, int count) SIMD_LAMBDA {
      const Lanes centred = keep_first(z(i, c, count) - mean[i], count);
      return centred * centred;
    });
    const Lanes rstd = 1.f / square_root(variance + eps);
    if (x.rstd) write(x.rstd + first, rstd, run);
    for (int i = 0; i < run; ++i) {
      const float centre = mean[i], factor = rstd[i];
      const int64_t start = int64_t(first + i) * channels;
      each_vector(channels, [&](int c, int count) SIMD_LAMBDA {
        const Lanes normal = (z(i, c, count) - centre) * factor;
        if (x.normalised) write(x.normalised + start + c, normal, count);
        if (!x.out) return;
        write(x.out + start + c, normal * read(x.gain + c, count) + read(x.shift + c, count),
              count);
      });
    }
  });
}

template <class T>
struct NormBackward {
  const T *grad_out, *normalised;
  const float *rstd, *gain;
  T* grad_z;    // It may be `grad_out`.
  float* sums;  // [3, channels], added to: the gradients of z's bias, the gain and the shift.
};

template <class T>
void normalise_backward(const NormBackward<T> x, int pixels, int channels) {
  each_vector(pixels, [&](int first, int run) SIMD_LAMBDA {
    auto at = [&](int i, int c) SIMD_LAMBDA { return int64_t(first + i) * channels + c; };
    auto scaled = [&](int i, int c, int count) SIMD_LAMBDA {
      return read(x.grad_out + at(i, c), count) * read(x.gain + c, count);
    };
    const Lanes mean = channel_means(run, channels, scaled);
    const Lanes slope = channel_means(run, channels, [&](int i, int c, int count) SIMD_LAMBDA {
      return scaled(i, c, count) * read(x.normalised + at(i, c), count);
    });
    each_vector(channels, [&](int c, int count) SIMD_LAMBDA {
      const Lanes gain = read(x.gain + c, count);
      Lanes sums[3] = {};
      for (int i = 0; i < run; ++i) {
        const Lanes grad = read(x.grad_out + at(i, c), count);
        const Lanes normal = read(x.normalised + at(i, c), count);
        const Lanes grad_z = (grad * gain - mean[i] - normal * slope[i]) * x.rstd[first + i];
        sums[0] += grad_z, sums[1] += grad * normal, sums[2] += grad;
        write(x.grad_z + at(i, c), grad_z, count);
      }
      for (int row = 0; row < 3; ++row) {
        float* total = x.sums + row * channels + c;
        write(total, read(total, count) + sums[row], count);
      }
    });
  });
}

}  // namespace
}  // namespace hmstunet
