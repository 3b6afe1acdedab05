// The backward pass: the forward steps in reverse, with the same owners. Only the product with w_hh
// is done step by step. The rest wait for the end of a chunk, so dz never exists for all of time.
// Every sum is taken in an order fixed by the plan.
#include <cmath>
#include <vector>

#include "lstm.h"
#include "parameters.h"
#include "plan.h"
#include "rows.h"
#include "scratch.h"

namespace lstm {
namespace {

// A chunk's rows are the depth of the weight gradients' products, each a pass over the gradient.
// A gradient too large for the cache repays fewer passes.
constexpr Index kChunkRows = 320, kLargeChunkRows = 500, kLargeUnits = 512;
constexpr Index kStripBlocks = 6;  // 96 rows of a weight gradient at a time

enum { kInput, kRecurrent, kProjection, kWeights };

// One thread's, as in the forward pass.
struct Buffers {
  Rows dh, dc, dh_in, dx, strip;
  Rows dz_x, dz_h, d_fresh, m;  // the team's, for a whole chunk
  Rows dm;                      // the team's with layer norm
  float* dw[kWeights];          // the team's; the first team writes to the caller's arrays
  VectorSet chunk_sums, sums;   // two levels, so that rounding grows slowly with T
  float *packed_rows, *panel, *spare;
};

class Backward {
 public:
  Backward(Plan& plan, const Layer& layer, const Kernels& kernels, const BackwardBuffers& io)
      : layer_(layer),
        kernels_(kernels),
        io_(io),
        records_(layer, io.records),
        dw_floats_{4 * layer.units * layer.inputs, 4 * layer.units * layer.outputs,
                   layer.outputs * layer.units},
        w_ih_(layer.w_ih, layer.units, layer.inputs, gate_order(layer), false),
        w_hh_(layer.w_hh, layer.units, layer.outputs, gate_order(layer), false),
        w_hr_(layer.w_hr, layer.outputs, layer.units, nullptr, false),
        buffers_(plan.threads()),
        scratch_([&](Scratch& scratch) { lay_out(plan, scratch); }),
        cell_(load_cell(layer, vectors_)) {}

  void run(const Member& me) const {
    const Team& team = me.team;
    const Buffers& own = buffers_[me.thread];
    const CellShare cells(layer_, me);
    const Range h_blocks = me.of_team(blocks_of(layer_.outputs));

    for (const Factor* w : {&w_ih_, &w_hr_, &w_hh_}) w->pack(kernels_, me);
    zero_padding(layer_, io_.dx, layer_.inputs, me.of_all(layer_.steps));
    for (Index j = 0; j < team.rows(); ++j) {
      load_state(own.dh[j], io_.dh, team.sequences[j], layer_.outputs, h_blocks);
    }
    for (Index j = cells.first_row; j < team.rows(); j += cells.row_step) {
      load_state(own.dc[j], io_.dc, team.sequences[j], layer_.units, cells.blocks);
    }
    zero(own.sums.data, {0, own.sums.size});
    zero(own.spare, {0, spare_floats()});
    for (int w = 0; w < kWeights && team.chunks.empty(); ++w) {
      if (own.dw[w]) zero(own.dw[w], me.of_team(dw_floats_[w]));
    }

    for (auto chunk = team.chunks.rbegin(); chunk != team.chunks.rend(); ++chunk) {
      zero(own.chunk_sums.data, {0, own.sums.size});
      for (Index s = chunk->steps.end; s-- > chunk->steps.begin;) {
        const Step& step = team.steps[s];
        through_output(me, step, h_blocks);
        if (layer_.w_hr.data) me.wait_for_team(), through_projection(me, step);
        if (layer_.gate_norm) me.wait_for_team();
        through_cells(me, step, cells);
        me.wait_for_team();
        through_recurrence(me, step, h_blocks, s % 2);
      }
      add(own.sums.data, own.chunk_sums.data, {0, own.sums.size});
      if (io_.dx) input_gradient(me, *chunk);
      weight_gradients(me, *chunk, chunk != team.chunks.rbegin());
      me.wait_for_team();
    }

    for (Index j = 0; j < team.rows(); ++j) {
      copy(io_.dh0 + team.sequences[j] * layer_.outputs, own.dh[j],
           columns_of(h_blocks, layer_.outputs));
    }
    for (Index j = cells.first_row; j < team.rows(); j += cells.row_step) {
      copy(io_.dc0 + team.sequences[j] * layer_.units, own.dc[j], cells.columns);
    }
    me.wait_for_all();
    for (int t = me.plan.team_size; t < me.plan.threads(); t += me.plan.team_size) {
      for (int w = 0; w < kWeights; ++w) {
        if (buffers_[0].dw[w]) add(buffers_[0].dw[w], buffers_[t].dw[w], me.of_all(dw_floats_[w]));
      }
    }
    if (me.thread == 0) store_vector_gradients();
  }

 private:
  Index widest() const { return std::max({layer_.inputs, layer_.units, layer_.outputs}); }
  Index spare_floats() const { return padded(widest()); }

  void lay_out(Plan& plan, Scratch& scratch) {
    const Team& longest = plan.teams.front();
    w_ih_.reserve(scratch, plan, io_.dx && longest.chunks.size() > 1);
    w_hh_.reserve(scratch, plan, longest.steps.size() > 1);
    w_hr_.reserve(scratch, plan, longest.steps.size() > 1);
    vectors_ = VectorSet(scratch, layer_);
    const bool norm = layer_.gate_norm, projects = layer_.w_hr.data;
    const Index gate_width = 4 * padded(layer_.units);
    float* const wanted[] = {io_.dw_ih, io_.dw_hh, io_.dw_hr};
    for (int thread = 0; thread < plan.threads(); ++thread) {
      const Member me(plan, thread);
      const Index rows = me.team.rows(), chunk_rows = me.team.most_chunk_rows;
      Buffers& own = buffers_[thread];
      if (me.rank == 0) {
        own.dz_x = {scratch, chunk_rows, gate_width};
        own.dz_h = norm ? Rows(scratch, chunk_rows, gate_width) : own.dz_x;
        if (norm) own.dm = {scratch, rows, layer_.units};
        if (projects) own.d_fresh = {scratch, chunk_rows, layer_.outputs};
        if (projects) own.m = {scratch, chunk_rows, layer_.units};
        for (int w = 0; w < kWeights; ++w) {
          own.dw[w] = thread > 0 && wanted[w] ? scratch.take(dw_floats_[w]) : wanted[w];
        }
      } else {
        own = buffers_[thread - 1];
      }
      own.dh = {scratch, rows, me.of_team(blocks_of(layer_.outputs))};
      own.dh_in = {scratch, rows, me.of_team(blocks_of(layer_.outputs))};
      own.dc = {scratch, rows, CellShare(layer_, me).blocks};
      if (!norm) own.dm = {scratch, rows, me.of_team(blocks_of(layer_.units))};
      if (io_.dx) own.dx = {scratch, chunk_rows, me.of_team(blocks_of(layer_.inputs))};
      own.strip = {scratch, kStripBlocks * kBlock, chunk_rows};
      own.chunk_sums = {scratch, layer_};
      own.sums = {scratch, layer_};
      own.packed_rows = scratch.take((chunk_rows | 1) * padded(widest()));
      own.panel = scratch.take(kPanelFloats);
      own.spare = scratch.take(spare_floats());
    }
  }

  // Splits the gradient of h between the old h, which zoneout kept, and the fresh one.
  void through_output(const Member& me, const Step& step, Range blocks) const {
    const Buffers& own = buffers_[me.thread];
    float* spare = buffers_[me.thread].spare;
    const Range columns = columns_of(blocks, layer_.outputs);
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float* dh = own.dh[j];
      float* fresh = layer_.w_hr.data ? own.d_fresh[step.first_row + j] : own.dm[j];
      if (io_.dy.data) add(dh, row_of(io_.dy, step.time, b, columns, spare), columns);
      copy(fresh, dh, {blocks.begin * kBlock, blocks.end * kBlock});  // the padding is zero
      if (layer_.keep_h.data) {
        const float* keep = row_of(layer_.keep_h, step.time, b, columns, spare);
        for (Index n = columns.begin; n < columns.end; ++n)
          fresh[n] *= 1 - keep[n], dh[n] *= keep[n];
      }
      if (layer_.w_hr.data && std::isfinite(layer_.proj_clip)) {
        const float* projected = records_.at(step.time, b).projected;
        for (Index n = columns.begin; n < columns.end; ++n) {
          fresh[n] = std::abs(projected[n]) <= layer_.proj_clip ? fresh[n] : 0;
        }
      }
    }
  }

  // This thread's columns of c = a[first_row:] @ w. Returns those columns.
  Range multiply(const Member& me, const Factor& w, const Rows& a, Index first_row, Index rows,
                 const Rows& c, Index width, bool descending) const {
    const Range blocks = me.of_team(blocks_of(width));
    kernels_.multiply(w.seen_by(me), {a[first_row], a.stride, rows, blocks, c[0], c.stride,
                                      padded(width), false, descending, buffers_[me.thread].panel});
    return columns_of(blocks, width);
  }

  void through_projection(const Member& me, const Step& step) const {
    const Buffers& own = buffers_[me.thread];
    multiply(me, w_hr_, own.d_fresh, step.first_row, step.rows, own.dm, layer_.units, false);
  }

  void through_cells(const Member& me, const Step& step, const CellShare& cells) const {
    const Buffers& own = buffers_[me.thread];
    float* keep = layer_.keep_c.data ? own.spare : nullptr;
    for (Index j = cells.first_row; j < step.rows; j += cells.row_step) {
      const Index b = me.team.sequences[j], row = step.first_row + j;
      float* dc = own.dc[j];
      if (io_.dcells.data) {
        add(dc, row_of(io_.dcells, step.time, b, cells.columns, own.spare), cells.columns);
      }
      if (keep) gather(keep, layer_.keep_c, step.time, b, cells.columns);
      kernels_.cell_backward(cell_,
                             {cells.blocks, own.dm[j], keep, dc, own.dz_x[row], own.dz_h[row],
                              layer_.w_hr.data ? own.m[row] : nullptr},
                             records_.at(step.time, b), own.chunk_sums.vectors);
      if (is_reset(layer_, step.time, b)) zero(dc, cells.columns);
    }
  }

  void through_recurrence(const Member& me, const Step& step, Range blocks, bool descending) const {
    const Buffers& own = buffers_[me.thread];
    multiply(me, w_hh_, own.dz_h, step.first_row, step.rows, own.dh_in, layer_.outputs, descending);
    const Range columns = columns_of(blocks, layer_.outputs);
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *dh = own.dh[j], *d_in = own.dh_in[j];
      if (layer_.dropout) {
        const float* mask = layer_.dropout + b * layer_.outputs;
        for (Index n = columns.begin; n < columns.end; ++n) d_in[n] *= mask[n];
      }
      if (is_reset(layer_, step.time, b)) {
        zero(dh, columns);
      } else if (layer_.keep_h.data) {
        add(dh, d_in, columns);
      } else {
        copy(dh, d_in, columns);
      }
    }
  }

  void input_gradient(const Member& me, const Chunk& chunk) const {
    const Buffers& own = buffers_[me.thread];
    const Range columns =
        multiply(me, w_ih_, own.dz_x, 0, chunk.rows, own.dx, layer_.inputs, false);
    me.team.each_row(chunk, [&](Index row, Index time, Index b) {
      copy(io_.dx + (time * layer_.batch + b) * layer_.inputs, own.dx[row], columns);
    });
  }

  void weight_gradients(const Member& me, const Chunk& chunk, bool accumulate) const {
    const Buffers& own = buffers_[me.thread];
    const int* order = gate_order(layer_);
    float* spare = buffers_[me.thread].spare;
    if (float* dw = own.dw[kInput]) {
      const Operand x = pack_rows(me, chunk, layer_.inputs, [&](Index, Index time, Index b) {
        return row_of(layer_.x, time, b, {0, layer_.inputs}, spare);
      });
      outer_products(me, own.dz_x, x, dw, layer_.units, layer_.inputs, order, accumulate);
    }
    if (float* dw = own.dw[kRecurrent]) {
      const Operand h = pack_rows(me, chunk, layer_.outputs, [&](Index, Index time, Index b) {
        return records_.at(time, b).h_in;
      });
      outer_products(me, own.dz_h, h, dw, layer_.units, layer_.outputs, order, accumulate);
    }
    if (float* dw = own.dw[kProjection]) {
      const Operand m =
          pack_rows(me, chunk, layer_.units, [&](Index row, Index, Index) { return own.m[row]; });
      outer_products(me, own.d_fresh, m, dw, layer_.outputs, layer_.units, nullptr, accumulate);
    }
  }

  // The chunk's rows, as source(row, time, b) gives them, packed as the right side of a product.
  template <class Source>
  Operand pack_rows(const Member& me, const Chunk& chunk, Index width, Source source) const {
    float* packed = buffers_[me.thread].packed_rows;
    const Index block_stride = (chunk.rows | 1) * kBlock, rest = width % kBlock;
    me.team.each_row(chunk, [&](Index row, Index time, Index b) {
      const float* from = source(row, time, b);
      float* to = packed + row * kBlock;
      for (Index n = 0; n < width / kBlock; ++n, from += kBlock, to += block_stride) {
        copy(to, from, {0, kBlock});
      }
      if (rest) zero(to, {0, kBlock}), copy(to, from, {0, rest});
    });
    return {{}, false, chunk.rows, packed, block_stride};
  }

  // dw[gates * rows, width] (+)= d.T @ values, for this thread's rows of each gate.
  void outer_products(const Member& me, const Rows& d, const Operand& values, float* dw, Index rows,
                      Index width, const int* order, bool accumulate) const {
    const Buffers& own = buffers_[me.thread];
    const Range blocks = me.of_team(blocks_of(rows));
    const int gates = order ? 4 : 1;
    for (Index begin = blocks.begin; begin < blocks.end; begin += kStripBlocks) {
      const Range strip = {begin, std::min(begin + kStripBlocks, blocks.end)};
      const Range units = columns_of(strip, rows);
      for (int gate = 0; gate < gates; ++gate) {
        for (Index block = strip.begin; block < strip.end; ++block) {
          kernels_.transpose(d[0] + (block * gates + gate) * kBlock, d.stride, values.depth,
                             own.strip[(block - strip.begin) * kBlock], own.strip.stride);
        }
        float* out = dw + ((order ? order[gate] : 0) * rows + units.begin) * width;
        kernels_.multiply(values, {own.strip[0],
                                   own.strip.stride,
                                   units.end - units.begin,
                                   {0, blocks_of(width)},
                                   out,
                                   width,
                                   width,
                                   accumulate,
                                   false,
                                   own.panel});
      }
    }
  }

  void store_vector_gradients() const {
    const VectorSet& total = buffers_[0].sums;
    for (std::size_t t = 1; t < buffers_.size(); ++t) {
      add(total.data, buffers_[t].sums.data, {0, total.size});
    }
    const CellVectors& v = total.vectors;
    const Index h = layer_.units;
    each_gate_run(layer_, [&](Index from, Index to, Index count, int) {
      if (io_.dbias) copy(io_.dbias + to, v.bias + from, {0, count});
      if (io_.dgate_norm) {
        copy(io_.dgate_norm + to, v.gain_x + from, {0, count});
        copy(io_.dgate_norm + 4 * h + to, v.gain_h + from, {0, count});
      }
    });
    if (io_.dpeephole) {
      copy(io_.dpeephole, v.peep_i, {0, h});
      copy(io_.dpeephole + h, v.peep_f, {0, h});
      copy(io_.dpeephole + 2 * h, v.peep_o, {0, h});
    }
    if (io_.dcell_norm) {
      copy(io_.dcell_norm, v.gain_c, {0, h});
      copy(io_.dcell_norm + h, v.shift_c, {0, h});
    }
  }

  const Layer& layer_;
  const Kernels& kernels_;
  const BackwardBuffers& io_;
  const Records records_;
  const Index dw_floats_[kWeights];
  Factor w_ih_, w_hh_, w_hr_;
  VectorSet vectors_;
  std::vector<Buffers> buffers_;
  const Scratch scratch_;  // fills the members above
  const Cell cell_;
};

}  // namespace

void backward(const Kernels& kernels, int threads, const Layer& layer, const BackwardBuffers& io) {
  prefer_huge_pages(io.dx, layer.steps * layer.batch * layer.inputs);
  prefer_huge_pages(io.dw_ih, 4 * layer.units * layer.inputs);
  prefer_huge_pages(io.dw_hh, 4 * layer.units * layer.outputs);
  const Index chunk_rows = layer.units > kLargeUnits ? kLargeChunkRows : kChunkRows;
  run_pass<Backward>(layer, threads, chunk_rows, kernels, io);
}

}  // namespace lstm
