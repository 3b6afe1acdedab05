// The functions of one element, and their derivatives, with torch's values at the kinks.
#pragma once

#include "../kernels.h"
#include "../native/activations.h"

namespace nets {
namespace {

using namespace native;

INLINE Vec square_root(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif defined(__AVX2__)
  return __builtin_ia32_sqrtps256(v);
#else
  UNROLL for (int l = 0; l < kLanes; ++l) v[l] = __builtin_sqrtf(v[l]);
  return v;
#endif
}

INLINE Vec magnitude(Vec v) { return reinterpret_cast<Vec>(reinterpret_cast<Bits>(v) << 1 >> 1); }

// The power of two is applied in halves, so that results overflow and underflow as they should.
INLINE Vec exp(Vec x) {
  Vec scale;
  const Vec reduced = reduced_expm1(clamp(x, -110.0f, 90.0f) * 0.5f, scale);
  return (reduced * (reduced + 2.0f) + 1.0f) * scale * scale;
}

INLINE Vec logistic(Vec x) { return x < -88.0f ? Vec{} : sigmoid(x); }

// For 0 <= x <= 1, as 2 atanh(x / (2 + x)), whose series to the 15th power is within 2e-9.
INLINE Vec log1p(Vec x) {
  const Vec s = x / (x + 2.0f), s2 = s * s;
  Vec series = splat(2.0f / 15);
  UNROLL for (int k = 13; k > 0; k -= 2) series = series * s2 + 2.0f / k;
  return series * s;
}

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun, which is
// within 1e-7. `bell` is exp(-x^2 / 2).
INLINE Vec normal_below(Vec x, Vec bell) {
  const Vec t = 1.0f / (magnitude(x) * (0.3275911f * 0.70710678f) + 1.0f);
  Vec tail = t * 1.061405429f - 1.453152027f;
  tail = ((tail * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
  tail *= t * bell * 0.5f;
  return x < 0.0f ? tail : 1.0f - tail;
}

// tanh(softplus(x))
INLINE Vec mish_gate(Vec x) {
  const Vec e = exp(x > 20.0f ? splat(20.0f) : x), n = e * (e + 2.0f);
  return n / (n + 2.0f);
}

// Calls use(value, gradient) with value(x) and gradient(x, y, dy) for the function of `op`.
// Those that come before kLeakyRelu do not read x in their gradient, so they may work in place.
template <class Use>
INLINE void with_function(const Op& op, Use use) {
  const float alpha = op.alpha, beta = op.beta;
  constexpr float kCube = 0.044715f, kSlope = 2 * 0.79788456f;  // twice the root of 2 / pi
  switch (op.kind) {
    case kRelu:
      return use([](Vec x) { return Vec{} > x ? Vec{} : x; },
                 [](Vec, Vec y, Vec dy) { return y <= 0.0f ? Vec{} : dy; });
    case kTanh:
      return use([](Vec x) { return tanh(x); },
                 [](Vec, Vec y, Vec dy) { return dy * (1.0f - y * y); });
    case kSigmoid:
      return use([](Vec x) { return logistic(x); },
                 [](Vec, Vec y, Vec dy) { return dy * (1.0f - y) * y; });
    case kExp:
      return use([](Vec x) { return exp(x); }, [](Vec, Vec y, Vec dy) { return dy * y; });
    case kLeakyRelu:
      return use([=](Vec x) { return x > 0.0f ? x : x * alpha; },
                 [=](Vec x, Vec, Vec dy) { return x > 0.0f ? dy : dy * alpha; });
    case kElu:
      return use([=](Vec x) { return x > 0.0f ? x : expm1(clamp(x, -20.0f, 0.0f)) * alpha; },
                 [=](Vec x, Vec, Vec dy) { return x > 0.0f ? dy : dy * alpha * exp(x); });
    case kSilu:
      return use([](Vec x) { return x * logistic(x); },
                 [](Vec x, Vec, Vec dy) {
                   const Vec gate = logistic(x);
                   return dy * gate * (x * (1.0f - gate) + 1.0f);
                 });
    case kMish:
      return use([](Vec x) { return x * mish_gate(x); },
                 [](Vec x, Vec, Vec dy) {
                   const Vec gate = mish_gate(x);
                   return dy * (gate + x * logistic(x) * (1.0f - gate * gate));
                 });
    case kGelu:
      return use([](Vec x) { return x * normal_below(x, exp(x * x * -0.5f)); },
                 [](Vec x, Vec, Vec dy) {
                   const Vec bell = exp(x * x * -0.5f);
                   return dy * (normal_below(x, bell) + x * bell * 0.39894228f);
                 });
    case kGeluTanh:
      return use([](Vec x) { return x * logistic((x * x * kCube + 1.0f) * x * kSlope); },
                 [](Vec x, Vec, Vec dy) {
                   const Vec gate = logistic((x * x * kCube + 1.0f) * x * kSlope);
                   const Vec inner = (x * x * (3 * kCube) + 1.0f) * kSlope;
                   return dy * (gate + x * gate * (1.0f - gate) * inner);
                 });
    case kSoftplus:
      return use(
          [=](Vec x) {
            const Vec z = x * alpha;
            return z > beta ? x : ((z > 0.0f ? z : Vec{}) + log1p(exp(-magnitude(z)))) / alpha;
          },
          [=](Vec x, Vec, Vec dy) { return x * alpha > beta ? dy : dy * logistic(x * alpha); });
    case kClamp:
      return use(
          [=](Vec x) { return clamp(x, alpha, beta); },
          [=, at_bound = op.place](Vec x, Vec, Vec dy) {
            return (at_bound ? (x >= alpha) & (x <= beta) : (x > alpha) & (x < beta)) ? dy : Vec{};
          });
    default:  // kScale
      return use([=](Vec x) { return x * alpha + beta; },
                 [=](Vec, Vec, Vec dy) { return dy * alpha; });
  }
}

}  // namespace
}  // namespace nets
