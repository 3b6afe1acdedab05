#include "threads.h"

#include <pthread.h>
#include <sched.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lstm {
namespace {

constexpr int kSpins = 1000;  // some tens of microseconds

// Denormal operands are up to 100 times slower. The mode belongs to the thread.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(get()) { set(saved_ | kFlush); }
  ~FlushDenormals() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;  // flush to zero, denormals are zero
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t get() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t) {}
#endif
  std::uint64_t saved_;
};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether this process forked before this library was loaded, which no handler of ours can see.
bool forked_without_exec() {
  constexpr unsigned kForkNoExec = 0x40;  // Linux's PF_FORKNOEXEC
  char stat[512] = {};
  std::FILE* file = std::fopen("/proc/self/stat", "r");
  if (!file) return false;
  const bool read = std::fread(stat, 1, sizeof stat - 1, file) > 0;
  std::fclose(file);
  const char* after_name = read ? std::strrchr(stat, ')') : nullptr;
  unsigned flags = 0;
  return after_name && std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkNoExec);
}

bool in_child = [] {
  pthread_atfork(nullptr, nullptr, [] { in_child = true; });
  return forked_without_exec();
}();

#ifdef _OPENMP
constexpr bool kHasOpenMp = true;
#else
constexpr bool kHasOpenMp = false;
#endif

}  // namespace

void Barrier::wait(int threads) {
  if (threads == 1) return;
  const unsigned round = round_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    round_.store(round + 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; round_.load(std::memory_order_acquire) == round;) {
    if (spins < kSpins) {
      ++spins, relax();
    } else {
      sched_yield();
    }
  }
}

bool forked() { return in_child; }

int usable_threads(int wanted) { return kHasOpenMp && !in_child && wanted > 1 ? wanted : 1; }

bool run_on_threads(int threads, void (*task)(void*, int), void* context) {
  if (threads == 1) {
    const FlushDenormals flush;
    task(context, 0);
    return true;
  }
  bool granted = false;
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  if (omp_get_num_threads() == threads) {
    const FlushDenormals flush;
    task(context, omp_get_thread_num());
    if (omp_get_thread_num() == 0) granted = true;
  }
#endif
  return granted;
}

}  // namespace lstm
