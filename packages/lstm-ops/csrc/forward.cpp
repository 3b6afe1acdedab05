// The forward pass. In each step a thread owns some columns of h and some cells (see CellShare);
// the team meets wherever one thread reads what another has written.
#include <cmath>
#include <vector>

#include "lstm.h"
#include "parameters.h"
#include "plan.h"
#include "rows.h"
#include "scratch.h"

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

class Forward {
 public:
  Forward(Plan& plan, const Layer& layer, const Kernels& kernels, const ForwardBuffers& io)
      : layer_(layer),
        kernels_(kernels),
        io_(io),
        records_(layer, io.records),
        w_ih_(layer.w_ih, layer.units, layer.inputs, gate_order(layer), true),
        w_hh_(layer.w_hh, layer.units, layer.outputs, gate_order(layer), true),
        w_hr_(layer.w_hr, layer.outputs, layer.units, nullptr, true),
        buffers_(plan.threads()),
        scratch_([&](Scratch& scratch) { lay_out(plan, scratch); }),
        cell_(load_cell(layer, vectors_)) {}

  void run(const Member& me) const {
    const Team& team = me.team;
    const Buffers& own = buffers_[me.thread];
    const CellShare cells(layer_, me);
    const Range h_blocks = me.of_team(blocks_of(layer_.outputs));

    for (const Factor* w : {&w_ih_, &w_hr_, &w_hh_}) w->pack(kernels_, me);
    zero_padding(layer_, io_.y, layer_.outputs, me.of_all(layer_.steps));
    zero_padding(layer_, io_.cells, layer_.units, me.of_all(layer_.steps));
    for (Index j = 0; j < team.rows(); ++j) {
      load_state(own.h[j], io_.h0, team.sequences[j], layer_.outputs, h_blocks);
    }
    for (Index j = cells.first_row; j < team.rows(); j += cells.row_step) {
      load_state(own.c[j], io_.c0, team.sequences[j], layer_.units, cells.blocks);
    }
    zero(buffers_[me.thread].spare, {0, spare_floats()});

    for (const Chunk& chunk : team.chunks) {
      for (Index s = chunk.steps.begin; s < chunk.steps.end; ++s) {
        const Step& step = team.steps[s];
        offer_h(me, step, own.h_in[s % 2], h_blocks);
        me.wait_for_team();
        if (s == chunk.steps.begin) multiply_inputs(me, chunk);
        multiply_h(me, step, s % 2);
        if (layer_.gate_norm) me.wait_for_team();
        update_cells(me, step, cells);
        if (layer_.gate_norm || layer_.w_hr.data) me.wait_for_team();
        update_h(me, step, h_blocks);
      }
    }

    for (Index j = 0; j < team.rows(); ++j) {
      copy(io_.h + team.sequences[j] * layer_.outputs, own.h[j],
           columns_of(h_blocks, layer_.outputs));
    }
    for (Index j = cells.first_row; j < team.rows(); j += cells.row_step) {
      copy(io_.c + team.sequences[j] * layer_.units, own.c[j], cells.columns);
    }
  }

 private:
  Index gate_width() const { return 4 * padded(layer_.units); }
  Index spare_floats() const { return padded(std::max(layer_.units, layer_.outputs)); }

  void lay_out(Plan& plan, Scratch& scratch) {
    const Team& longest = plan.teams.front();
    w_ih_.reserve(scratch, plan, longest.chunks.size() > 1);
    w_hh_.reserve(scratch, plan, longest.steps.size() > 1);
    w_hr_.reserve(scratch, plan, longest.steps.size() > 1);
    vectors_ = VectorSet(scratch, layer_);
    const bool norm = layer_.gate_norm, projects = layer_.w_hr.data;
    for (int thread = 0; thread < plan.threads(); ++thread) {
      const Member me(plan, thread);
      const Index rows = me.team.rows(), chunk_rows = me.team.most_chunk_rows;
      const Range units = me.of_team(blocks_of(layer_.units));
      const Range outputs = me.of_team(blocks_of(layer_.outputs));
      Buffers& own = buffers_[thread];
      if (me.rank == 0) {
        for (Rows& h_in : own.h_in) h_in = {scratch, rows, layer_.outputs};
        if (norm) own.z = {scratch, chunk_rows, gate_width()};
        if (norm) own.z_h = {scratch, rows, gate_width()};
        if (norm || projects) own.m = {scratch, rows, layer_.units};
      } else {
        own = buffers_[thread - 1];
      }
      own.h = {scratch, rows, outputs};
      own.c = {scratch, rows, CellShare(layer_, me).blocks};
      own.x = {scratch, chunk_rows, layer_.inputs};
      if (projects) own.projected = {scratch, rows, outputs};
      if (!norm) own.z = {scratch, chunk_rows, Range{4 * units.begin, 4 * units.end}};
      if (!norm && !projects) own.m = {scratch, rows, units};
      own.panel = scratch.take(kPanelFloats);
      own.spare = scratch.take(spare_floats());
    }
  }

  // Applies resets and dropout to this thread's columns of h, and hands them to the team.
  void offer_h(const Member& me, const Step& step, const Rows& h_in, Range blocks) const {
    const Range columns = columns_of(blocks, layer_.outputs);
    const Range whole = {blocks.begin * kBlock, blocks.end * kBlock};
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *h = buffers_[me.thread].h[j], *in = h_in[j];
      if (is_reset(layer_, step.time, b)) zero(h, columns);
      copy(in, h, whole);
      if (layer_.dropout) {
        const float* mask = layer_.dropout + b * layer_.outputs;
        for (Index n = columns.begin; n < columns.end; ++n) in[n] *= mask[n];
      }
      if (io_.records) copy(records_.at(step.time, b).h_in, in, whole);
    }
  }

  // c[first_row:] (+)= a @ w.T for this thread's units, all four gates.
  void multiply_gates(const Member& me, const Factor& w, const Rows& a, Index rows, const Rows& c,
                      Index first_row, bool accumulate, bool descending) const {
    const Range units = me.of_team(cell_.blocks);
    kernels_.multiply(w.seen_by(me), {a[0],
                                      a.stride,
                                      rows,
                                      {4 * units.begin, 4 * units.end},
                                      c[first_row],
                                      c.stride,
                                      gate_width(),
                                      accumulate,
                                      descending,
                                      buffers_[me.thread].panel});
  }

  void multiply_inputs(const Member& me, const Chunk& chunk) const {
    const Rows& x = buffers_[me.thread].x;
    me.team.each_row(chunk, [&](Index row, Index time, Index b) {
      gather(x[row], layer_.x, time, b, {0, layer_.inputs});
    });
    multiply_gates(me, w_ih_, x, chunk.rows, buffers_[me.thread].z, 0, false, false);
  }

  // Odd steps walk the weights backwards, starting with the part that is still in the cache.
  void multiply_h(const Member& me, const Step& step, int parity) const {
    const Buffers& own = buffers_[me.thread];
    const bool apart = layer_.gate_norm;
    multiply_gates(me, w_hh_, own.h_in[parity], step.rows, apart ? own.z_h : own.z,
                   apart ? 0 : step.first_row, !apart, parity);
  }

  void update_cells(const Member& me, const Step& step, const CellShare& cells) const {
    const Buffers& own = buffers_[me.thread];
    float* keep = layer_.keep_c.data ? buffers_[me.thread].spare : nullptr;
    for (Index j = cells.first_row; j < step.rows; j += cells.row_step) {
      const Index b = me.team.sequences[j];
      if (is_reset(layer_, step.time, b)) zero(own.c[j], cells.columns);
      if (keep) gather(keep, layer_.keep_c, step.time, b, cells.columns);
      kernels_.cell_forward(cell_,
                            {cells.blocks, own.z[step.first_row + j],
                             layer_.gate_norm ? own.z_h[j] : nullptr, keep, own.c[j], own.m[j]},
                            records_.at(step.time, b));
      if (io_.cells) {
        copy(io_.cells + (step.time * layer_.batch + b) * layer_.units, own.c[j], cells.columns);
      }
    }
  }

  // Projection and zoneout, and the output.
  void update_h(const Member& me, const Step& step, Range blocks) const {
    const Buffers& own = buffers_[me.thread];
    const Range columns = columns_of(blocks, layer_.outputs);
    const Rows& fresh = layer_.w_hr.data ? own.projected : own.m;
    if (layer_.w_hr.data) {
      kernels_.multiply(w_hr_.seen_by(me),
                        {own.m[0], own.m.stride, step.rows, blocks, fresh[0], fresh.stride,
                         padded(layer_.outputs), false, false, own.panel});
    }
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *h = own.h[j], *next = fresh[j];
      if (layer_.w_hr.data && io_.records) {
        copy(records_.at(step.time, b).projected, next,
             {blocks.begin * kBlock, blocks.end * kBlock});
      }
      if (const float clip = layer_.proj_clip; layer_.w_hr.data && std::isfinite(clip)) {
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

  const Layer& layer_;
  const Kernels& kernels_;
  const ForwardBuffers& io_;
  const Records records_;
  Factor w_ih_, w_hh_, w_hr_;
  VectorSet vectors_;
  std::vector<Buffers> buffers_;
  const Scratch scratch_;  // fills the members above
  const Cell cell_;
};

}  // namespace

Index record_width(const Layer& layer) { return Records(layer, nullptr).width(); }

void forward(const Kernels& kernels, int threads, const Layer& layer, const ForwardBuffers& io) {
  prefer_huge_pages(io.y, layer.steps * layer.batch * layer.outputs);
  prefer_huge_pages(io.records, layer.steps * layer.batch * record_width(layer));
  run_pass<Forward>(layer, threads, kChunkRows, kernels, io);
}

}  // namespace lstm
