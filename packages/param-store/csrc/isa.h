// Compiles one loop for each instruction set, and picks among them at run time.
#pragma once

namespace param_store {

enum class Isa { kBaseline, kAvx2, kAvx512 };

#if defined(__x86_64__)

inline Isa best_isa() {
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  return __builtin_cpu_supports("avx2") ? Isa::kAvx2 : Isa::kBaseline;
}

// `flatten` inlines the whole loop, which is what compiles it for the wider target.
template <class Loop>
__attribute__((target("avx2"), flatten)) void run_avx2(Loop loop) {
  loop();
}

template <class Loop>
__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl"), flatten)) void run_avx512(Loop loop) {
  loop();
}

template <class Loop>
void run_on(Isa isa, Loop loop) {
  if (isa == Isa::kAvx512) return run_avx512(loop);
  if (isa == Isa::kAvx2) return run_avx2(loop);
  loop();
}

#else

inline Isa best_isa() { return Isa::kBaseline; }

template <class Loop>
void run_on(Isa, Loop loop) {
  loop();
}

#endif

}  // namespace param_store
