// Running on several threads: torch's OpenMP pool, a cheap barrier, and the limits after a fork.
#pragma once

#include <atomic>

namespace lstm {

// Steps can be a microsecond apart, so waiting spins first, and only then yields the core.
class Barrier {
 public:
  void wait(int threads);

 private:
  alignas(64) std::atomic<int> arrived_{0};
  std::atomic<unsigned> round_{0};
};

bool forked();

// `wanted`, or 1 in a forked child (whose copy of the pool would hang) or without OpenMP.
int usable_threads(int wanted);

// Runs task(context, rank) on exactly `threads` threads, with denormals flushed. Returns false,
// having run nothing, if the runtime grants fewer. The task must not throw.
bool run_on_threads(int threads, void (*task)(void*, int), void* context);

}  // namespace lstm
