// DFlash2's causal convolution, whose kernel each row adjusts for itself.
#pragma once

#include "backend.h"

namespace specdec {

// y[row, c] = the sum over t of (base[t, c] + delta[row, t, group of c]) * x[row - t, c], where t
// goes no further back than the row's slot: its int32 place in its block.
// x: (rows, channels), base: (taps, channels), delta: (rows, taps * groups), slots: (rows,).
//
// Given y's gradient, it returns those of x, base and delta instead, in one flat array.
mx::array convolve(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& base,
                   const mx::array& delta, const mx::array& slots,
                   const std::optional<mx::array>& gradient);

}  // namespace specdec
