// A linear layer's three products. The weight is [y.width, x.width], and is never packed.
#pragma once

#include "values.h"

namespace nets {
namespace {

constexpr Index kSliceDepth = 320;        // a block of the right side this deep stays in L1
constexpr Index kPanelFloats = 32 << 10;  // this much of a weight stays in L2 while blocks go by

struct TileFields {
  const float *a, *b;
  float* c;
  Index b_stride, width;
  bool accumulate;

  static constexpr bool kPrefetches = false;
  static constexpr const float* ahead[2] = {};
  static constexpr Index ahead_step = 0;
};

// The left side is a weight, and the right side and the result are values.
struct WeightTile : TileFields {
  Index depth, c_block_stride;
  const float* starts;
  static constexpr Index runs = 1, a_run_stride = 0, c_stride = kLine;
};
struct ForwardTile : WeightTile {
  Index a_stride;
  static constexpr Index a_step = 1;
};
struct BackwardTile : WeightTile {
  Index a_step;
  static constexpr Index a_stride = 1;
};

// The left side is a value's gradient, whose rows are k, and the result is a weight's.
struct GradientTile : TileFields {
  Index runs, a_run_stride, c_stride;
  static constexpr Index depth = kBlockRows, a_stride = kLine, a_step = 1, c_block_stride = kLine;
  static constexpr const float* starts = nullptr;
};

// out = left @ in + bias, or += with `accumulate`. `t` has the strides of `left`.
template <class Tile>
void multiply_blocks(Tile t, const float* left, const float* bias, const Value& in,
                     const Value& out, Index blocks, bool accumulate) {
  const Parts slices(in.width, kSliceDepth), tiles(out.width, kTileRows<Floats>);
  const Index group = tile_blocks<Floats>(tiles.length(0));
  const Index panel = ceil_div(kPanelFloats, slices.length(0) * kTileRows<Floats>);
  t.b_stride = in.stride, t.c_block_stride = out.stride, t.width = blocks * kLine;
  for (Index slice = 0; slice < slices.count; ++slice) {
    const Index k = slices.start(slice);
    t.depth = slices.length(slice), t.accumulate = accumulate || slice;
    for (Index first_tile = 0; first_tile < tiles.count; first_tile += panel) {
      for (Index block = 0; block < blocks; block += group) {
        t.b = in[block] + k * kLine;
        for (Index tile = first_tile; tile < lesser(first_tile + panel, tiles.count); ++tile) {
          const Index row = tiles.start(tile);
          t.a = left + row * t.a_stride + k * t.a_step;
          t.c = out[block] + row * kLine;
          t.starts = bias && !slice ? bias + row : nullptr;
          multiply_any_tile<Floats>(tiles.length(tile), lesser(group, blocks - block), t);
        }
      }
    }
  }
}

// `dot_with_rows` for rows shorter than a vector.
INLINE Vec dot_with_short_rows(const float* a, const float* w, Index count, Index depth) {
  Vec sums{};
  for (Index r = 0; r < lesser(count, kLanes); ++r) {
    for (Index k = 0; k < depth; ++k) sums[r] += a[k] * w[r * depth + k];
  }
  return sums;
}

template <bool Few>
void linear(const float* weight, const float* bias, const Value& x, const Value& y, Index blocks) {
  const Index depth = x.width;
  if constexpr (!Few) {
    ForwardTile t;
    t.a_stride = depth;
    return multiply_blocks(t, weight, bias, x, y, blocks, false);
  }
  for (Index unit = 0; unit < y.width; unit += kLanes) {
    const Index count = y.width - unit;
    const float* w = weight + unit * depth;
    const Vec start = bias ? load_first(bias + unit, count) : Vec{};
    for (Index row = 0; row < blocks; ++row) {
      store(y[row] + unit,
            start + (depth < kLanes ? dot_with_short_rows(x[row], w, count, depth)
                                    : dot_with_rows(x[row], w, depth, count, depth)));
    }
  }
}

// to[0..width) = the sum over `Count` rows of factor times row, or += with `accumulate`.
template <int Count>
INLINE void combine_rows(const float* factors, Index factor_stride, const float* rows,
                         Index row_stride, float* to, Index width, bool accumulate) {
  Vec scales[Count];
  UNROLL for (int r = 0; r < Count; ++r) scales[r] = splat(factors[r * factor_stride]);
  Index k = 0;
  for (; k + kLanes <= width; k += kLanes) {
    Vec total = accumulate ? load(to + k) : Vec{};
    UNROLL for (int r = 0; r < Count; ++r) total += scales[r] * load(rows + r * row_stride + k);
    store(to + k, total);
  }
  for (; k < width; ++k) {
    float total = accumulate ? to[k] : 0;
    UNROLL for (int r = 0; r < Count; ++r) total += scales[r][0] * rows[r * row_stride + k];
    to[k] = total;
  }
}

INLINE void combine_any_rows(Index count, const float* factors, Index factor_stride,
                             const float* rows, Index row_stride, float* to, Index width,
                             bool accumulate) {
  for (Index r = 0; r < count; accumulate = true) {
    const float *some = factors + r * factor_stride, *from = rows + r * row_stride;
    if (count - r >= 4) {
      combine_rows<4>(some, factor_stride, from, row_stride, to, width, accumulate), r += 4;
    } else {
      combine_rows<1>(some, factor_stride, from, row_stride, to, width, accumulate), ++r;
    }
  }
}

template <bool Few>
void linear_input_gradient(const float* weight, const Value& dy, const Value& dx, Index blocks,
                           bool accumulate) {
  if constexpr (!Few) {
    BackwardTile t;
    t.a_step = dx.width;
    return multiply_blocks(t, weight, nullptr, dy, dx, blocks, accumulate);
  }
  for (Index unit = 0; unit < dy.width; unit += kLine) {  // which all rows then find in the cache
    for (Index row = 0; row < blocks; ++row) {
      combine_any_rows(lesser(kLine, dy.width - unit), dy[row] + unit, 1, weight + unit * dx.width,
                       dx.width, dx[row], dx.width, accumulate || unit);
    }
  }
}

// Into blocks of 16 features, each with a line for every row.
void transpose_blocks(const Value& x, Index blocks, float* out) {
  for (Index block = 0; block < blocks; ++block) {
    for (Index k = 0; k < ceil_div(x.width, kLine) * kLine; k += kLanes) {
      for (Index lane = 0; lane < kBlockRows; lane += kLanes) {
        Vec lines[kLanes] = {};
        if (k < x.width) {
          UNROLL for (int f = 0; f < kLanes; ++f) {
            lines[f] = load(x[block] + lesser(k + f, x.width - 1) * kLine + lane);
          }
          transpose_square(lines);
        }
        float* to = out + ((k / kLine * blocks + block) * kBlockRows + lane) * kLine + k % kLine;
        UNROLL for (int r = 0; r < kLanes; ++r) store(to + r * kLine, lines[r]);
      }
    }
  }
}

template <bool Few>
void linear_weight_gradient(const Value& x, const Value& dy, float* d_weight, Index blocks,
                            bool accumulate, float* transposed) {
  if constexpr (Few) {
    for (Index unit = 0; unit < dy.width; ++unit) {
      combine_any_rows(blocks, dy.data + unit, dy.stride, x.data, x.stride,
                       d_weight + unit * x.width, x.width, accumulate);
    }
    return;
  }
  transpose_blocks(x, blocks, transposed);
  const Parts tiles(dy.width, kTileRows<Floats>);
  const Index columns = ceil_div(x.width, kLine), group = tile_blocks<Floats>(tiles.length(0));
  GradientTile t;
  t.runs = blocks, t.a_run_stride = dy.stride, t.b_stride = blocks * kBlockRows * kLine;
  t.c_stride = x.width, t.accumulate = accumulate;
  const Index panel = ceil_div(kPanelFloats, t.b_stride * group) * group;
  for (Index first_column = 0; first_column < columns; first_column += panel) {
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Index row = tiles.start(tile), end = lesser(first_column + panel, columns);
      t.a = dy.data + row * kLine;
      for (Index column = first_column; column < end; column += group) {
        t.b = transposed + column * t.b_stride;
        t.c = d_weight + row * x.width + column * kLine;
        t.width = x.width - column * kLine;
        multiply_any_tile<Floats>(tiles.length(tile), lesser(group, end - column), t);
      }
    }
  }
}

}  // namespace
}  // namespace nets
