// The kernels that only the generic path needs: arithmetic, LayerNorm's centring and a recurrence.
#pragma once

#include "rowwise.h"

namespace specdec {
namespace {

// Abramowitz and Stegun's formula 7.1.26, whose error is under 2e-7.
inline Floats erf(Floats x) {
  const Floats t = 1.0f / fma(max(-x, x), splat(0.3275911f), splat(1.0f));
  constexpr float kSeries[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats sum = splat(1.061405429f);
  for (float term : kSeries) sum = fma(sum, t, splat(term));
  const Floats size = 1.0f - sum * t * exp(-x * x);
  return x < 0.0f ? -size : size;
}

void elementwise(Operation operation, const float* left, const float* right, int n, float* out) {
  auto each = [&](auto f) {
    for (int i = 0; i < n; i += kLanes) {
      store_some(out + i, f(load_some(left + i, n - i), load_some(right + i, n - i)), n - i);
    }
  };
  using F = Floats;
  switch (operation) {
    case Operation::add:
      return each([](F a, F b) { return a + b; });
    case Operation::subtract:
      return each([](F a, F b) { return a - b; });
    case Operation::multiply:
      return each([](F a, F b) { return a * b; });
    case Operation::divide:
      return each([](F a, F b) { return a / b; });
    case Operation::minimum:  // NaN wins, as in MLX
      return each([](F a, F b) { return a != a ? a : min(a, b); });
    case Operation::maximum:
      return each([](F a, F b) { return a != a ? a : max(a, b); });
    case Operation::sigmoid:
      return each([](F a, F) { return activate(Activation::sigmoid, a); });
    case Operation::tanh:
      return each([](F a, F) { return 2 * activate(Activation::sigmoid, 2 * a) - 1; });
    case Operation::erf:
      return each([](F a, F) { return erf(a); });
    case Operation::silu:
      return each([](F a, F) { return activate(Activation::silu, a); });
    case Operation::gelu_approx:
      return each([](F a, F) { return activate(Activation::gelu, a); });
    case Operation::gelu:
      return each([](F a, F) { return 0.5f * a * (1 + erf(0.70710678f * a)); });
  }
}

void centre(const float* x, int n, float* out) {
  Floats sum{};
  for (int i = 0; i < n; i += kLanes) sum += load_some(x + i, n - i);
  const float mean = lane_sum(sum) / n;
  for (int i = 0; i < n; i += kLanes) store_some(out + i, load_some(x + i, n - i) - mean, n - i);
}

void scan_step(const ScanStep& step, const float* from, float* to) {
  const int n = step.key_dim;
  for (int v = 0; v < step.value_dim; ++v, from += n, to += n) {
    auto decayed = [&](int i) {
      return load_some(from + i, n - i) * load_some(step.decay + i, n - i);
    };
    float change = step.value[v];
    if (step.beta) {
      Floats recalled{};
      for (int i = 0; i < n; i += kLanes) {
        recalled = fma(decayed(i), load_some(step.key + i, n - i), recalled);
      }
      change = (change - lane_sum(recalled)) * *step.beta;
    }
    Floats read{};
    for (int i = 0; i < n; i += kLanes) {
      const Floats state = fma(load_some(step.key + i, n - i), splat(change), decayed(i));
      store_some(to + i, state, n - i);
      read = fma(state, load_some(step.query + i, n - i), read);
    }
    step.out[v] = lane_sum(read);
  }
}

}  // namespace
}  // namespace specdec
