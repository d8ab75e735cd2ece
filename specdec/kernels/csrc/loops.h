// Short loops that the compiler vectorises, for work that is too light to need an instruction set.
#pragma once

namespace specdec {

inline float dot(const float* a, const float* b, int n) {
  float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
  for (int i = 0; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_scaled(float factor, const float* x, int n, float* sum) {
  for (int i = 0; i < n; ++i) sum[i] += factor * x[i];
}

}  // namespace specdec
