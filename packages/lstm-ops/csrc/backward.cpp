// The backward pass: the forward steps in reverse, with the same owners. Only the product with w_hh
// is done step by step. The rest wait for the end of a chunk, so dz never exists for all of time.
// Every sum is taken in an order fixed by the plan.
#include <cmath>
#include <vector>

#include "pass.h"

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

class Backward : Pass {
 public:
  Backward(Plan& plan, const Call& call, const BackwardBuffers& io)
      : Pass(call, io.records, false),
        io_(io),
        dw_floats_{gates_.count * layer_.units * layer_.inputs,
                   gates_.count * layer_.units * layer_.outputs, layer_.outputs * layer_.units},
        buffers_(plan.threads()),
        scratch_([&](Scratch& scratch) { lay_out(plan, scratch); }),
        cell_(load_cell(gates_, layer_, vectors_)) {}

  void run(const Member& me) const {
    const Team& team = me.team;
    const Buffers& own = buffers_[me.thread];
    const CellShare cells(layer_, me);
    const Columns outputs = me.columns(layer_.outputs);

    for (const Factor* w : {&w_ih_, &w_hr_, &w_hh_}) w->pack(me, own.panel);
    zero_padding(layer_, io_.dx, layer_.inputs, me.of_all(layer_.steps));
    each_state(team, outputs, cells, own.dh, own.dc, io_.dh, io_.dc, load_state);
    zero(own.sums.data, {0, own.sums.size});
    zero(own.spare, {0, spare_floats()});
    for (int w = 0; w < kWeights && team.chunks.empty(); ++w) {
      if (own.dw[w]) zero(own.dw[w], me.of_team(dw_floats_[w]));
    }

    for (auto chunk = team.chunks.rbegin(); chunk != team.chunks.rend(); ++chunk) {
      zero(own.chunk_sums.data, {0, own.sums.size});
      for (Index s = chunk->steps.end; s-- > chunk->steps.begin;) {
        const Step& step = team.steps[s];
        through_output(me, step, outputs);
        if (projects_) me.wait_for_team(), through_projection(me, step);
        if (norm_) me.wait_for_team();
        through_cells(me, step, cells);
        me.wait_for_team();
        through_recurrence(me, step, outputs.real, s % 2);
      }
      add(own.sums.data, own.chunk_sums.data, {0, own.sums.size});
      if (io_.dx) input_gradient(me, *chunk);
      weight_gradients(me, *chunk, chunk != team.chunks.rbegin());
      me.wait_for_team();
    }

    each_state(team, outputs, cells, own.dh, own.dc, io_.dh0, io_.dc0, store_state);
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
    lay_out_parameters(plan, scratch, io_.dx);
    float* const wanted[] = {io_.dw_ih, io_.dw_hh, io_.dw_hr};
    for (int thread = 0; thread < plan.threads(); ++thread) {
      const Member me(plan, thread);
      const Index rows = me.team.rows(), chunk_rows = me.team.most_chunk_rows;
      Buffers& own = buffers_[thread];
      if (me.rank == 0) {
        own.dz_x = {scratch, chunk_rows, gate_width()};
        own.dz_h = apart_ ? Rows(scratch, chunk_rows, gate_width()) : own.dz_x;
        if (norm_) own.dm = {scratch, rows, layer_.units};
        if (projects_) own.d_fresh = {scratch, chunk_rows, layer_.outputs};
        if (projects_) own.m = {scratch, chunk_rows, layer_.units};
        for (int w = 0; w < kWeights; ++w) {
          own.dw[w] = thread > 0 && wanted[w] ? scratch.take(dw_floats_[w]) : wanted[w];
        }
      } else {
        own = buffers_[thread - 1];
      }
      own.dh = {scratch, rows, me.of_team(blocks_of(layer_.outputs))};
      own.dh_in = {scratch, rows, me.of_team(blocks_of(layer_.outputs))};
      own.dc = {scratch, rows, CellShare(layer_, me).blocks};
      if (!norm_) own.dm = {scratch, rows, me.of_team(blocks_of(layer_.units))};
      if (io_.dx) own.dx = {scratch, chunk_rows, me.of_team(blocks_of(layer_.inputs))};
      own.strip = {scratch, kStripBlocks * kBlock, chunk_rows};
      own.chunk_sums = {scratch, kind_, layer_};
      own.sums = {scratch, kind_, layer_};
      own.packed_rows = scratch.take((chunk_rows | 1) * padded(widest()));
      own.panel = scratch.take(panel_floats(chunk_rows));
      own.spare = scratch.take(spare_floats());
    }
  }

  // Splits the gradient of h between the old h, which zoneout kept, and the fresh one.
  void through_output(const Member& me, const Step& step, const Columns& outputs) const {
    const Buffers& own = buffers_[me.thread];
    const Range columns = outputs.real;
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float* dh = own.dh[j];
      float* fresh = projects_ ? own.d_fresh[step.first_row + j] : own.dm[j];
      if (io_.dy.data) add(dh, row_of(io_.dy, step.time, b, columns, own.spare), columns);
      copy(fresh, dh, outputs.whole);  // the padding is zero
      if (layer_.keep_h.data) {
        const float* keep = row_of(layer_.keep_h, step.time, b, columns, own.spare);
        for (Index n = columns.begin; n < columns.end; ++n)
          fresh[n] *= 1 - keep[n], dh[n] *= keep[n];
      }
      if (projects_ && std::isfinite(layer_.proj_clip)) {
        const float* projected = records_.at(step.time, b).projected;
        for (Index n = columns.begin; n < columns.end; ++n) {
          fresh[n] = std::abs(projected[n]) <= layer_.proj_clip ? fresh[n] : 0;
        }
      }
    }
  }

  void through_projection(const Member& me, const Step& step) const {
    const Buffers& own = buffers_[me.thread];
    w_hr_.multiply(me, own.d_fresh, step.first_row, step.rows, own.dm, 0, false, false, own.panel);
  }

  void through_cells(const Member& me, const Step& step, const CellShare& cells) const {
    const Buffers& own = buffers_[me.thread];
    float* keep = layer_.keep_c.data ? own.spare : nullptr;
    for (Index j = cells.first_row; j < step.rows; j += cells.row_step) {
      const Index b = me.team.sequences[j], row = step.first_row + j;
      float* dc = own.dc[j];
      if (io_.dcells.data) {
        add(dc, row_of(io_.dcells, step.time, b, cells.real, own.spare), cells.real);
      }
      if (keep) gather(keep, layer_.keep_c, step.time, b, cells.real);
      kind_.backward(cell_,
                     {cells.blocks, own.dm[j], keep, dc, own.dz_x[row], own.dz_h[row],
                      projects_ ? own.m[row] : nullptr},
                     records_.at(step.time, b), own.chunk_sums.vectors);
      if (is_reset(layer_, step.time, b)) zero(dc, cells.real);
    }
  }

  void through_recurrence(const Member& me, const Step& step, Range columns,
                          bool descending) const {
    const Buffers& own = buffers_[me.thread];
    w_hh_.multiply(me, own.dz_h, step.first_row, step.rows, own.dh_in, 0, false, descending,
                   own.panel);
    for (Index j = 0; j < step.rows; ++j) {
      const Index b = me.team.sequences[j];
      float *dh = own.dh[j], *d_in = own.dh_in[j];
      apply_dropout(d_in, b, columns);
      if (kind_.reads_h) add(d_in, own.dm[j], columns);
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
    const Range columns = me.columns(layer_.inputs).real;
    w_ih_.multiply(me, own.dz_x, 0, chunk.rows, own.dx, 0, false, false, own.panel);
    me.team.each_row(chunk, [&](Index row, Index time, Index b) {
      copy(io_.dx + (time * layer_.batch + b) * layer_.inputs, own.dx[row], columns);
    });
  }

  void weight_gradients(const Member& me, const Chunk& chunk, bool accumulate) const {
    const Buffers& own = buffers_[me.thread];
    if (float* dw = own.dw[kInput]) {
      const Operand x = pack_rows(me, chunk, layer_.inputs, [&](Index, Index time, Index b) {
        return row_of(layer_.x, time, b, {0, layer_.inputs}, own.spare);
      });
      outer_products(me, own.dz_x, x, dw, layer_.units, layer_.inputs, gates_, accumulate);
    }
    if (float* dw = own.dw[kRecurrent]) {
      const Operand h = pack_rows(me, chunk, layer_.outputs, [&](Index, Index time, Index b) {
        return h_in(time, b, own.spare);
      });
      outer_products(me, own.dz_h, h, dw, layer_.units, layer_.outputs, gates_, accumulate);
    }
    if (float* dw = own.dw[kProjection]) {
      const Operand m =
          pack_rows(me, chunk, layer_.units, [&](Index row, Index, Index) { return own.m[row]; });
      outer_products(me, own.d_fresh, m, dw, layer_.outputs, layer_.units, kNoGates, accumulate);
    }
  }

  // What w_hh multiplied at this step.
  const float* h_in(Index time, Index b, float* spare) const {
    if (records_.keeps_h_in()) return records_.at(time, b).h_in;
    const Range all = {0, layer_.outputs};
    if (is_reset(layer_, time, b)) return zero(spare, all), spare;
    const Index before = layer_.reverse ? time + 1 : time - 1;
    const bool first = before < 0 || before == length_of(layer_, b);
    const float* h = first ? io_.h0 + b * layer_.outputs : records_.at(before, b).gates;
    if (!layer_.dropout) return h;
    copy(spare, h, all);
    apply_dropout(spare, b, all);
    return spare;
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
    for (Index n = 0; form_ == kBfloat16 && n < blocks_of(width); ++n) {
      call_.narrow.pair_rows(packed + n * block_stride, chunk.rows, packed + n * block_stride);
    }
    return {{}, false, chunk.rows, packed, block_stride, form_};
  }

  // dw[gates * rows, width] (+)= d.T @ values, for this thread's rows of each gate.
  void outer_products(const Member& me, const Rows& d, const Operand& values, float* dw, Index rows,
                      Index width, Gates gates, bool accumulate) const {
    const Buffers& own = buffers_[me.thread];
    const Range blocks = me.of_team(blocks_of(rows));
    for (Index begin = blocks.begin; begin < blocks.end; begin += kStripBlocks) {
      const Range strip = {begin, std::min(begin + kStripBlocks, blocks.end)};
      const Range units = Columns(strip, rows).real;
      for (int gate = 0; gate < gates.count; ++gate) {
        for (Index block = strip.begin; block < strip.end; ++block) {
          call_.kernels.transpose(d[0] + (block * gates.count + gate) * kBlock, d.stride,
                                  values.depth, own.strip[(block - strip.begin) * kBlock],
                                  own.strip.stride);
        }
        float* out = dw + (gates.order[gate] * rows + units.begin) * width;
        const Range all = {0, blocks_of(width)};
        multiply(call_, values,
                 {own.strip[0], own.strip.stride, units.end - units.begin, all, out, width, width,
                  accumulate, false, own.panel});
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
    each_optional_vector(gates_, h, v, io_.dpeephole, io_.dgate_norm, io_.dcell_norm,
                         [](const float* sum, float* out, Range run) { copy(out, sum, run); });
    each_gate_run(gates_, h, [&](Index from, Index to, Range run, int) {
      if (io_.db_ih) copy(io_.db_ih + to, v.bias + from, run);
      if (io_.db_hh) copy(io_.db_hh + to, (v.bias_h ? v.bias_h : v.bias) + from, run);
    });
  }

  const BackwardBuffers& io_;
  const Index dw_floats_[kWeights];
  std::vector<Buffers> buffers_;
  const Scratch scratch_;  // fills the members above
  const Cell cell_;
};

}  // namespace

void backward(const Call& call, const BackwardBuffers& io) {
  const Layer& layer = call.layer;
  native::prefer_huge_pages(io.dx, layer.steps * layer.batch * layer.inputs);
  native::prefer_huge_pages(io.dw_ih, call.kind.gates * layer.units * layer.inputs);
  native::prefer_huge_pages(io.dw_hh, call.kind.gates * layer.units * layer.outputs);
  const Index chunk_rows = layer.units > kLargeUnits ? kLargeChunkRows : kChunkRows;
  run_pass<Backward>(call, io, chunk_rows);
}

}  // namespace lstm
