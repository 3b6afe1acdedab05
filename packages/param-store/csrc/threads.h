// Shares a loop among the threads of the OpenMP runtime that torch has loaded.
//
// The runtime is looked up, not linked: a shard process has no torch, and a second pool of threads
// would spin against torch's. Without it, every loop runs on the calling thread.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstddef>

namespace param_store {

struct Part {
  size_t number, count;
  size_t begin(size_t total) const { return total * number / count; }
  size_t end(size_t total) const { return total * (number + 1) / count; }
};

struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number)() = nullptr;
  int (*team_size)() = nullptr;

  OpenMp() {
    void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return;
    parallel = reinterpret_cast<decltype(parallel)>(dlsym(library, "GOMP_parallel"));
    thread_number = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_thread_num"));
    team_size = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_threads"));
  }
};

// Calls body(part), which must not throw, for each of up to `threads` parts of `bytes` of work.
template <class Body>
void in_parts(size_t threads, size_t bytes, Body body) {
  constexpr size_t kPartBytes = 128 << 10;  // less does not repay waking a thread
  const size_t parts = std::min(threads, bytes / kPartBytes);
  if (parts < 2) return body(Part{0, 1});
  static const OpenMp omp;
  if (!omp.parallel || !omp.thread_number || !omp.team_size) return body(Part{0, 1});
  auto task = [&] {
    const size_t number = omp.thread_number(), count = std::min<size_t>(parts, omp.team_size());
    if (number < count) body(Part{number, count});
  };
  // Always the whole team, since libgomp ends the threads that a smaller one leaves out.
  omp.parallel([](void* run) { (*static_cast<decltype(task)*>(run))(); }, &task, threads, 0);
}

}  // namespace param_store
