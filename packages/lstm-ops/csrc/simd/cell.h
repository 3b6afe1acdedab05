// What a cell is, and what any cell can use: the walk over a row, and layer norm.
//
// Padding lanes may hold anything, NaN included, so they are masked wherever they could reach a
// real value: in the sums of layer norm and in dz, whose padding a product reads.
#pragma once

#include "../kernels.h"
#include "../native/activations.h"

namespace lstm {
namespace {

using namespace native;

// A cell is a struct of these constants (see CellKind), one step of one sequence, and its gradient.
template <class C>
constexpr CellKind kind_of = {C::kGates,  C::kStates, C::kSavedRows, C::kProductsApart,
                              C::kReadsH, C::forward, C::backward};

constexpr float kNormEpsilon = 1e-5f;
enum Moment { kScaleX, kScaleH, kMeanC, kScaleC };

// Calls visit(u, z) for each vector: u is its place in a unit row, z that of its first gate.
template <int G, class Visit>
INLINE void each_vector(Range blocks, Visit visit) {
  for (Index block = blocks.begin; block < blocks.end; ++block) {
    for (Index n = 0; n < kBlock; n += kLanes) visit(block * kBlock + n, block * G * kBlock + n);
  }
}

// The mean of value(place) over the real lanes of a row of G gates; a unit row has one.
template <int G, class Value>
INLINE float mean_of(const Cell& cell, Value value) {
  Vec total{};
  each_vector<G>({0, cell.blocks}, [&](Index u, Index z) {
    Vec part = value(z);
    UNROLL for (int gate = 1; gate < G; ++gate) part += value(z + gate * kBlock);
    total += first(part, cell.units - u);
  });
  return sum(total) / (G * cell.units);
}

struct Norm {
  float mean, scale;
  Vec operator()(Vec v) const { return (v - mean) * scale; }
};

template <int G>
INLINE Norm norm_of(const Cell& cell, const float* row) {
  const float mean = mean_of<G>(cell, [&](Index n) { return load(row + n); });
  const float variance = mean_of<G>(cell, [&](Index n) {
    const Vec centred = load(row + n) - mean;
    return centred * centred;
  });
  return {mean, 1 / __builtin_sqrtf(variance + kNormEpsilon)};
}

template <int G>
void normalise_products(const Cell& cell, const CellStep& s, const Record& record) {
  const Norm norm_x = norm_of<G>(cell, s.z), norm_h = norm_of<G>(cell, s.z_h);
  for (Index n = 0; n < cell.blocks * G * kBlock; n += kLanes) {
    const Vec x = norm_x(load(s.z + n)), h = norm_h(load(s.z_h + n));
    store(s.z + n, x * load(cell.vectors.gain_x + n) + h * load(cell.vectors.gain_h + n));
    if (record.gates) store(record.x_hat + n, x), store(record.h_hat + n, h);
  }
  if (record.gates) {
    for (Index n = 0; n < kBlock; ++n) record.moments[n] = 0;
    record.moments[kScaleX] = norm_x.scale;
    record.moments[kScaleH] = norm_h.scale;
  }
}

// From dz, the gradient of one product before its norm. `out` may be `dz`.
template <int G>
void unnormalise(const Cell& cell, const float* dz, const float* hat, float scale,
                 const float* gain, float* d_gain, float* out) {
  auto d_hat = [&](Index n) { return load(dz + n) * load(gain + n); };
  const float mean = mean_of<G>(cell, d_hat);
  const float along = mean_of<G>(cell, [&](Index n) { return d_hat(n) * load(hat + n); });
  each_vector<G>({0, cell.blocks}, [&](Index u, Index z) {
    for (Index n = z; n < z + G * kBlock; n += kBlock) {
      add_to(d_gain + n, load(dz + n) * load(hat + n));
      store(out + n, first((d_hat(n) - mean - load(hat + n) * along) * scale, cell.units - u));
    }
  });
}

}  // namespace
}  // namespace lstm
