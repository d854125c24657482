// The exact GELU, to within fp32's rounding.
#pragma once

#include "common/lanes.h"

namespace hmstunet {
namespace {

constexpr float kGeluRange = 5.4f;  // Past it, the normal distribution is within 4e-8 of 0 or 1.

// The normal distribution at z, for |z| <= kGeluRange: a rational minimax fit, within 6e-9.
SIMD_INLINE Lanes normal_cdf(Lanes z) {
  const Lanes s = z * z;
  Lanes p = s * 2.33867186e-08f + 6.36002545e-06f, q = s * 1.21659092e-06f + 7.24003458e-05f;
  p = (((p * s + 1.6432216e-04f) * s + 4.65085403e-03f) * s + 3.33722716e-02f) * s + 0.398942245f;
  q = (((q * s + 1.85898412e-03f) * s + 2.83787126e-02f) * s + 0.250317968f) * s + 1.f;
  return z * (p / q) + 0.5f;
}

SIMD_INLINE Lanes gelu(Lanes x) {
  const Lanes floored = at_least(-kGeluRange, x);
  return floored * normal_cdf(at_most(kGeluRange, floored));
}

struct Gelu {
  Lanes value, slope;
};

SIMD_INLINE Gelu gelu_and_slope(Lanes x) {
  const Lanes floored = at_least(-kGeluRange, x), cdf = normal_cdf(at_most(kGeluRange, floored));
  const Lanes density = exp_negative<kLanes>(-0.5f * x * x);
  return {floored * cdf, cdf + 0.39894228f * x * density};
}

}  // namespace
}  // namespace hmstunet
