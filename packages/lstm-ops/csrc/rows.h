// Moving rows between the caller's arrays and the padded working buffers.
#pragma once

#include <algorithm>
#include <cstring>

#include "lstm.h"
#include "native/scratch.h"

namespace lstm {

using native::Scratch;

inline Index blocks_of(Index width) { return (width + kBlock - 1) / kBlock; }
inline Index padded(Index width) { return blocks_of(width) * kBlock; }

// Some blocks of a row, the columns that they span, and the real ones among those.
struct Columns {
  Columns(Range blocks, Index width)
      : blocks(blocks),
        whole{blocks.begin * kBlock, blocks.end * kBlock},
        real{std::min(whole.begin, width), std::min(whole.end, width)} {}
  Range blocks, whole, real;
};

// A working matrix, or just the columns of it that one thread owns.
class Rows {
 public:
  Rows() = default;
  Rows(Scratch& scratch, Index rows, Index width)
      : Rows(scratch, rows, Range{0, blocks_of(width)}) {}
  // An odd number of cache lines apart, so that successive rows fall into different cache sets.
  Rows(Scratch& scratch, Index rows, Range blocks)
      : stride(((blocks.end - blocks.begin) | 1) * kBlock), skipped_(blocks.begin * kBlock) {
    data_ = scratch.take(rows * stride);
  }

  // Where column 0 of the row would be.
  float* operator[](Index row) const { return data_ + (row * stride - skipped_); }

  Index stride = 0;

 private:
  float* data_ = nullptr;
  Index skipped_ = 0;
};

inline void copy(float* to, const float* from, Range columns) {
  std::memcpy(to + columns.begin, from + columns.begin,
              (columns.end - columns.begin) * sizeof(float));
}

inline void zero(float* row, Range columns) {
  std::memset(row + columns.begin, 0, (columns.end - columns.begin) * sizeof(float));
}

inline void add(float* to, const float* from, Range columns) {
  for (Index n = columns.begin; n < columns.end; ++n) to[n] += from[n];
}

// Row (time, b) of a sequence, contiguous in `columns`: in place if it is, else copied to `spare`.
inline const float* row_of(const Sequence& s, Index time, Index b, Range columns, float* spare) {
  const float* row = s.data + time * s.step_stride + b * s.batch_stride;
  if (s.stride == 1) return row;
  for (Index n = columns.begin; n < columns.end; ++n) spare[n] = row[n * s.stride];
  return spare;
}

inline void gather(float* to, const Sequence& s, Index time, Index b, Range columns) {
  const float* row = row_of(s, time, b, columns, to);
  if (row != to) copy(to, row, columns);
}

// An absent state is zero.
inline constexpr auto load_state = [](float* own, const float* state, const Columns& columns) {
  zero(own, columns.whole);
  if (state) copy(own, state, columns.real);
};
inline constexpr auto store_state = [](const float* own, float* state, const Columns& columns) {
  if (state) copy(state, own, columns.real);
};

inline Index length_of(const Layer& layer, Index b) {
  return layer.lengths ? layer.lengths[b] : layer.steps;
}

// Zeroes an optional [T, B, width] array past the lengths, at the times in `times`.
inline void zero_padding(const Layer& layer, float* array, Index width, Range times) {
  if (!array || !layer.lengths) return;
  for (Index time = times.begin; time < times.end; ++time) {
    for (Index b = 0; b < layer.batch; ++b) {
      if (time >= layer.lengths[b]) zero(array + (time * layer.batch + b) * width, {0, width});
    }
  }
}

// Whether the state is zeroed before this step. reset[t] cuts between t - 1 and t, so the reverse
// direction meets it a step later.
inline bool is_reset(const Layer& layer, Index time, Index b) {
  if (!layer.reset) return false;
  const Index cut = time + layer.reverse;
  return cut < length_of(layer, b) && layer.reset[cut * layer.batch + b];
}

}  // namespace lstm
