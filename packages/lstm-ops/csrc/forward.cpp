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
constexpr Index kChunkRows = 96;

struct TeamBuffers {
  Rows h, c;
  Rows h_in[2];  // by the step's parity: one is written while the other is still being read
  Rows z, z_h, m, projected;
};

struct ThreadBuffers {
  Rows x;
  float *panel, *spare;
};

class Forward {
 public:
  Forward(const Plan& plan, const Layer& layer, const Kernels& kernels, const ForwardBuffers& io)
      : layer_(layer),
        kernels_(kernels),
        io_(io),
        records_(layer, io.records),
        w_ih_(layer.w_ih, layer.units, layer.inputs, gate_order(layer), true),
        w_hh_(layer.w_hh, layer.units, layer.outputs, gate_order(layer), true),
        w_hr_(layer.w_hr, layer.outputs, layer.units, nullptr, true),
        teams_(plan.teams.size()),
        threads_(plan.threads()),
        scratch_([&](Scratch& scratch) { lay_out(plan, scratch); }),
        cell_(load_cell(layer, vectors_)) {}

  void run(const Member& me) const {
    const Team& team = me.team;
    const TeamBuffers& shared = teams_[me.team_number];
    const CellShare cells(layer_, me);
    const Range h_blocks = me.of_team(blocks_of(layer_.outputs));

    for (const Factor* w : {&w_ih_, &w_hr_, &w_hh_}) w->pack(kernels_, me);
    zero_padding(layer_, io_.y, layer_.outputs, me.of_all(layer_.steps));
    zero_padding(layer_, io_.cells, layer_.units, me.of_all(layer_.steps));
    for (Index j = 0; j < team.rows(); ++j) {
      load_state(shared.h[j], io_.h0, team.sequences[j], layer_.outputs, h_blocks);
    }
    for (Index j = cells.first_row; j < team.rows(); j += cells.row_step) {
      load_state(shared.c[j], io_.c0, team.sequences[j], layer_.units, cells.blocks);
    }
    zero(threads_[me.thread].spare, {0, spare_floats()});

    for (const Chunk& chunk : team.chunks) {
      for (Index s = chunk.steps.begin; s < chunk.steps.end; ++s) {
        const Step& step = team.steps[s];
        offer_h(me, step, shared.h_in[s % 2], h_blocks);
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
      copy(io_.h + team.sequences[j] * layer_.outputs, shared.h[j],
           columns_of(h_blocks, layer_.outputs));
    }
    for (Index j = cells.first_row; j < team.rows(); j += cells.row_step) {
      copy(io_.c + team.sequences[j] * layer_.units, shared.c[j], cells.columns);
    }
  }

 private:
  Index gate_width() const { return 4 * padded(layer_.units); }
  Index spare_floats() const { return padded(std::max(layer_.units, layer_.outputs)); }

  void lay_out(const Plan& plan, Scratch& scratch) {
    const Team& longest = plan.teams.front();
    w_ih_.reserve(scratch, plan, longest.chunks.size() > 1);
    w_hh_.reserve(scratch, plan, longest.steps.size() > 1);
    w_hr_.reserve(scratch, plan, longest.steps.size() > 1);
    vectors_ = VectorSet(scratch, layer_);
    for (std::size_t t = 0; t < teams_.size(); ++t) {
      const Index rows = plan.teams[t].rows(), chunk_rows = plan.teams[t].most_chunk_rows;
      teams_[t] = {{scratch, rows, layer_.outputs},
                   {scratch, rows, layer_.units},
                   {{scratch, rows, layer_.outputs}, {scratch, rows, layer_.outputs}},
                   {scratch, chunk_rows, gate_width()},
                   {scratch, layer_.gate_norm ? rows : 0, gate_width()},
                   {scratch, rows, layer_.units},
                   {scratch, layer_.w_hr.data ? rows : 0, layer_.outputs}};
      for (int rank = 0; rank < plan.team_size; ++rank) {
        threads_[t * plan.team_size + rank] = {{scratch, chunk_rows, layer_.inputs},
                                               scratch.take(kPanelFloats),
                                               scratch.take(spare_floats())};
      }
    }
  }

  // Applies resets and dropout to this thread's columns of h, and hands them to the team.
  void offer_h(const Member& me, const Step& step, const Rows& h_in, Range blocks) const {
    const Range columns = columns_of(blocks, layer_.outputs);
    const Range whole = {blocks.begin * kBlock, blocks.end * kBlock};
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *h = teams_[me.team_number].h[j], *in = h_in[j];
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
    kernels_.multiply(w.seen_by(me), {a.data,
                          a.stride,
                          rows,
                          {4 * units.begin, 4 * units.end},
                          c[first_row],
                          c.stride,
                          gate_width(),
                          accumulate,
                          descending,
                          threads_[me.thread].panel});
  }

  void multiply_inputs(const Member& me, const Chunk& chunk) const {
    const Rows& x = threads_[me.thread].x;
    me.team.each_row(chunk, [&](Index row, Index time, Index b) {
      gather(x[row], layer_.x, time, b, {0, layer_.inputs});
    });
    multiply_gates(me, w_ih_, x, chunk.rows, teams_[me.team_number].z, 0, false, false);
  }

  // Odd steps walk the weights backwards, starting with the part that is still in the cache.
  void multiply_h(const Member& me, const Step& step, int parity) const {
    const TeamBuffers& shared = teams_[me.team_number];
    const bool apart = layer_.gate_norm;
    multiply_gates(me, w_hh_, shared.h_in[parity], step.rows, apart ? shared.z_h : shared.z,
                   apart ? 0 : step.first_row, !apart, parity);
  }

  void update_cells(const Member& me, const Step& step, const CellShare& cells) const {
    const TeamBuffers& shared = teams_[me.team_number];
    float* keep = layer_.keep_c.data ? threads_[me.thread].spare : nullptr;
    for (Index j = cells.first_row; j < step.rows; j += cells.row_step) {
      const Index b = me.team.sequences[j];
      if (is_reset(layer_, step.time, b)) zero(shared.c[j], cells.columns);
      if (keep) gather(keep, layer_.keep_c, step.time, b, cells.columns);
      kernels_.cell_forward(cell_,
                            {cells.blocks, shared.z[step.first_row + j], shared.z_h[j], keep,
                             shared.c[j], shared.m[j]},
                            records_.at(step.time, b));
      if (io_.cells) {
        copy(io_.cells + (step.time * layer_.batch + b) * layer_.units, shared.c[j], cells.columns);
      }
    }
  }

  // Projection and zoneout, and the output.
  void update_h(const Member& me, const Step& step, Range blocks) const {
    const TeamBuffers& shared = teams_[me.team_number];
    const ThreadBuffers& mine = threads_[me.thread];
    const Range columns = columns_of(blocks, layer_.outputs);
    const Rows& fresh = layer_.w_hr.data ? shared.projected : shared.m;
    if (layer_.w_hr.data) {
      kernels_.multiply(w_hr_.seen_by(me), {shared.m.data, shared.m.stride, step.rows, blocks, fresh.data,
                                fresh.stride, padded(layer_.outputs), false, false, mine.panel});
    }
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *h = shared.h[j], *next = fresh[j];
      if (layer_.w_hr.data && io_.records) {
        copy(records_.at(step.time, b).projected, next,
             {blocks.begin * kBlock, blocks.end * kBlock});
      }
      if (const float clip = layer_.proj_clip; layer_.w_hr.data && std::isfinite(clip)) {
        for (Index n = columns.begin; n < columns.end; ++n)
          next[n] = std::clamp(next[n], -clip, clip);
      }
      if (layer_.keep_h.data) {
        const float* keep = row_of(layer_.keep_h, step.time, b, columns, mine.spare);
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
  std::vector<TeamBuffers> teams_;
  std::vector<ThreadBuffers> threads_;
  const Scratch scratch_;  // fills the members above
  const Cell cell_;
};

}  // namespace

Index record_width(const Layer& layer) { return Records(layer, nullptr).width(); }

void forward(const Kernels& kernels, int threads, const Layer& layer, const ForwardBuffers& io) {
  run_pass<Forward>(layer, threads, kChunkRows, kernels, io);
}

}  // namespace lstm
