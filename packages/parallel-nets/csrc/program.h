// A program for all members: how its blocks are dealt to threads, and its memory.
#pragma once

#include <vector>

#include "kernels.h"

namespace nets {

struct Call {
  const Kernels& kernels;
  int threads;
  Index rows;
  std::vector<Index> members;   // those that take part; for `backward`, each once
  std::vector<float*> tensors;  // [all members, ...] each, and contiguous
  float* records;               // `record_floats` of them, or null if no backward follows
};

struct Gradients {
  std::vector<Matrix> outputs, inputs;
  std::vector<float*> tensors;  // null for any that no given output depends on
};

class Program {
 public:
  // Throws `std::invalid_argument` for operations that would reach outside their operands.
  Program(std::vector<Op> ops, std::vector<Index> widths, std::vector<Index> sizes);

  Index record_floats(Index members, Index rows) const;
  void forward(const Call& call, const Matrix* inputs, const Matrix* outputs) const;
  void backward(const Call& call, const Matrix* inputs, const Gradients& gradients) const;

  std::vector<Index> input_widths, output_widths;

 private:
  struct Places {
    std::vector<Place> of_values;
    Index totals[2] = {};
  };
  class Split;

  bool may_lie_apart(int value) const;
  void check(const Op& op) const;
  Layout layout_for(Index rows) const;

  std::vector<Op> ops_;
  std::vector<Index> widths_, sizes_;
  Places of_blocks_, of_rows_;
  Index work_per_row_ = 0;
};

}  // namespace nets
