// The optimizers' arithmetic.
#pragma once

#include "functions.h"

namespace nets {
namespace {

// Calls visit(read, write) for each vector of a span, with read(array) and write(array, vector).
template <class Visit>
INLINE void each_part(Index size, const float* wanted_next, Visit visit) {
  Index n = 0;
  for (; n + kLanes <= size; n += kLanes) {
    __builtin_prefetch(wanted_next + n);
    visit([=](const float* p) { return load(p + n); }, [=](float* p, Vec v) { store(p + n, v); });
  }
  if (n == size) return;
  visit([=](const float* p) { return load_first(p + n, size - n); },
        [=](float* p, Vec v) { store_first(p + n, v, size - n); });
}

float sum_of_squares(const float* data, Index size) {
  constexpr int kSums = 8;
  Vec sums[kSums] = {};
  for (; size >= kSums * kLanes; size -= kSums * kLanes, data += kSums * kLanes) {
    UNROLL for (int k = 0; k < kSums; ++k) sums[k] +=
        load(data + k * kLanes) * load(data + k * kLanes);
  }
  each_part(size, data, [&](auto read, auto) {
    const Vec v = read(data);
    sums[0] += v * v;
  });
  UNROLL for (int k = 1; k < kSums; ++k) sums[0] += sums[k];
  return sum(sums[0]);
}

bool is_all_marks(const float* data, Index size) {
  constexpr Index kStretch = 256;
  for (Index start = 0; start < size; start += kStretch) {
    std::uint32_t differing = 0;
    for (Index n = start; n < lesser(start + kStretch, size); ++n) {
      std::uint32_t bits;
      __builtin_memcpy(&bits, data + n, sizeof bits);
      differing |= bits ^ 0x80000000;
    }
    if (differing) return false;
  }
  return true;
}

void adam(const Span& span, const AdamFactors& factors) {
  const Span s = span;
  const AdamFactors f = factors;
  each_part(s.size, s.grad + s.ahead, [&](auto read, auto write) {
    const Vec p = read(s.parameter), mean = read(s.first_moment);
    Vec grad = read(s.grad) * f.clip;
    if (f.decay != 0) grad += p * f.decay;
    const Vec moved = mean + (grad - mean) * f.rate1;
    const Vec square = read(s.second_moment) * (1 - f.rate2) + grad * f.rate2 * grad;
    write(s.first_moment, moved), write(s.second_moment, square);
    write(s.parameter, p * f.shrink + moved / (square_root(square) + f.eps) * f.step_size);
  });
}

void sgd(const Span& span, const SgdFactors& factors) {
  const Span s = span;
  const SgdFactors f = factors;
  each_part(s.size, s.grad + s.ahead, [&](auto read, auto write) {
    Vec p = read(s.parameter), grad = read(s.grad) * f.clip;
    if (f.decay != 0) grad += p * f.decay;
    if (f.momentum != 0) {
      const Vec buffer = read(s.first_moment) * f.momentum + grad * f.taken;
      write(s.first_moment, buffer);
      p += buffer * f.of_buffer;
    }
    write(s.parameter, p + grad * f.of_grad);
  });
}

}  // namespace
}  // namespace nets
