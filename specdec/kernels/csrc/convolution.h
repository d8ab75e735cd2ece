// DFlash2's causal convolution, whose kernel each row adjusts for itself.
#pragma once

#include "backend.h"

namespace specdec {

// y[row, c] = the sum over t of (base[t, c] + delta[row, t, group of c]) * x[row - t, c], within
// blocks of `block` rows. x: (rows, channels), base: (taps, channels), delta: (rows, taps *
// groups).
//
// Given y's gradient, it returns those of x, base and delta instead, in one flat array.
mx::array convolve(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& base,
                   const mx::array& delta, int block, const std::optional<mx::array>& gradient);

}  // namespace specdec
