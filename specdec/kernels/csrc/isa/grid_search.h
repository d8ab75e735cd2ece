// Finds the scale and bias of a group of weights that leave the least weighted squared error.
// specdec/weights/search.py is the same search in stock MLX.
#pragma once

#include "rowwise.h"

namespace specdec {
namespace {

// Each lane holds one output channel's group, so no sum crosses lanes.
class GridSearch {
 public:
  explicit GridSearch(const WeightedGroups& groups) : g_(groups), top_((1 << groups.bits) - 1) {
    low_ = high_ = load<Floats>(g_.weights);
    for (int i = 0; i < g_.size; ++i) {
      const Floats w = load<Floats>(g_.weights + i * kLanes);
      low_ = min(low_, w), high_ = max(high_, w), mean_ += w * g_.importance[i];
    }
    for (int i = 0; i < g_.size; ++i) centred_[i] = load<Floats>(g_.weights + i * kLanes) - mean_;
  }

  void run(float* scales, float* biases) const {
    const Floats step = max((high_ - low_) / top_, splat(1e-7f));
    Fit best{step, low_, splat(kInfinity)};
    for (float below : kGridCuts) {
      for (float above : kGridCuts) {
        keep_better(best, refit(step * (1 - (below + above) / top_), low_ + below * step));
      }
    }
    for (int i = 0; i < kGridRefits; ++i) keep_better(best, refit(best.scale, best.bias));
    store(scales, best.scale), store(biases, best.bias);
  }

 private:
  struct Fit {
    Floats scale, bias;
    Floats error;  // less the weights' own variance, which every fit shares
  };

  static Floats nearest_integer(Floats x) { return x + kRounder - kRounder; }

  static void keep_better(Fit& best, const Fit& other) {
    const Ints better = other.error < best.error;
    best = {better ? other.scale : best.scale, better ? other.bias : best.bias,
            better ? other.error : best.error};
  }

  // Rounds x to the precision in which it will be stored.
  Floats stored(Floats x) const {
    const uint32_t unit = 1 << g_.dropped_bits;
    return Floats((Words(x) + unit / 2) & -unit);
  }

  // Rounds the weights to this grid, and fits a line through those codes by least squares. The
  // codes are centred on the mean's code, or one dominant input would cause cancellation.
  Fit refit(Floats scale, Floats bias) const {
    const Floats inverse = 1 / scale, of_mean = (mean_ - bias) * inverse;
    const Floats middle = nearest_integer(of_mean), offset = of_mean - middle;
    const Floats lowest = -middle, highest = top_ - middle;
    Floats mean_code{}, square{}, covariance{};
    for (int i = 0; i < g_.size; ++i) {
      const Floats steps = fma(centred_[i], inverse, offset);
      const Floats code = nearest_integer(min(highest, max(lowest, steps)));
      const Floats weighted = code * g_.importance[i];
      mean_code += weighted;
      square = fma(weighted, code, square);
      covariance = fma(weighted, centred_[i], covariance);
    }
    const Floats variance = square - mean_code * mean_code;
    scale = stored(covariance > 0 && variance > 1e-12f ? covariance / variance : scale);
    bias = mean_ - scale * (middle + mean_code);
    const Floats miss = stored(bias) - bias;
    return {scale, stored(bias), scale * (scale * variance - 2 * covariance) + miss * miss};
  }

  const WeightedGroups& g_;
  const float top_;  // the largest code
  Floats low_, high_, mean_{}, centred_[kLargestGroup];
};

void search_grids(const WeightedGroups& groups, float* scales, float* biases) {
  GridSearch(groups).run(scales, biases);
}

}  // namespace
}  // namespace specdec
