// One step of the gated delta rule on one head's state.
#pragma once

#include "vectors.h"

namespace specdec {
namespace {

// S <- decay * S;  S <- S + k * beta * (v - S^T k);  out = S^T q.
// Each lane owns one value dimension, and sums over the key dimensions in order.
void delta_step(const DeltaStep& step, const float* from, float* to) {
  constexpr int kWidth = kDeltaVectors * kLanes;
  const int key_dim = step.key_dim;
  const float *key = step.key, *query = step.query, decay = step.decay;
  for (int column = 0; column < step.value_dim; column += kWidth) {
    Floats recalled[kDeltaVectors] = {}, change[kDeltaVectors], out[kDeltaVectors] = {};
    for (int k = 0; k < key_dim; ++k) {
      for (int v = 0; v < kDeltaVectors; ++v) {
        recalled[v] = fma(load<Floats>(from + k * kWidth + v * kLanes), splat(key[k]), recalled[v]);
      }
    }
    for (int v = 0, at = column; v < kDeltaVectors; ++v, at += kLanes) {
      change[v] =
          (load_some(step.value + at, step.value_dim - at) - recalled[v] * decay) * step.beta;
    }
    for (int k = 0; k < key_dim; ++k, from += kWidth, to += kWidth) {
      const Floats written = splat(key[k]), read = splat(query[k]);
      for (int v = 0; v < kDeltaVectors; ++v) {
        const Floats state = fma(written, change[v], load<Floats>(from + v * kLanes) * decay);
        store(to + v * kLanes, state);
        out[v] = fma(state, read, out[v]);
      }
    }
    for (int v = 0, at = column; v < kDeltaVectors; ++v, at += kLanes) {
      store_some(step.out + at, out[v], step.value_dim - at);
    }
  }
}

}  // namespace
}  // namespace specdec
