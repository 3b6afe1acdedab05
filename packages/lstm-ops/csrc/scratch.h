// Working memory. Each calling thread keeps its own between calls, because faulting in fresh pages
// costs more than the arithmetic of a small layer. No value in it outlives a call.
#pragma once

#include "kernels.h"

namespace lstm {

// Asks for huge pages behind a large result, whose fresh memory then faults 512 times less often.
void prefer_huge_pages(float* data, Index floats);

class Scratch {
 public:
  // Calls lay_out(*this) twice: to add up what it takes, and then with memory behind it.
  template <class LayOut>
  explicit Scratch(LayOut lay_out) {
    lay_out(*this);
    base_ = reserve(used_);
    used_ = 0;
    lay_out(*this);
  }
  Scratch(const Scratch&) = delete;
  ~Scratch();

  // Uninitialised, and aligned to a cache line.
  float* take(Index floats) {
    float* start = base_ ? base_ + used_ : nullptr;
    used_ += (floats + kBlock - 1) / kBlock * kBlock;
    return start;
  }

 private:
  static float* reserve(Index floats);

  float* base_ = nullptr;
  Index used_ = 0;
};

}  // namespace lstm
