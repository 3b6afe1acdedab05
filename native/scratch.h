// Working memory. Each calling thread keeps its own between calls, because faulting in fresh pages
// costs more than the arithmetic of a small layer. No value in it outlives a call.
#pragma once

#include <cstdint>

#include "pages.h"

namespace native {

constexpr std::size_t kHugePageBytes = 2 << 20;

inline char* next_huge_page(void* place) {
  return static_cast<char*>(place) + -reinterpret_cast<std::uintptr_t>(place) % kHugePageBytes;
}

// Asks for huge pages behind a large result, whose fresh memory then faults 512 times less often.
inline void prefer_huge_pages(float* data, std::int64_t floats) {
  if (!data) return;
  char* first = next_huge_page(data);
  const auto pages =
      (reinterpret_cast<char*>(data + floats) - first) / std::int64_t{kHugePageBytes};
  if (pages > 0) advise_huge(first, pages * kHugePageBytes);
}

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
  ~Scratch() {
    if (kept_bytes() > kMostKeptBytes) kept_.reset();
  }

  // Uninitialised, and aligned to a cache line.
  float* take(std::int64_t floats) {
    float* start = base_ ? base_ + used_ : nullptr;
    used_ += (floats + kLineFloats - 1) / kLineFloats * kLineFloats;
    return start;
  }

 private:
  static constexpr std::size_t kMostKeptBytes = 256 << 20;
  static constexpr std::int64_t kLineFloats = 16;

  static std::size_t kept_bytes() { return kept_ ? kept_.get_deleter().bytes : 0; }

  static float* reserve(std::int64_t floats) {
    // One huge page more than is needed, so that the part in use can start on one.
    const std::size_t bytes = (floats * sizeof(float) / kHugePageBytes + 2) * kHugePageBytes;
    if (bytes > kept_bytes()) {
      kept_.reset();
      kept_ = map_pages(bytes, true);  // contiguous pages also fill a cache evenly
    }
    return reinterpret_cast<float*>(next_huge_page(kept_.get()));
  }

  static inline thread_local Pages kept_;
  float* base_ = nullptr;
  std::int64_t used_ = 0;
};

}  // namespace native
