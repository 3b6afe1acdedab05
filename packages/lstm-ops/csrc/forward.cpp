// The forward pass: the time loop, for any cell.
#include <cmath>
#include <vector>

#include "pass.h"

namespace lstm {
namespace {

// Enough rows to hide the reading of w_ih, and few enough that z is still cached at its step.
constexpr Index kChunkRows = 144;

// One thread's. What its team does not read is kept apart from theirs, since a core's prefetcher
// runs on into a neighbour's columns and takes their cache lines away.
struct Buffers {
  Rows h, c, x, projected;
  Rows h_in[2];  // the team's, by the step's parity: one is written while the other is being read
  Rows z, z_h;   // the team's with layer norm
  Rows m;        // the team's with layer norm or projection
  float *panel, *spare;
};

class Forward : Pass {
 public:
  Forward(Plan& plan, const Call& call, const ForwardBuffers& io)
      : Pass(call, io.records, true),
        io_(io),
        buffers_(plan.threads()),
        scratch_([&](Scratch& scratch) { lay_out(plan, scratch); }),
        cell_(load_cell(gates_, layer_, vectors_)) {}

  void run(const Member& me) const {
    const Team& team = me.team;
    const Buffers& own = buffers_[me.thread];
    const CellShare cells(layer_, me);
    const Columns outputs = me.columns(layer_.outputs);

    for (const Factor* w : {&w_ih_, &w_hr_, &w_hh_}) w->pack(me, own.panel);
    zero_padding(layer_, io_.y, layer_.outputs, me.of_all(layer_.steps));
    zero_padding(layer_, io_.cells, layer_.units, me.of_all(layer_.steps));
    each_state(team, outputs, cells, own.h, own.c, io_.h0, io_.c0, load_state);
    zero(own.spare, {0, spare_floats()});

    for (const Chunk& chunk : team.chunks) {
      for (Index s = chunk.steps.begin; s < chunk.steps.end; ++s) {
        const Step& step = team.steps[s];
        offer_h(me, step, own.h_in[s % 2], outputs);
        me.wait_for_team();
        if (s == chunk.steps.begin) multiply_inputs(me, chunk);
        multiply_h(me, step, s % 2);
        if (norm_) me.wait_for_team();
        update_cells(me, step, cells);
        if (norm_ || projects_) me.wait_for_team();
        update_h(me, step, outputs);
      }
    }
    each_state(team, outputs, cells, own.h, own.c, io_.h, io_.c, store_state);
  }

 private:
  Index spare_floats() const { return padded(std::max(layer_.units, layer_.outputs)); }

  void lay_out(Plan& plan, Scratch& scratch) {
    lay_out_parameters(plan, scratch, true);
    for (int thread = 0; thread < plan.threads(); ++thread) {
      const Member me(plan, thread);
      const Index rows = me.team.rows(), chunk_rows = me.team.most_chunk_rows;
      const Range units = me.of_team(blocks_of(layer_.units));
      const Range gates = {gates_.count * units.begin, gates_.count * units.end};
      const Range outputs = me.of_team(blocks_of(layer_.outputs));
      Buffers& own = buffers_[thread];
      if (me.rank == 0) {
        for (Rows& h_in : own.h_in) h_in = {scratch, rows, layer_.outputs};
        if (norm_) own.z = {scratch, chunk_rows, gate_width()};
        if (norm_) own.z_h = {scratch, rows, gate_width()};
        if (norm_ || projects_) own.m = {scratch, rows, layer_.units};
      } else {
        own = buffers_[thread - 1];
      }
      own.h = {scratch, rows, outputs};
      own.c = {scratch, rows, CellShare(layer_, me).blocks};
      own.x = {scratch, chunk_rows, layer_.inputs};
      if (projects_) own.projected = {scratch, rows, outputs};
      if (!norm_) own.z = {scratch, chunk_rows, gates};
      if (!norm_ && apart_) own.z_h = {scratch, rows, gates};
      if (!norm_ && !projects_) own.m = {scratch, rows, units};
      own.panel = scratch.take(panel_floats(chunk_rows));
      own.spare = scratch.take(spare_floats());
    }
  }

  // Applies resets and dropout to this thread's columns of h, and hands them to the team.
  void offer_h(const Member& me, const Step& step, const Rows& h_in, const Columns& outputs) const {
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *h = buffers_[me.thread].h[j], *in = h_in[j];
      if (is_reset(layer_, step.time, b)) zero(h, outputs.real);
      copy(in, h, outputs.whole);
      apply_dropout(in, b, outputs.real);
      if (io_.records && records_.keeps_h_in())
        copy(records_.at(step.time, b).h_in, in, outputs.whole);
    }
  }

  void multiply_inputs(const Member& me, const Chunk& chunk) const {
    const Buffers& own = buffers_[me.thread];
    me.team.each_row(chunk, [&](Index row, Index time, Index b) {
      gather(own.x[row], layer_.x, time, b, {0, layer_.inputs});
    });
    w_ih_.multiply(me, own.x, 0, chunk.rows, own.z, 0, false, false, own.panel);
  }

  // Odd steps walk the weights backwards, starting with the part that is still in the cache.
  void multiply_h(const Member& me, const Step& step, int parity) const {
    const Buffers& own = buffers_[me.thread];
    w_hh_.multiply(me, own.h_in[parity], 0, step.rows, apart_ ? own.z_h : own.z,
                   apart_ ? 0 : step.first_row, !apart_, parity, own.panel);
  }

  void update_cells(const Member& me, const Step& step, const CellShare& cells) const {
    const Buffers& own = buffers_[me.thread];
    float* keep = layer_.keep_c.data ? own.spare : nullptr;
    for (Index j = cells.first_row; j < step.rows; j += cells.row_step) {
      const Index b = me.team.sequences[j];
      if (is_reset(layer_, step.time, b)) zero(own.c[j], cells.real);
      if (keep) gather(keep, layer_.keep_c, step.time, b, cells.real);
      kind_.forward(cell_,
                    {cells.blocks, own.z[step.first_row + j], apart_ ? own.z_h[j] : nullptr,
                     own.h[j], keep, own.c[j], own.m[j]},
                    records_.at(step.time, b));
      if (io_.cells) {
        copy(io_.cells + (step.time * layer_.batch + b) * layer_.units, own.c[j], cells.real);
      }
    }
  }

  // Projection and zoneout, and the output.
  void update_h(const Member& me, const Step& step, const Columns& outputs) const {
    const Buffers& own = buffers_[me.thread];
    const Range columns = outputs.real;
    const Rows& fresh = projects_ ? own.projected : own.m;
    if (projects_) w_hr_.multiply(me, own.m, 0, step.rows, fresh, 0, false, false, own.panel);
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *h = own.h[j], *next = fresh[j];
      if (projects_ && io_.records) copy(records_.at(step.time, b).projected, next, outputs.whole);
      if (const float clip = layer_.proj_clip; projects_ && std::isfinite(clip)) {
        for (Index n = columns.begin; n < columns.end; ++n)
          next[n] = std::clamp(next[n], -clip, clip);
      }
      if (layer_.keep_h.data) {
        const float* keep = row_of(layer_.keep_h, step.time, b, columns, own.spare);
        for (Index n = columns.begin; n < columns.end; ++n) {
          h[n] = keep[n] * h[n] + (1 - keep[n]) * next[n];
        }
      } else {
        copy(h, next, columns);
      }
      copy(io_.y + (step.time * layer_.batch + b) * layer_.outputs, h, columns);
    }
  }

  const ForwardBuffers& io_;
  std::vector<Buffers> buffers_;
  const Scratch scratch_;  // fills the members above
  const Cell cell_;
};

}  // namespace

Index record_width(const Call& call) { return Records(call.kind, call.layer, nullptr).width(); }

void forward(const Call& call, const ForwardBuffers& io) {
  const Layer& layer = call.layer;
  native::prefer_huge_pages(io.y, layer.steps * layer.batch * layer.outputs);
  native::prefer_huge_pages(io.records, layer.steps * layer.batch * record_width(call));
  run_pass<Forward>(call, io, kChunkRows);
}

}  // namespace lstm
