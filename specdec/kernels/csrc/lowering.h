// Puts our kernels in place of MLX's own, in a graph that has not yet been evaluated.
#pragma once

#include "backend.h"

namespace specdec {

// Changes the float32 products, softmaxes and arithmetic on which `outputs` depend, so that they
// use the pool's threads. Each then sums in one order, to which more rows or masked keys make no
// difference. On a CPU, MLX's attention is built from these.
void lower(std::shared_ptr<Backend> backend, std::vector<mx::array> outputs);

}  // namespace specdec
