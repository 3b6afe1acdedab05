#include "scratch.h"

#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace lstm {
namespace {

constexpr std::size_t kHugePageBytes = 2 << 20;
constexpr std::size_t kMostKeptBytes = 256 << 20;

struct Mapping {
  void* start = nullptr;
  std::size_t bytes = 0;

  ~Mapping() { release(); }
  void release() {
    if (start) munmap(start, bytes);
    start = nullptr, bytes = 0;
  }
};

thread_local Mapping kept;

}  // namespace

void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] Index floats) {
#ifdef MADV_HUGEPAGE
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + kHugePageBytes - 1) & ~(kHugePageBytes - 1);
  const std::uintptr_t end = (start + floats * sizeof(float)) & ~(kHugePageBytes - 1);
  if (data && first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

float* Scratch::reserve(Index floats) {
  // One huge page more than is needed, so that the part in use can start on one.
  const std::size_t bytes = (floats * sizeof(float) / kHugePageBytes + 2) * kHugePageBytes;
  if (bytes > kept.bytes) {
    kept.release();
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    // Contiguous pages also fill a cache evenly.
    prefer_huge_pages(static_cast<float*>(start), bytes / sizeof(float));
    kept.start = start, kept.bytes = bytes;
  }
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(kept.start);
  return reinterpret_cast<float*>((address + kHugePageBytes - 1) & ~(kHugePageBytes - 1));
}

Scratch::~Scratch() {
  if (kept.bytes > kMostKeptBytes) kept.release();
}

}  // namespace lstm
