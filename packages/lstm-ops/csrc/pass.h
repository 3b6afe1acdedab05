// What the forward and the backward pass share. In each step a thread owns some columns of h and
// some cells; the team meets wherever one thread reads what another has written.
#pragma once

#include "native/denormals.h"
#include "parameters.h"

namespace lstm {

// A thread's part of the gate arithmetic: its units of every row, or, since layer norm needs whole
// rows, every unit of its rows.
struct CellShare : Columns {
  CellShare(const Layer& layer, const Member& me)
      : Columns(layer.gate_norm ? Columns({0, blocks_of(layer.units)}, layer.units)
                                : me.columns(layer.units)),
        first_row(layer.gate_norm ? me.rank : 0),
        row_step(layer.gate_norm ? me.plan.team_size : 1) {}

  Index first_row, row_step;
};

class Pass {
 protected:
  // The forward pass multiplies by the weights' transposes.
  Pass(const Call& call, float* records, bool transposed)
      : call_(call),
        kind_(call.kind),
        layer_(call.layer),
        gates_{kind_.gates, layer_.tf_order ? kTensorFlowOrder : kInOrder},
        norm_(layer_.gate_norm),
        projects_(layer_.w_hr.data),
        apart_(kind_.products_apart || norm_),
        form_(layer_.bfloat16_products ? kBfloat16 : kFloat),
        records_(kind_, layer_, records),
        w_ih_(call, layer_.w_ih, gates_, layer_.units, layer_.inputs, transposed),
        w_hh_(call, layer_.w_hh, gates_, layer_.units, layer_.outputs, transposed),
        w_hr_(call, layer_.w_hr, kNoGates, layer_.outputs, layer_.units, transposed) {}

  Index gate_width() const { return gates_.count * padded(layer_.units); }

  Index panel_floats(Index chunk_rows) const {
    const Index deepest = std::max({layer_.inputs, layer_.outputs, gate_width(), chunk_rows});
    return std::max(kPanelFloats, kLeastStripRows * (deepest + kRowSpare));
  }

  void lay_out_parameters(const Plan& plan, Scratch& scratch, bool uses_w_ih) {
    const Team& longest = plan.teams.front();
    w_ih_.reserve(scratch, plan, uses_w_ih && longest.chunks.size() > 1);
    w_hh_.reserve(scratch, plan, longest.steps.size() > 1);
    w_hr_.reserve(scratch, plan, longest.steps.size() > 1);
    vectors_ = VectorSet(scratch, kind_, layer_);
  }

  // Calls move(a working row, the same row of the caller's array or null, columns) for this
  // thread's part of each state, or of each state's gradient.
  template <class Float, class Move>
  void each_state(const Team& team, const Columns& outputs, const CellShare& cells,
                  const Rows& own_h, const Rows& own_c, Float* h, Float* c, Move move) const {
    for (Index j = 0; j < team.rows(); ++j) {
      move(own_h[j], h ? h + team.sequences[j] * layer_.outputs : nullptr, outputs);
    }
    if (kind_.states == 1) return;
    for (Index j = cells.first_row; j < team.rows(); j += cells.row_step) {
      move(own_c[j], c ? c + team.sequences[j] * layer_.units : nullptr, cells);
    }
  }

  void apply_dropout(float* row, Index b, Range columns) const {
    if (!layer_.dropout) return;
    const float* mask = layer_.dropout + b * layer_.outputs;
    for (Index n = columns.begin; n < columns.end; ++n) row[n] *= mask[n];
  }

  const Call& call_;
  const CellKind& kind_;
  const Layer& layer_;
  const Gates gates_;
  const bool norm_, projects_;
  const bool apart_;  // whether the products with x and with h reach the cell apart, or summed
  const Form form_;   // of the products with activations on both sides
  const Records records_;
  Factor w_ih_, w_hh_, w_hr_;
  VectorSet vectors_;
};

// Calls a Direction's run(member) on every thread of a plan, or on one if fewer are granted.
template <class Direction, class Io>
void run_pass(const Call& call, const Io& io, Index chunk_rows) {
  for (const int threads : {call.threads, 1}) {
    bool granted = false;
    Plan plan(call.layer, call.kind.gates, threads, chunk_rows);
    const Direction pass(plan, call, io);
    native::run_on_threads(plan.threads(), [&](int thread, int count) {
      if (count < plan.threads()) return;
      const native::FlushDenormals flush;
      pass.run(Member(plan, thread));
      if (thread == 0) granted = true;
    });
    if (granted) return;
  }
}

}  // namespace lstm
