// The walks over a value, in both layouts, and its way from and to the caller's tensors.
//
// `Few` is true where a block is one row. There the features are padded to whole vectors, and the
// padding may hold anything. Otherwise the last row is repeated to fill its block, and the repeats
// get a gradient of zero.
#pragma once

#include "../kernels.h"
#include "../native/tile.h"

namespace nets {
namespace {

using namespace native;

struct Value {
  float* data;
  Index width, stride;
  float* operator[](Index block) const { return data + block * stride; }
};

template <bool Few>
constexpr Index kRowsInBlock = Few ? 1 : kBlockRows;

// Calls visit(place) for every vector.
template <bool Few, class Visit>
INLINE void each_vector(const Value& like, Index blocks, Visit visit) {
  const Index size = like.width * kRowsInBlock<Few>, stride = like.stride;
  for (Index start = 0; start < blocks * stride; start += stride) {
    for (Index place = start; place < start + size; place += kLanes) visit(place);
  }
}

// A strand is one row, or as many side by side as a vector has lanes.
template <bool Few>
struct Strand {
  Index start, width;

  // Calls visit(place, feature) for every vector.
  template <class Visit>
  INLINE void each(Visit visit) const {
    for (Index k = 0; k < width; k += Few ? kLanes : 1) visit(start + k * kRowsInBlock<Few>, k);
  }

  // Over the features of term(place). It is taken in parts, so that long sums lose few digits.
  template <class Term>
  INLINE Vec mean(Term term) const {
    constexpr Index kPart = 32;
    Vec total{}, part{};
    each([&](Index place, Index k) {
      part += Few ? first(term(place), width - k) : term(place);
      if (!Few && k % kPart == kPart - 1) total += part, part = Vec{};
    });
    return (Few ? splat(sum(part)) : total + part) / static_cast<float>(width);
  }

  // What a vector with a number for each feature gives at `k`.
  INLINE Vec of(const float* vector, Index k) const {
    return Few ? load_first(vector + k, width - k) : splat(vector[k]);
  }
};

template <bool Few, class Visit>
INLINE void each_strand(const Value& like, Index blocks, Visit visit) {
  for (Index block = 0; block < blocks; ++block) {
    for (Index lane = 0; lane < kRowsInBlock<Few>; lane += kLanes) {
      visit(Strand<Few>{block * like.stride + lane, like.width});
    }
  }
}

// Sets, or with `accumulate` adds to, each of `totals` the sum over the rows of term(place).
template <bool Few, class Term>
INLINE void sum_rows(const Value& like, Index blocks, float* totals, bool accumulate, Term term) {
  for (Index k = 0; k < like.width; k += kLanes) {
    const Index count = like.width - k;
    Vec total = accumulate ? load_first(totals + k, count) : Vec{};
    if constexpr (Few) {
      for (Index row = 0; row < blocks; ++row) total += term(row * like.stride + k);
    } else {
      Vec sums[kLanes] = {};
      for (Index block = 0; block < blocks; ++block) {
        UNROLL for (int f = 0; f < kLanes; ++f) {
          const Index place = block * like.stride + (k + lesser(f, count - 1)) * kLine;
          UNROLL for (int lane = 0; lane < kLine; lane += kLanes) sums[f] += term(place + lane);
        }
      }
      total += sum_each(sums);
    }
    store_first(totals + k, total, count);
  }
}

// Calls square(in the matrix, in the value) for each whole square of kLanes rows and features that
// can be moved as vectors, and one(in the matrix, in the value) for the other elements.
template <bool Few, class Square, class One>
INLINE void each_element(const Piece& p, const Matrix& m, const Value& v, Square square, One one) {
  float* const start = m.data + p.position * m.member_stride + p.first_row * m.row_stride;
  const Index row_stride = m.row_stride, column_stride = m.column_stride;
  for (Index row = 0; row < p.rows; row += Few ? 1 : kLanes) {
    float* outer = start + row * row_stride;
    float* inner = v[row / kRowsInBlock<Few>] + row % kRowsInBlock<Few>;
    const Index rows = Few ? 1 : lesser(kLanes, p.rows - row);
    Index k = 0;
    if (!Few && rows == kLanes && column_stride == 1) {
      for (; k + kLanes <= v.width; k += kLanes) square(outer + k, inner + k * kLine);
    }
    for (; k < v.width; ++k) {
      for (Index r = 0; r < rows; ++r) {
        one(outer[r * row_stride + k * column_stride], inner[k * kRowsInBlock<Few> + r]);
      }
    }
  }
}

// With `Add`, adds to `v` and leaves the padding rows alone.
template <bool Few, bool Add>
void read_matrix(const Piece& p, const Matrix& m, const Value& v) {
  const Index row_stride = m.row_stride;
  auto square = [&](const float* from, float* to) {
    Vec lines[kLanes];
    UNROLL for (int r = 0; r < kLanes; ++r) lines[r] = load(from + r * row_stride);
    transpose_square(lines);
    UNROLL for (int k = 0; k < kLanes; ++k) {
      Add ? add_to(to + k * kLine, lines[k]) : store(to + k * kLine, lines[k]);
    }
  };
  each_element<Few>(p, m, v, square, [](float from, float& to) { to = Add ? to + from : from; });
  const Index filled = p.rows % kBlockRows;
  for (Index k = 0; !Few && !Add && filled && k < v.width; ++k) {
    float* line = v[p.blocks - 1] + k * kLine;
    for (Index row = filled; row < kBlockRows; ++row) line[row] = line[filled - 1];
  }
}

template <bool Few>
void write_matrix(const Piece& p, const Value& v, const Matrix& m) {
  const Index row_stride = m.row_stride;
  auto square = [&](float* to, const float* from) {
    Vec lines[kLanes];
    UNROLL for (int k = 0; k < kLanes; ++k) lines[k] = load(from + k * kLine);
    transpose_square(lines);
    UNROLL for (int r = 0; r < kLanes; ++r) store(to + r * row_stride, lines[r]);
  };
  each_element<Few>(p, m, v, square, [](float& to, float from) { to = from; });
}

}  // namespace
}  // namespace nets
