// GELU, exact to within fp32's rounding, or in its tanh form.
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

struct Gelu {
  Lanes value, slope;
};

// x * sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
SIMD_INLINE Gelu tanh_gelu(Lanes x) {
  const Lanes z = at_most(10.f, at_least(-10.f, x)), s = z * z;
  const Lanes twice_u = z * (1.59576912f + 0.0713548163f * s);
  const Lanes small = exp_negative<kLanes>(z < 0 ? twice_u : -twice_u), large = 1.f / (1.f + small);
  const Lanes sigmoid = z < 0 ? small * large : large;
  return {x * sigmoid, sigmoid + z * small * large * large * (1.59576912f + 0.214064449f * s)};
}

// A caller that ignores the slope does not compute it.
SIMD_INLINE Gelu gelu(Lanes x, bool tanh_form) {
  if (tanh_form) return tanh_gelu(x);
  const Lanes floored = at_least(-kGeluRange, x), cdf = normal_cdf(at_most(kGeluRange, floored));
  const Lanes density = exp_negative<kLanes>(-0.5f * x * x);
  return {floored * cdf, cdf + 0.39894228f * x * density};
}

}  // namespace
}  // namespace hmstunet
