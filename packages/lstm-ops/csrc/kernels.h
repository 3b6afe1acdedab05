// The vector routines, as a table with one copy per instruction set.
//
// Everything is laid out in blocks of 16 floats, whatever the vector width. A "gate row" holds
// the gates i, f, g, o of 16 units, then those of the next 16, so a thread's units are one
// contiguous range. A "unit row" holds one value per unit, padded to whole blocks.
//
// This header is included under every instruction set, so it defines no function: the linker
// could keep the AVX-512 copy of one for all callers.
#pragma once

#include <cstdint>

namespace lstm {

using Index = std::int64_t;

constexpr Index kBlock = 16;
constexpr Index kGateBlock = 4 * kBlock;

struct Range {
  Index begin, end;
};

// A weight [gates * rows, columns] as its owner stores it.
struct Weight {
  const float* data;
  Index rows, columns, row_stride, column_stride;
  int gates;         // 4, or 1 for a projection
  const int* order;  // where each of i, f, g, o stands among the stored gates
};

// The right side [depth, 16 * blocks] of a product: a weight, its transpose, or a packed copy of
// either, in which element (k, 16 * block + lane) is at packed[block * block_stride + 16 * k +
// lane].
struct Operand {
  Weight weight;
  bool transposed;
  Index depth;
  const float* packed;  // null: read `weight` and pack piece by piece
  Index block_stride;
};

// c[:, blocks] = a @ b[:, blocks], or += with `accumulate`.
struct Product {
  const float* a;  // [rows, b.depth]
  Index a_stride, rows;
  Range blocks;
  float* c;  // [rows, c_width], addressed from block 0
  Index c_stride, c_width;
  bool accumulate;
  bool descending;  // last block first, which changes no result
  float* panel;     // kPanelFloats of scratch
};

constexpr Index kPanelDepth = 512;  // 128 KB per panel: this one and the next fit any L2 cache
constexpr Index kPanelFloats = 4 * kBlock * (kPanelDepth + 1);

// Per-unit parameters, or their gradients. The gains and shift belong to layer norm.
struct CellVectors {
  float* bias;                      // gate row
  float *peep_i, *peep_f, *peep_o;  // unit rows, or null
  float *gain_x, *gain_h;           // gate rows, or null
  float *gain_c, *shift_c;          // unit rows, or null
};

struct Cell {
  Index units, blocks;
  CellVectors vectors;
  float clip;  // infinity for none
  bool straight_through;
};

// What one step of one sequence keeps for the backward pass.
struct Record {
  float* gates;          // gate row, after the activations; null when nothing is kept
  float* c_in;           // unit row
  float* h_in;           // what the recurrent weight multiplied
  float* projected;      // before proj_clip
  float *x_hat, *h_hat;  // gate rows, normalised
  float* moments;        // one block: 1/std of the two products, then the mean and 1/std of c
};

// One step of one sequence. With layer norm, `blocks` must be the whole row.
struct CellStep {
  Range blocks;
  float* z;             // gate row: both products summed, or x's alone with layer norm; clobbered
  const float* z_h;     // gate row: h's product with layer norm
  const float* keep_c;  // unit row: the share of the old c that zoneout keeps, or null
  float* c;             // unit row, in and out
  float* m;             // unit row, out: h before projection and zoneout
};

struct CellStepGradient {
  Range blocks;
  const float* dm;      // unit row
  const float* keep_c;  // as above
  float* dc;            // unit row, in and out
  float *dz_x, *dz_h;   // gate rows, out; dz_h is written with layer norm only
  float* m;             // unit row, out, or null
};

struct Kernels {
  // Writes blocks `blocks` of the packed form of `b` into `packed`.
  void (*pack)(const Operand& b, Range blocks, float* packed, Index block_stride);
  void (*multiply)(const Operand& b, const Product& product);
  // out[16, rows rounded up to 16] = the transpose of in[rows, 16].
  void (*transpose)(const float* in, Index in_stride, Index rows, float* out, Index out_stride);
  void (*cell_forward)(const Cell& cell, const CellStep& step, const Record& record);
  void (*cell_backward)(const Cell& cell, const CellStepGradient& step, const Record& record,
                        const CellVectors& sums);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace lstm
