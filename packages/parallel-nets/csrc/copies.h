// Moves members' parts between stacked tensors.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"
#include "native/threads.h"

namespace nets {

struct Copy {
  const float* source;
  float* target;
  Index size;  // of one member's part
};

// Part k of each target becomes part places[k] of its source, or negative zeros if that is -1.
inline void copy_members(int threads, const std::vector<Index>& places,
                         const std::vector<Copy>& copies) {
  constexpr Index kSizePerThread = 1 << 14;  // floats that repay waking one
  const Index n = places.size();
  Index total = 0;
  for (const Copy& copy : copies) total += n * copy.size;
  const Index most = std::min({Index{threads}, n, total / kSizePerThread});
  native::run_on_threads(most, [&](int thread, int count) {
    for (Index k = n * thread / count; k < n * (thread + 1) / count; ++k) {
      for (const auto [source, target, size] : copies) {
        if (places[k] < 0) {
          std::fill_n(target + k * size, size, -0.0f);
        } else {
          std::copy_n(source + places[k] * size, size, target + k * size);
        }
      }
    }
  });
}

}  // namespace nets
