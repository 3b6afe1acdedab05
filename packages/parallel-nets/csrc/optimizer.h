// One optimizer step for all members. `optim/_base.py` has the same in torch's operations.
#pragma once

#include <vector>

#include "kernels.h"

namespace nets {

enum Rule { kAdam, kAdamW, kSgd };

// One member's. `max_norm` is infinite for no clipping.
struct Settings {
  double lr, weight_decay, max_norm;
  double beta1, beta2, eps;
  double momentum, dampening;
  bool nesterov;
};

// A stacked parameter. `whole.size` is that of one member's part.
struct Stacked {
  Span whole;
  float* steps;    // one for each member
  bool has_marks;  // whether a gradient that is all negative zeros means "not reached"
};

void step(const Kernels& kernels, int threads, Rule rule, const std::vector<Settings>& members,
          const std::vector<Stacked>& parameters);

}  // namespace nets
