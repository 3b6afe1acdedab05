// The product in float32.
#pragma once

#include "multiply.h"

namespace lstm {
namespace {

constexpr Index kDotRows = 3;  // up to here, packing costs more than it saves

struct FloatWords : Floats {
  static constexpr Form kForm = kFloat;
};

// The product with an unpacked weight's transpose, as dot products along its rows.
void multiply_by_dots(const Weight& w, const Product& p) {
  for (Index step = p.blocks.begin; step < p.blocks.end; ++step) {
    const Index block = p.descending ? p.blocks.begin + p.blocks.end - 1 - step : step;
    const RowBlock from = row_block(w, block);
    for (Index row = 0; row < p.rows; ++row) {
      const float* a = p.a + row * p.a_stride;
      for (Index n = 0; n < kBlock; n += kLanes) {
        const Index from_row = lesser(n, from.rows - 1);
        const Vec sums = dot_with_rows(a, from.data + from_row * w.row_stride, w.row_stride,
                                       from.rows - from_row, w.columns);
        const Index column = block * kBlock + n, width = p.c_width - column;
        float* c = p.c + row * p.c_stride + column;
        const Vec old = p.accumulate ? load_first(c, width) : Vec{};
        store_first(c, old + first(sums, from.rows - n), width);
      }
    }
  }
}

void multiply(const Operand& b, const Product& p) {
  if (p.rows == 0 || p.blocks.begin == p.blocks.end) return;
  const bool dots = !b.packed && b.transposed && b.weight.column_stride == 1 && b.depth >= kLanes;
  if (dots && p.rows <= kDotRows) return multiply_by_dots(b.weight, p);
  const Parts strips(p.rows, b.packed ? kStripRows : p.rows);
  for (Index strip = 0; strip < strips.count; ++strip) {
    const Range rows = {strips.start(strip), strips.start(strip + 1)};
    multiply_strip<FloatWords>(b, p, rows, {p.a + rows.begin * p.a_stride, p.a_stride, nullptr});
  }
}

}  // namespace
}  // namespace lstm
