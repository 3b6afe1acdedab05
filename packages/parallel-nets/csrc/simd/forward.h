// Runs a program on some blocks of one member.
#pragma once

#include "functions.h"
#include "linear.h"

namespace nets {
namespace {

INLINE Value value_of(const Piece& p, float* const* areas, int number) {
  if (number < 0) return {};
  const Place place = p.layout.places[number];
  return {areas[place.area] + place.offset, p.widths[number], p.layout.block_strides[place.area]};
}

INLINE float* tensor_of(float* const* tensors, int number) {
  return number < 0 ? nullptr : tensors[number];
}

template <bool Few>
void run_op(const Piece& p, const Op& op, const Matrix* inputs, const Matrix* outputs) {
  const Value in = value_of(p, p.values, op.a), out = value_of(p, p.values, op.out);
  float *const a = in.data, *const b = value_of(p, p.values, op.b).data, *const y = out.data;
  const float *weight = tensor_of(p.tensors, op.weight), *bias = tensor_of(p.tensors, op.bias);
  const Index blocks = p.blocks;
  auto combine = [&](auto function) {
    each_vector<Few>(out, blocks,
                     [=](Index n) { store(y + n, function(load(a + n), load(b + n))); });
  };
  auto copy = [&](Index from, Index to, Index width) {
    constexpr Index kRows = kRowsInBlock<Few>;
    for (Index block = 0; block < blocks; ++block) {
      __builtin_memcpy(out[block] + to * kRows, in[block] + from * kRows, 4 * width * kRows);
    }
  };
  switch (op.kind) {
    case kInput:
      return read_matrix<Few, false>(p, inputs[op.place], out);
    case kOutput:
      return write_matrix<Few>(p, in, outputs[op.place]);
    case kVector:
      return each_strand<Few>(out, blocks, [&](Strand<Few> s) {
        const bool single = p.sizes[op.weight] == 1;
        s.each([&](Index n, Index k) { store(y + n, single ? splat(*weight) : s.of(weight, k)); });
      });
    case kLinear:
      return linear<Few>(weight, bias, in, out, blocks);
    case kNormalise:
      return each_strand<Few>(out, blocks, [&](Strand<Few> s) {
        // Measured from the first feature, a large offset costs no digits.
        const Vec origin = Few ? splat(a[s.start]) : load(a + s.start);
        const Vec mean = s.mean([&](Index n) { return load(a + n) - origin; });
        auto centred = [&](Index n) { return load(a + n) - origin - mean; };
        const Vec variance = s.mean([&](Index n) { return centred(n) * centred(n); });
        const Vec scale = 1.0f / square_root(variance + op.alpha);
        store(b + s.start, scale);
        s.each([&](Index n, Index) { store(y + n, centred(n) * scale); });
      });
    case kAffine:
      return each_strand<Few>(out, blocks, [&](Strand<Few> s) {
        s.each([&](Index n, Index k) {
          store(y + n, load(a + n) * s.of(weight, k) + (bias ? s.of(bias, k) : Vec{}));
        });
      });
    case kPlace:
      return copy(0, op.place, in.width);
    case kSlice:
      return copy(op.place, 0, out.width);
    case kAdd:
      return combine([](Vec u, Vec v) { return u + v; });
    case kSubtract:
      return combine([](Vec u, Vec v) { return u - v; });
    case kMultiply:
      return combine([](Vec u, Vec v) { return u * v; });
    case kDivide:
      return combine([](Vec u, Vec v) { return u / v; });
    default:
      return with_function(op, [&](auto value, auto) {
        each_vector<Few>(out, blocks, [=](Index n) { store(y + n, value(load(a + n))); });
      });
  }
}

void forward(const Piece& p, const Matrix* inputs, const Matrix* outputs) {
  const auto run = p.layout.block_rows == 1 ? run_op<true> : run_op<false>;
  for (int k = 0; k < p.op_count; ++k) run(p, p.ops[k], inputs, outputs);
}

}  // namespace
}  // namespace nets
