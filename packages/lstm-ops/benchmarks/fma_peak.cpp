// Prints the GFLOP/s of independent fused multiply-adds on the OpenMP threads: the machine's limit.
#include <omp.h>

#include <algorithm>
#include <cstdio>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));

constexpr int kChains = 12, kRounds = 10'000'000;
volatile float opaque = 0.5f;

int main() {
  double best = 1e9;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      Vec chains[kChains];
      const Vec scale = Vec{} + opaque, shift = Vec{} + opaque;
      for (Vec& chain : chains) chain = Vec{} + opaque;
      for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
        for (Vec& chain : chains) chain = chain * scale + shift;
      }
      for (const Vec& chain : chains) {
        for (int lane = 0; lane < kLanes; ++lane) opaque = chain[lane] / 2;
      }
    }
    best = std::min(best, omp_get_wtime() - start);
  }
  std::printf("%.0f\n", 2e-9 * kLanes * kChains * kRounds * omp_get_max_threads() / best);
}
