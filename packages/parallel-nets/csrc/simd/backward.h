// Runs a program's derivative on some blocks of one member, from the values that `forward` left.
#pragma once

#include "forward.h"

namespace nets {
namespace {

template <bool Few>
class Backward {
 public:
  Backward(const Piece& piece, const PieceGradient& gradient) : p_(piece), g_(gradient) {}

  void run() {
    for (int k = 0; k < p_.op_count; ++k) {
      const Op& op = p_.ops[k];
      const bool is_apart = op.kind == kInput && p_.layout.places[op.out].area == kApart;
      if (is_apart) run_op<Few>(p_, op, g_.inputs, nullptr);
    }
    for (int k = p_.op_count; k-- > 0;) {
      const Op& op = p_.ops[k];
      if (op.kind == kOutput) {
        const Matrix& given = g_.d_outputs[op.place];
        if (given.data && needs(op.a)) read_matrix<Few, true>(p_, given, total_of(op.a));
      } else if (has_gradient_[op.out]) {
        derive(op);
      }
    }
  }

 private:
  bool needs(int value) const { return value >= 0 && g_.is_needed[value]; }

  static bool was_set(bool& flag) {
    const bool before = flag;
    flag = true;
    return before;
  }

  // A value's gradient, ready to be added to.
  Value total_of(int value) {
    const Value total = value_of(p_, g_.d_values, value);
    if (!was_set(has_gradient_[value])) {
      each_vector<Few>(total, p_.blocks, [&](Index n) { store(total.data + n, Vec{}); });
    }
    return total;
  }

  template <class Term>
  INLINE void add(int value, Term term) {
    if (!needs(value)) return;
    const Value total = value_of(p_, g_.d_values, value);
    float* const to = total.data;
    if (was_set(has_gradient_[value])) {
      each_vector<Few>(total, p_.blocks, [=](Index n) { add_to(to + n, term(n)); });
    } else {
      each_vector<Few>(total, p_.blocks, [=](Index n) { store(to + n, term(n)); });
    }
  }

  template <class Term>
  INLINE void add_rows(int tensor, const Value& like, Term term) {
    float* total = tensor_of(g_.d_tensors, tensor);
    if (total) sum_rows<Few>(like, p_.blocks, total, was_set(g_.is_started[tensor]), term);
  }

  // Adds `width` features of `from` to those of `to`.
  void add_features(const Value& from, Index from_start, const Value& to, Index to_start,
                    Index width) const {
    for (Index block = 0; block < p_.blocks; ++block) {
      const float* source = from[block] + from_start * kRowsInBlock<Few>;
      float* target = to[block] + to_start * kRowsInBlock<Few>;
      for (Index n = 0; n < width * kRowsInBlock<Few>; ++n) target[n] += source[n];
    }
  }

  void derive(const Op& op) {
    const Value in = value_of(p_, p_.values, op.a), d_out = value_of(p_, g_.d_values, op.out);
    const float *a = in.data, *b = value_of(p_, p_.values, op.b).data;
    const float *y = value_of(p_, p_.values, op.out).data,
                *weight = tensor_of(p_.tensors, op.weight);
    float* const d = d_out.data;
    const Index blocks = p_.blocks;
    auto dy = [=](Index n) { return load(d + n); };
    switch (op.kind) {
      case kInput:
        return write_matrix<Few>(p_, d_out, g_.d_inputs[op.place]);
      case kVector:
        if (p_.sizes[op.weight] > 1) return add_rows(op.weight, d_out, dy);
        sum_rows<Few>(d_out, blocks, g_.transposed, false, dy);
        if (!was_set(g_.is_started[op.weight])) *g_.d_tensors[op.weight] = 0;
        for (Index k = 0; k < d_out.width; ++k) *g_.d_tensors[op.weight] += g_.transposed[k];
        return;
      case kLinear:
        add_rows(op.bias, d_out, dy);
        if (float* total = g_.d_tensors[op.weight]) {
          const bool accumulate = was_set(g_.is_started[op.weight]);
          linear_weight_gradient<Few>(in, d_out, total, blocks, accumulate, g_.transposed);
        }
        if (!needs(op.a)) return;
        return linear_input_gradient<Few>(weight, d_out, value_of(p_, g_.d_values, op.a), blocks,
                                          was_set(has_gradient_[op.a]));
      case kNormalise:
        return each_strand<Few>(d_out, blocks, [&, dx = total_of(op.a).data](Strand<Few> s) {
          const Vec mean = s.mean(dy), scale = load(b + s.start);
          const Vec along = s.mean([&](Index n) { return dy(n) * load(y + n); });
          s.each([&](Index n, Index) {
            add_to(dx + n, (dy(n) - mean - load(y + n) * along) * scale);
          });
        });
      case kAffine:
        add_rows(op.bias, d_out, dy);
        add_rows(op.weight, d_out, [=](Index n) { return dy(n) * load(a + n); });
        if (!needs(op.a)) return;
        return each_strand<Few>(d_out, blocks, [&, dx = total_of(op.a).data](Strand<Few> s) {
          s.each([&](Index n, Index k) { add_to(dx + n, dy(n) * s.of(weight, k)); });
        });
      case kPlace:
        if (needs(op.a)) add_features(d_out, op.place, total_of(op.a), 0, in.width);
        return;
      case kSlice:
        return add_features(d_out, 0, total_of(op.a), op.place, d_out.width);
      case kAdd:
        return add(op.a, dy), add(op.b, dy);
      case kSubtract:
        return add(op.a, dy), add(op.b, [=](Index n) { return -dy(n); });
      case kMultiply:
        add(op.a, [=](Index n) { return dy(n) * load(b + n); });
        return add(op.b, [=](Index n) { return dy(n) * load(a + n); });
      case kDivide:
        add(op.a, [=](Index n) { return dy(n) / load(b + n); });
        return add(op.b, [=](Index n) { return -dy(n) * (load(y + n) / load(b + n)); });
      default:
        if (op.a == op.out) has_gradient_[op.a] = false;  // in place, so it is overwritten
        return with_function(op, [&](auto, auto gradient) {
          add(op.a, [=](Index n) { return gradient(load(a + n), load(y + n), dy(n)); });
        });
    }
  }

  const Piece& p_;
  const PieceGradient& g_;
  bool has_gradient_[kMostValues] = {};
};

void backward(const Piece& p, const PieceGradient& g) {
  p.layout.block_rows == 1 ? Backward<true>(p, g).run() : Backward<false>(p, g).run();
}

}  // namespace
}  // namespace nets
