// Kernels that work along one row: norms, activations, exponentials, argmax.
#pragma once

#include "vectors.h"

namespace specdec {
namespace {

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");
// Adding 1.5 * 2^23 rounds a float to an integer, which lands in the low bits of the sum.
constexpr float kRounder = 12582912.0f;

inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

// Folds the lanes pairwise, in a fixed order.
template <typename Combine>
inline float fold(Floats x, Combine combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Floats partner;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) partner[i] = x[i ^ distance];
    x = combine(x, partner);
  }
  return x[0];
}

inline float lane_sum(Floats x) {
  return fold(x, [](Floats a, Floats b) { return a + b; });
}
inline float lane_max(Floats x) { return fold(x, max); }

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r from its series. Exactly 0 below -80, which
// makes masked scores vanish and keeps slow denormal numbers out.
inline Floats exp(Floats x) {
  const Floats clipped = min(splat(88.0f), max(splat(-80.0f), x));
  const Floats rounded = fma(clipped, splat(1.44269504f), splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clipped));
  constexpr float kSeries[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats sum = splat(1.0f / 720);
  for (float term : kSeries) sum = fma(sum, r, splat(term));
  const Floats power = Floats((Words(rounded) + 127) << 23);
  return x < -80.0f ? Floats{} : sum * power;
}

inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
      return x / (1.0f + exp(-x));
    case Activation::gelu:  // the tanh form: (1 + tanh(u)) / 2 == sigmoid(2u)
      return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::sigmoid:
      return 1.0f / (1.0f + exp(-x));
    default:
      return x;
  }
}

void gate(Activation activation, const float* gates, const float* x, int n, float* out) {
  for (int i = 0; i < n; i += kLanes) {
    const Floats factor = activate(activation, load_some(gates + i, n - i));
    store_some(out + i, factor * load_some(x + i, n - i), n - i);
  }
}

// cap * tanh(x / cap)
void soft_cap(const float* x, float cap, int n, float* out) {
  for (int i = 0; i < n; i += kLanes) {
    const Floats half = activate(Activation::sigmoid, load_some(x + i, n - i) * (2 / cap));
    store_some(out + i, (2 * half - 1) * cap, n - i);
  }
}

void rms_norm(const float* x, const float* gain, float eps, int n, float* out) {
  Floats squares{};
  for (int i = 0; i < n; i += kLanes) {
    const Floats value = load_some(x + i, n - i);
    squares = fma(value, value, squares);
  }
  // Squares that overflow would give a row of zeros, which could pass for a result.
  const float mean = lane_sum(squares) / n;
  const float scale = mean < kInfinity ? 1.0f / __builtin_sqrtf(mean + eps) : kNaN;
  for (int i = 0; i < n; i += kLanes) {
    const Floats value = load_some(x + i, n - i) * scale;
    store_some(out + i, gain ? value * load_some(gain + i, n - i) : value, n - i);
  }
}

float row_max(const float* x, int n) {
  Floats top = splat(-kInfinity);
  for (int i = 0; i < n; i += kLanes) top = max(load_some(x + i, n - i, -kInfinity), top);
  return lane_max(top);
}

// Whether every value is a number from `low` to `high`.
bool all_within(const float* x, int n, float low, float high) {
  Ints inside = ~Ints{};
  for (int i = 0; i < n; i += kLanes) {
    const Floats value = load_some(x + i, n - i, high);
    inside &= (value >= low) & (value <= high);
  }
  for (int lane = 1; lane < kLanes; ++lane) inside[0] &= inside[lane];
  return inside[0];
}

// The first of the largest values. NaNs are passed over.
int argmax(const float* x, int n) {
  constexpr int kRun = 256;
  float top = -kInfinity;
  int start = 0;
  for (int i = 0; i < n; i += kRun) {
    const float best = row_max(x + i, smaller(kRun, n - i));
    if (best > top) top = best, start = i;
  }
  for (int i = start; i < n; ++i) {
    if (x[i] == top) return i;
  }
  return 0;
}

float exp_shifted(const float* x, float top, float scale, int n, float* out) {
  Floats sum{};
  for (int i = 0; i < n; i += kLanes) {
    const Floats value = exp((load_some(x + i, n - i, -kInfinity) - top) * scale);
    store_some(out + i, value, n - i);
    sum += value;
  }
  return lane_sum(sum);
}

}  // namespace
}  // namespace specdec
