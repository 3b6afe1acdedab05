// The matrix product. A panel of the packed right side stays in the L2 cache while register tiles
// run down the rows of the left side, and the tiles prefetch the next panel between them.
//
// A `Dot` (see native/tile.h) also has `kForm`, that of the right side.
#pragma once

#include "../native/tile.h"
#include "pack.h"

namespace lstm {
namespace {

constexpr Index kCachedFloats = 96 << 10;  // a left side up to this size stays in L2 whole

// A strip of the left side, as words. int8 has a scale for each row.
struct Left {
  const float* words;
  Index stride;
  const float* scales;
};

struct Tile {
  const float *a, *b, *a_scales;
  float* c;
  Index a_stride, b_stride, c_stride, depth, width;
  bool accumulate;
  const float* ahead[2];
  Index ahead_step;

  static constexpr bool kPrefetches = true;
  static constexpr Index a_step = 1, runs = 1, a_run_stride = 0, c_block_stride = kBlock;
  static constexpr const float* starts = nullptr;
};

template <class Dot>
void multiply_strip(const Operand& b, const Product& p, Range rows, const Left& left) {
  const Index depth = ceil_div(b.depth, kPerWord[Dot::kForm]);
  const Parts tiles(rows.end - rows.begin, kTileRows<Dot>);
  const Parts panels(p.blocks.end - p.blocks.begin, tile_blocks<Dot>(tiles.start(1)));
  // A panel that is read once need not be cut, and a sum of integers must not be.
  const bool whole = Dot::kForm == kInt8 || (b.packed && tiles.count == 1);
  const Parts slices(ceil_div(depth, kBlock), whole ? depth : kPanelDepth / kBlock);
  const bool panel_major = (rows.end - rows.begin) * depth * Dot::kParts <= kCachedFloats;

  struct Piece {
    Range blocks, ks;
  };
  auto piece = [&](Index number) {
    Index panel = panel_major ? number / slices.count : number % panels.count;
    const Index slice = panel_major ? number % slices.count : number / panels.count;
    if (p.descending) panel = panels.count - 1 - panel;
    return Piece{{p.blocks.begin + panels.start(panel), p.blocks.begin + panels.start(panel + 1)},
                 {slices.start(slice) * kBlock, lesser(slices.start(slice + 1) * kBlock, depth)}};
  };

  const Index pieces = panels.count * slices.count;
  Piece next = piece(0);
  for (Index number = 0; number < pieces; ++number) {
    const Piece now = next;
    if (number + 1 < pieces) next = piece(number + 1);
    Tile t;
    t.a_stride = left.stride;
    t.c_stride = p.c_stride;
    t.depth = now.ks.end - now.ks.begin;
    t.width = p.c_width - now.blocks.begin * kBlock;
    t.accumulate = p.accumulate || now.ks.begin > 0;
    if (Dot::kForm != kFloat || b.packed) {
      t.b = b.packed + now.blocks.begin * b.block_stride + now.ks.begin * kBlock;
      t.b_stride = b.block_stride;
    } else {
      t.b = p.panel;
      t.b_stride = (t.depth + 1) * kBlock;
      pack_part(b, now.blocks, now.ks, p.panel, t.b_stride);
    }
    const Index blocks = now.blocks.end - now.blocks.begin;
    Index ahead = b.packed && tiles.count > 1 ? next.blocks.begin : next.blocks.end;
    // Several tiles share the prefetching of a block, so that memory is read at an even pace.
    const Index sharers = greater(1, lesser(tiles.count / blocks, kBlock));
    t.ahead_step = ceil_div(kBlock, sharers);
    Index done = 0;
    auto next_run = [&] {
      if (ahead == next.blocks.end) return t.b;
      const float* run =
          b.packed + ahead * b.block_stride + next.ks.begin * kBlock + done * t.depth;
      if ((done += t.ahead_step) >= kBlock) done = 0, ++ahead;
      return run;
    };
    for (Index tile = 0; tile < tiles.count; ++tile) {
      const Range r = {tiles.start(tile), tiles.start(tile + 1)};
      t.a = left.words + r.begin * left.stride + now.ks.begin * Dot::kParts;
      if constexpr (Dot::kForm == kInt8) t.a_scales = left.scales + r.begin;
      t.c = p.c + (rows.begin + r.begin) * p.c_stride + now.blocks.begin * kBlock;
      t.ahead[0] = next_run();
      t.ahead[1] = tiles.count < blocks ? next_run() : t.b;
      multiply_any_tile<Dot>(r.end - r.begin, blocks, t);
    }
  }
}

}  // namespace
}  // namespace lstm
