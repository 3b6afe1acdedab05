// A layer's parameters and records in the forms that the vector routines take.
#pragma once

#include "lstm.h"
#include "plan.h"
#include "rows.h"
#include "scratch.h"

namespace lstm {

// Where each of i, f, g, o stands among the stored gates.
inline const int* gate_order(const Layer& layer) {
  static constexpr int kTorch[] = {0, 1, 2, 3}, kTensorFlow[] = {0, 2, 1, 3};
  return layer.tf_order ? kTensorFlow : kTorch;
}

// A weight as the right side of a product, packed for the whole call if it is used often enough.
class Factor {
 public:
  Factor(const Matrix& m, Index rows, Index columns, const int* order, bool transposed) {
    const int gates = order ? 4 : 1;
    const Index row_blocks = gates * blocks_of(rows);
    const Index depth = transposed ? columns : row_blocks * kBlock;
    operand_ = {{m.data, rows, columns, m.row_stride, m.column_stride, gates, order},
                transposed,
                depth,
                m.packed ? m.data : nullptr,
                depth * kBlock};
    blocks_ = transposed ? row_blocks : blocks_of(columns);
    wanted_ = m.data && !m.packed;
  }

  // Each team gets a copy: packing it again is cheaper than reading it from another core's cache.
  void reserve(Scratch& scratch, const Plan& plan, bool reused) {
    wanted_ &= reused;
    if (!wanted_) return;
    operand_.block_stride = (operand_.depth | 1) * kBlock;
    team_stride_ = blocks_ * operand_.block_stride;
    operand_.packed = packed_ = scratch.take(plan.teams.size() * team_stride_);
  }

  // Packs one thread's share. The team must meet before anyone multiplies.
  void pack(const Kernels& kernels, const Member& me) const {
    if (!wanted_) return;
    float* copy = packed_ + me.team_number * team_stride_;
    kernels.pack(operand_, me.of_team(blocks_), copy, operand_.block_stride);
  }

  Operand seen_by(const Member& me) const {
    Operand own = operand_;
    if (wanted_) own.packed += me.team_number * team_stride_;
    return own;
  }

 private:
  Operand operand_;
  Index blocks_, team_stride_ = 0;
  bool wanted_;
  float* packed_ = nullptr;
};

// Calls visit(place in a gate row, place in a stored [4H] vector, count, gate) for each run.
template <class Visit>
void each_gate_run(const Layer& layer, Visit visit) {
  const int* order = gate_order(layer);
  for (Index unit = 0; unit < layer.units; unit += kBlock) {
    for (int gate = 0; gate < 4; ++gate) {
      visit(4 * unit + gate * kBlock, order[gate] * layer.units + unit,
            std::min(kBlock, layer.units - unit), gate);
    }
  }
}

// The per-unit vectors that a layer has, end to end.
struct VectorSet {
  CellVectors vectors{};
  float* data = nullptr;
  Index size = 0;

  VectorSet() = default;
  VectorSet(Scratch& scratch, const Layer& layer) {
    auto take = [&](bool present, Index rows) {
      if (!present) return static_cast<float*>(nullptr);
      size += rows * padded(layer.units);
      return scratch.take(rows * padded(layer.units));
    };
    const bool peep = layer.peephole, norm = layer.gate_norm;
    vectors = {take(true, 4), take(peep, 1), take(peep, 1), take(peep, 1),
               take(norm, 4), take(norm, 4), take(norm, 1), take(norm, 1)};
    data = vectors.bias;
  }
};

inline Cell load_cell(const Layer& layer, const VectorSet& set) {
  const CellVectors& v = set.vectors;
  const Index h = layer.units;
  zero(set.data, {0, set.size});
  each_gate_run(layer, [&](Index to, Index from, Index count, int gate) {
    if (layer.b_ih) add(v.bias + to, layer.b_ih + from, {0, count});
    if (layer.b_hh) add(v.bias + to, layer.b_hh + from, {0, count});
    if (gate == 1 && layer.forget_bias != 0) {
      for (Index n = 0; n < count; ++n) v.bias[to + n] += layer.forget_bias;
    }
    if (layer.gate_norm) {
      copy(v.gain_x + to, layer.gate_norm + from, {0, count});
      copy(v.gain_h + to, layer.gate_norm + 4 * h + from, {0, count});
    }
  });
  if (layer.peephole) {
    copy(v.peep_i, layer.peephole, {0, h});
    copy(v.peep_f, layer.peephole + h, {0, h});
    copy(v.peep_o, layer.peephole + 2 * h, {0, h});
  }
  if (layer.gate_norm) {
    copy(v.gain_c, layer.cell_norm, {0, h});
    copy(v.shift_c, layer.cell_norm + h, {0, h});
  }
  return {h, blocks_of(h), v, layer.cell_clip, layer.straight_through};
}

// The [T, B] array of records, each holding the fields of Record that the layer needs, in order.
class Records {
 public:
  Records(const Layer& layer, float* data) : data_(data), batch_(layer.batch) {
    const Index h = padded(layer.units), r = padded(layer.outputs);
    c_in_ = 4 * h;
    h_in_ = c_in_ + h;
    projected_ = h_in_ + r;
    x_hat_ = projected_ + (layer.w_hr.data ? r : 0);
    h_hat_ = x_hat_ + (layer.gate_norm ? 4 * h : 0);
    moments_ = h_hat_ + (layer.gate_norm ? 4 * h : 0);
    width_ = moments_ + (layer.gate_norm ? kBlock : 0);
  }

  Index width() const { return width_; }

  Record at(Index time, Index b) const {
    if (!data_) return {};
    float* p = data_ + (time * batch_ + b) * width_;
    return {p, p + c_in_, p + h_in_, p + projected_, p + x_hat_, p + h_hat_, p + moments_};
  }

 private:
  float* data_;
  Index batch_, c_in_, h_in_, projected_, x_hat_, h_hat_, moments_, width_;
};

// A thread's part of the gate arithmetic: its units of every row, or, since layer norm needs whole
// rows, every unit of its rows.
struct CellShare {
  CellShare(const Layer& layer, const Member& member) {
    const bool whole_rows = layer.gate_norm;
    first_row = whole_rows ? member.rank : 0;
    row_step = whole_rows ? member.plan.team_size : 1;
    blocks = whole_rows ? Range{0, blocks_of(layer.units)} : member.of_team(blocks_of(layer.units));
    columns = columns_of(blocks, layer.units);
  }

  Index first_row, row_step;
  Range blocks, columns;
};

}  // namespace lstm
