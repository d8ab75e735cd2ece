// The numbers of mx.quantize, whose CPU code is scalar and would take most of a model's load.
#pragma once

#include "backend.h"

namespace specdec {

// Both take (groups, size) weights in bfloat16 or float32, with a size of 32 or 64.

// (groups, 2) in float32: each group's scale and bias.
mx::array affine_grids(std::shared_ptr<Backend> backend, const mx::array& weights, int bits);

// (groups, size * bits / 32) in uint32: the nearest points of those grids, as a stream of bits.
mx::array affine_codes(std::shared_ptr<Backend> backend, const mx::array& weights,
                       const mx::array& grids, int bits);

}  // namespace specdec
