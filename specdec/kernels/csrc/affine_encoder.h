// Rounds weights to affine codes. MLX's own CPU code is scalar, and would take most of a load.
#pragma once

#include "backend.h"

namespace specdec {

// All take (groups, size) weights in bfloat16 or float32, with a size of 32 or 64.

// (groups, 2) in float32: each group's scale and bias, as mx.quantize has them.
mx::array affine_grids(std::shared_ptr<Backend> backend, const mx::array& weights, int bits);

// Likewise, with the least error under `importance`: (groups in a row, size), each summing to 1.
// The search allows for storing the results with `dropped_bits` fewer mantissa bits than float32.
mx::array searched_grids(std::shared_ptr<Backend> backend, const mx::array& weights,
                         const mx::array& importance, int bits, int dropped_bits);

// (groups, size * bits / 32) in uint32: the nearest points of those grids, as a stream of bits.
mx::array affine_codes(std::shared_ptr<Backend> backend, const mx::array& weights,
                       const mx::array& grids, int bits);

}  // namespace specdec
