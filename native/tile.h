// The heart of a matrix product: a tile of c = a @ b that stays in registers.
//
// The right side lies in blocks of 16 columns, a cache line for each k. Both sides are 32-bit
// words, and a `Dot` says what they hold:
//   kParts                  words of the left side for each of the right
//   Sum                     Vec, or integers that `unscale` turns into one
//   part(words, n)          what the nth of those multiplies
//   step(sum, left, right)  the sum, plus the products within each word
//
// A `Tile` says where they lie. A field that is a constant of the type costs nothing.
//   a, a_stride, a_step     the left side: its start, and the distance between rows and between k
//   depth, runs             k comes in `runs` runs of `depth`, which in `a` are `a_run_stride`
//   apart b, b_stride             the right side, and the distance between its blocks c, c_stride,
//   width      the result; its blocks are `c_block_stride` apart, and must be adjacent
//                           if `width` ends inside the tile
//   accumulate, starts      whether to add to c; null, or a number to add to each row
//   ahead, ahead_step       with `kPrefetches`, two places to read ahead by so many floats for each
//   k
#pragma once

#include <type_traits>

#include "vec.h"

namespace native {
namespace {

constexpr Index kLine = 16;
constexpr int kVecsPerBlock = kLine / kLanes;
// With 16 registers, taking words apart needs some that would hold sums.
template <class Dot>
constexpr int kTileBlocks = (Dot::kParts > 1 && kLanes == 8 ? 8 : kAccumulators) / kVecsPerBlock;
template <class Dot>
constexpr int kTileRows = lesser(6, kTileBlocks<Dot>);
template <class Dot>
constexpr int tile_blocks(int rows) {
  return lesser(4, kTileBlocks<Dot> / rows);
}

struct Floats {
  static constexpr int kParts = 1;
  using Sum = Vec;
  static INLINE Vec part(Vec words, int) { return words; }
  static INLINE Vec step(Vec sum, Vec left, Vec right) { return sum + left * right; }
};

template <class Dot, int Rows, int Blocks, class Tile>
void multiply_tile(const Tile& t) {
  constexpr int kVecs = Blocks * kVecsPerBlock;
  typename Dot::Sum dots[Rows][kVecs];
  const float* a[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    a[r] = t.a + r * t.a_stride;
    const Vec start = t.starts ? splat(t.starts[r]) : Vec{};
    UNROLL for (int v = 0; v < kVecs; ++v) dots[r][v] = reinterpret_cast<typename Dot::Sum>(start);
    UNROLL for (int n = 0; n < Blocks; ++n) {
      __builtin_prefetch(t.c + r * t.c_stride + n * t.c_block_stride);
    }
  }
  const float* b = t.b;
  const Index depth = t.depth, b_stride = t.b_stride, a_step = t.a_step;
  const float* ahead = t.ahead[0];
  const Index ahead_step = t.ahead_step, second = t.ahead[1] - ahead;
  auto words = [&](int v) { return b + v / kVecsPerBlock * b_stride + v % kVecsPerBlock * kLanes; };
  for (Index run = 0; run < t.runs; ++run) {
    _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k, b += kLine, ahead += ahead_step) {
      if (Tile::kPrefetches && (Rows > 2 || Rows == kTileRows<Dot>)) {
        __builtin_prefetch(ahead, 0, 2);
        if (Blocks > 2) __builtin_prefetch(ahead + second, 0, 2);
      }
      auto left = [&](int r, int part) {
        return splat_word(a[r] + k * a_step * Dot::kParts + part);
      };
      // The shorter side stays in registers while the longer goes by.
      if constexpr (Rows < kVecs) {
        Vec x[Dot::kParts][Rows];
        UNROLL for (int part = 0; part < Dot::kParts; ++part) {
          UNROLL for (int r = 0; r < Rows; ++r) x[part][r] = left(r, part);
        }
        UNROLL for (int v = 0; v < kVecs; ++v) {
          UNROLL for (int part = 0; part < Dot::kParts; ++part) {
            const Vec w = Dot::part(load(words(v)), part);
            UNROLL for (int r = 0; r < Rows; ++r) dots[r][v] = Dot::step(dots[r][v], x[part][r], w);
          }
        }
      } else {
        UNROLL for (int part = 0; part < Dot::kParts; ++part) {
          Vec w[kVecs];
          UNROLL for (int v = 0; v < kVecs; ++v) w[v] = Dot::part(load(words(v)), part);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Vec x = left(r, part);
            UNROLL for (int v = 0; v < kVecs; ++v) dots[r][v] = Dot::step(dots[r][v], x, w[v]);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) a[r] += t.a_run_stride;
  }
  auto result = [&](int r, int v) __attribute__((always_inline)) {
    if constexpr (!std::is_same_v<typename Dot::Sum, Vec>) {
      return Dot::unscale(dots[r][v], t.a_scales[r], words(v));  // `b` is now at the footer
    } else {
      return dots[r][v];
    }
  };
  const bool accumulate = t.accumulate;
  const Index width = t.width, c_stride = t.c_stride, c_block_stride = t.c_block_stride;
  float* c = t.c;
  if (width >= Blocks * kLine) {
    UNROLL for (int r = 0; r < Rows; ++r, c += c_stride) {
      UNROLL for (int v = 0; v < kVecs; ++v) {
        const Vec sum = result(r, v);
        float* to = c + v / kVecsPerBlock * c_block_stride + v % kVecsPerBlock * kLanes;
        store(to, accumulate ? load(to) + sum : sum);
      }
    }
    return;
  }
  float edge[Rows][Blocks * kLine];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kVecs; ++v) store(edge[r] + v * kLanes, result(r, v));
  }
  for (int r = 0; r < Rows; ++r, c += c_stride) {
    for (Index n = 0; n < width; n += kLanes) {
      const Vec old = accumulate ? load_first(c + n, width - n) : Vec{};
      store_first(c + n, old + load(edge[r] + n), width - n);
    }
  }
}

template <class Dot, int Rows = kTileRows<Dot>, int Blocks = tile_blocks<Dot>(Rows), class Tile>
INLINE void multiply_any_tile(Index rows, Index blocks, const Tile& tile) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_any_tile<Dot, Rows - 1>(rows, blocks, tile);
  }
  if constexpr (Blocks > 1) {
    if (blocks < Blocks) return multiply_any_tile<Dot, Rows, Blocks - 1>(rows, blocks, tile);
  }
  multiply_tile<Dot, Rows, Blocks>(tile);
}

// Cuts `total` into the fewest parts of at most `most`, as equal as can be.
struct Parts {
  Index count, size, larger;
  Parts(Index total, Index most)
      : count(ceil_div(total, most)), size(total / count), larger(total % count) {}
  Index start(Index part) const { return part * size + lesser(part, larger); }
  Index length(Index part) const { return size + (part < larger); }
};

// Lane r is the dot product of `a` with row r of `w`, or from `count` on with its last row. This
// serves a left side too short to repay packing. `depth` must be at least kLanes.
INLINE Vec dot_with_rows(const float* a, const float* w, Index stride, Index count, Index depth) {
  const Index last = depth - kLanes;  // the last vector overlaps the one before it
  const Ints fresh = lane_numbers(Lanes{}) >= static_cast<std::int32_t>(-depth & (kLanes - 1));
  constexpr int kStreams = 4;
  Vec sums[kLanes];
  UNROLL for (int group = 0; group < kLanes; group += kStreams) {
    const float* rows[kStreams];
    UNROLL for (int r = 0; r < kStreams; ++r) {
      rows[r] = w + lesser(group + r, count - 1) * stride;
      sums[group + r] = Vec{};
    }
    for (Index k = 0; k < last; k += kLanes) {
      const Vec x = load(a + k);
      UNROLL for (int r = 0; r < kStreams; ++r) sums[group + r] += x * load(rows[r] + k);
    }
    UNROLL for (int r = 0; r < kStreams; ++r) {
      sums[group + r] += fresh ? load(a + last) * load(rows[r] + last) : Vec{};
    }
  }
  return sum_each(sums);
}

}  // namespace
}  // namespace native
