// What the CPU can do at best, on all of OpenMP's threads. products.py builds and calls this.
#include <omp.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12
#define UNROLLED _Pragma("GCC unroll 12")

typedef float vector __attribute__((vector_size(BYTES), aligned(4)));

volatile float unknown = 0.5f;

// Returns the floating-point operations made.
double multiply_add(long steps) {
#pragma omp parallel
  {
    const vector factor = (vector){0} + unknown;
    vector sums[CHAINS];
    UNROLLED for (int k = 0; k < CHAINS; ++k) sums[k] = factor * (float)k;
    for (long step = 0; step < steps; ++step) {
      UNROLLED for (int k = 0; k < CHAINS; ++k) sums[k] = sums[k] * factor + factor;
    }
    UNROLLED for (int k = 1; k < CHAINS; ++k) sums[0] += sums[k];
    if (sums[0][0] == -1) unknown = 0;
  }
  return 2.0 * BYTES / 4 * CHAINS * steps * omp_get_max_threads();
}

// As four streams a thread, which keeps more reads in flight than one.
void read_all(const vector* memory, long bytes) {
  const long quarter = bytes / BYTES / 4;
#pragma omp parallel
  {
    vector sum = {0};
#pragma omp for
    for (long k = 0; k < quarter; ++k)
      sum +=
          (memory[k] + memory[k + quarter]) + (memory[k + 2 * quarter] + memory[k + 3 * quarter]);
    if (sum[0] == -1) unknown = 0;
  }
}
