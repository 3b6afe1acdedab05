// Compiled once per instruction set, and again with each of its dot-product instructions.
#include "../kernels.h"
#include "narrow_dots.h"

namespace lstm {
namespace {

// The rounded rows of a strip, and then their scales, lie in the panel.
template <class Dot>
void multiply_as(const Operand& b, const Product& p) {
  const Index words = ceil_div(b.depth, kPerWord[Dot::kForm]) * Dot::kParts;
  const Index stride = (ceil_div(words, kBlock) | 1) * kBlock;
  const Index fitting = greater(kLeastStripRows, kPanelFloats / (stride + 1));
  const Parts strips(p.rows, lesser(kStripRows, fitting));
  for (Index strip = 0; strip < strips.count; ++strip) {
    const Range rows = {strips.start(strip), strips.start(strip + 1)};
    float* scales = p.panel + (rows.end - rows.begin) * stride;
    for (Index r = 0; r < rows.end - rows.begin; ++r) {
      scales[r] =
          Dot::round_row(p.a + (rows.begin + r) * p.a_stride, b.depth, p.panel + r * stride);
    }
    multiply_strip<Dot>(b, p, rows, {p.panel, stride, scales});
  }
}

void multiply(const Operand& b, const Product& p) {
  if (p.rows == 0 || p.blocks.begin == p.blocks.end) return;
  b.form == kInt8 ? multiply_as<Int8s>(b, p) : multiply_as<Bfloat16s>(b, p);
}

void pair_rows(const float* in, Index depth, float* out) {
  for (Index k = 0; k < depth; k += 2, in += 2 * kBlock, out += kBlock) {
    UNROLL for (Index n = 0; n < kBlock; n += kLanes) {
      const Bits odd = k + 1 < depth ? to_bfloat16(load(in + kBlock + n)) : Bits{};
      store(out + n, as<Vec>(odd | to_bfloat16(load(in + n)) >> 16));
    }
  }
}

// Through the panel, in pieces that stay in the first cache and follow the source's rows.
void pack_pairs(const Operand& b, Range blocks, float* packed, Index block_stride, float* panel) {
  const bool deep = b.transposed == (b.weight.column_stride == 1);
  const Index most_blocks = deep ? 1 : 16, most_depth = (deep ? 16 : 1) * kBlock;
  const Index panel_stride = (most_depth + 1) * kBlock;
  for (Index begin = blocks.begin; begin < blocks.end; begin += most_blocks) {
    const Range some = {begin, lesser(begin + most_blocks, blocks.end)};
    for (Index k = 0; k < b.depth; k += most_depth) {
      const Range ks = {k, lesser(k + most_depth, b.depth)};
      pack_part(b, some, ks, panel, panel_stride);
      for (Index block = some.begin; block < some.end; ++block) {
        pair_rows(panel + (block - begin) * panel_stride, ks.end - k,
                  packed + block * block_stride + k / 2 * kBlock);
      }
    }
  }
}

}  // namespace

const NarrowKernels NATIVE_KERNELS = {multiply, pack_pairs, pair_rows};

}  // namespace lstm
