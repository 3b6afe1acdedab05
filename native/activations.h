// sigmoid and tanh to a few ulp, both from exp(x) - 1, which keeps tanh exact near zero.
#pragma once

#include "vec.h"

namespace native {
namespace {

// For |x| <= 88 and x = n ln 2 + r: gives e^r - 1, and sets `scale` to 2^n.
INLINE Vec reduced_expm1(Vec x, Vec& scale) {
  // Adding 1.5 * 2^23 rounds to an integer, left in the low bits; 127 is the exponent's bias.
  constexpr float kRounder = 12582912.0f + 127;
  // ln 2 in two parts; the first has few enough bits that n times it is exact.
  constexpr float kLn2High = 0.693145751953125f, kLn2Low = 1.42860682e-6f;
  const Vec rounded = x * 1.44269504f + kRounder;
  const Vec n = rounded - kRounder;
  scale = reinterpret_cast<Vec>(reinterpret_cast<Bits>(rounded) << 23);
  const Vec r = x - n * kLn2High - n * kLn2Low;
  // Taylor's series to r^7 is within 2e-8, relative, for |r| <= ln 2 / 2.
  const Vec r2 = r * r;
  const Vec low = r * (1.0f / 6) + 0.5f;
  const Vec middle = r * (1.0f / 120) + 1.0f / 24;
  const Vec high = r * (1.0f / 5040) + 1.0f / 720;
  return ((high * r2 + middle) * r2 + low) * r2 + r;
}

// For |x| <= 88.
INLINE Vec expm1(Vec x) {
  Vec scale;
  const Vec reduced = reduced_expm1(x, scale);
  return scale * reduced + (scale - 1.0f);
}

// At the upper bound the quotient is denormal: exactly 0 only where those are flushed.
INLINE Vec sigmoid(Vec x) { return 1.0f / (expm1(clamp(-x, -20.0f, 88.0f)) + 2.0f); }

// At the bounds the quotient rounds to exactly -1 and 1.
INLINE Vec tanh(Vec x) {
  const Vec e = expm1(clamp(x + x, -20.0f, 20.0f));
  return e / (e + 2.0f);
}

}  // namespace
}  // namespace native
