// The matrix product for training. Its backward pass is two more calls of the same function.
#pragma once

#include "backend.h"

namespace specdec {

// a (rows, depth) times the transpose of b (columns, depth), plus `added`. Either operand may be
// stored transposed. With `bytes`, VNNI rounds both to 8 bits in short runs; other sets ignore it.
mx::array matmul(std::shared_ptr<Backend> backend, const mx::array& a, bool a_transposed,
                 const mx::array& b, bool b_transposed, const std::optional<mx::array>& added,
                 bool bytes);

}  // namespace specdec
