// The vector routines, as a table with one copy per instruction set, and what they work on.
//
// A program is a list of operations on values, and a value is [rows, width] for one member. Rows
// lie in blocks, each of which holds all the values. A block is 16 rows side by side, a cache line
// for each feature, so that products read the weights as they are stored and narrow layers waste
// no lanes. With few rows, a block is one row.
//
// This header is included under every instruction set, so it defines no function: the linker
// could keep the AVX-512 copy of one for all callers.
#pragma once

#include <cstdint>

namespace nets {

using Index = std::int64_t;

constexpr Index kBlockRows = 16;
constexpr int kMostValues = 512, kMostTensors = 512;

// As `Kind` in `_math/program.py`, which says what each computes.
enum Kind {
  kInput,
  kOutput,
  kVector,
  kLinear,
  kNormalise,
  kAffine,
  kPlace,
  kSlice,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kRelu,
  kTanh,
  kSigmoid,
  kExp,
  kLeakyRelu,
  kElu,
  kSilu,
  kMish,
  kGelu,
  kGeluTanh,
  kSoftplus,
  kClamp,
  kScale,
  kKinds
};

struct Op {
  Kind kind;
  int out, a, b;     // values, or -1
  int weight, bias;  // tensors, or -1
  Index place;       // as in `_math/program.py`
  float alpha, beta;
};

// An input or an output of the whole ensemble, or its gradient. `data` is null for none.
struct Matrix {
  float* data;
  Index member_stride, row_stride, column_stride;
};

// Wide inputs lie apart from the other values, and backward reads them again, so that the records
// do not hold a copy of a shared input for each member.
enum Area { kRecorded, kApart };

struct Place {
  Area area;
  Index offset;  // in a block
};

struct Layout {
  Index block_rows, block_strides[2];  // by area, in floats
  const Place* places;
};

// Some blocks of one member.
struct Piece {
  const Op* ops;
  int op_count;
  const Index *widths, *sizes;  // of the values, and of one member's tensors
  Layout layout;
  Index position;  // the member's place in the inputs and outputs
  Index first_row, rows, blocks;
  float* const* tensors;
  float* values[2];  // by area, from the first of these blocks on
};

struct PieceGradient {
  const Matrix *inputs, *d_outputs, *d_inputs;
  float* const* d_tensors;  // null where none is wanted
  bool* is_started;         // for each of those: whether to add to it. Set once it is written
  const bool* is_needed;    // for each value: whether a wanted gradient depends on its gradient
  float* d_values[2];       // scratch, laid out as the values
  float* transposed;        // scratch: the rows, times the widest value rounded up to 16
};

// As `_factors` in `optim/`, after the factor by which the gradient is clipped.
struct AdamFactors {
  float clip, decay, shrink, rate1, rate2, eps, step_size;
};
struct SgdFactors {
  float clip, decay, momentum, taken, of_grad, of_buffer;
};

struct Span {
  float *parameter, *first_moment, *second_moment;
  const float* grad;
  Index size;
  Index ahead;  // from `grad` to one that is wanted next, and fetched meanwhile
};

struct Kernels {
  void (*forward)(const Piece& piece, const Matrix* inputs, const Matrix* outputs);
  void (*backward)(const Piece& piece, const PieceGradient& gradient);
  float (*sum_of_squares)(const float* data, Index size);
  bool (*is_all_marks)(const float* data, Index size);  // see `_storage/selection.py`
  void (*adam)(const Span& span, const AdamFactors& factors);
  void (*sgd)(const Span& span, const SgdFactors& factors);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace nets
