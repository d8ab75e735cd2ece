// The row-wise operators of training. Stock MLX would take a pass over memory for each of their
// steps, on one thread, and so longer than the matrix products between them.
#pragma once

#include "backend.h"

namespace specdec {

// Returns x's gradient, then some rows of partial sums, which add up to the gain's gradient.
mx::array rms_norm_gradient(std::shared_ptr<Backend> backend, const mx::array& x,
                            const mx::array& gain, float eps, const mx::array& gradient);

// Of silu(gates) * x. Returns the gates' gradient, and below it x's.
mx::array silu_gate_gradient(std::shared_ptr<Backend> backend, const mx::array& gates,
                             const mx::array& x, const mx::array& gradient);

// RoPE on each head of `dim` values, from (rows, pairs) tables. With -sin it is its own gradient.
mx::array rotate(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& cos,
                 const mx::array& sin, int dim);

// For each row of logits, the cross-entropy of its softmax against the row of `probs` that the
// int32 `picks` names. Given that result's gradient, it returns the logits' instead.
mx::array cross_entropy(std::shared_ptr<Backend> backend, const mx::array& logits,
                        const mx::array& probs, const mx::array& picks,
                        const std::optional<mx::array>& gradient);

// Likewise, the sum of the smaller of the two probabilities: the chance that a draft is accepted.
mx::array overlap(std::shared_ptr<Backend> backend, const mx::array& logits, const mx::array& probs,
                  const mx::array& picks, const std::optional<mx::array>& gradient);

}  // namespace specdec
