// Primitives that treat each row alone and hold no weights.
#pragma once

#include "backend.h"

namespace specdec {

// Calls work(row) for each row of `width` values. A task gets enough rows to be worth handing over.
template <typename Work>
void each_row(Pool& pool, int rows, int width, Work work) {
  constexpr int kTaskValues = 8192;
  const Split tasks(rows, divide_up(kTaskValues, width));
  pool.run(tasks.count, [&](int task) {
    for (int row = tasks.start(task), end = tasks.start(task + 1); row < end; ++row) work(row);
  });
}

// (residual + norm(x)) * scale
mx::array rms_norm(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& gain,
                   float eps, const std::optional<mx::array>& residual, float scale);

// cap * tanh(x / cap)
mx::array soft_cap(std::shared_ptr<Backend> backend, const mx::array& x, float cap);

// activation(gates) * x
mx::array gate(std::shared_ptr<Backend> backend, Activation activation, const mx::array& gates,
               const mx::array& x);

// softmax(x * scale) along each row. `scale` must be positive.
mx::array softmax(std::shared_ptr<Backend> backend, const mx::array& x, float scale);

// Along each row. A logit of -inf stays -inf.
mx::array log_softmax(std::shared_ptr<Backend> backend, const mx::array& x);

// (rows,): the entropy of each row's softmax, in nats.
mx::array entropy(std::shared_ptr<Backend> backend, const mx::array& x);

// (rows, k) int32: the columns of each row's largest values, the largest first.
mx::array top_k(std::shared_ptr<Backend> backend, const mx::array& x, int k);

// x @ table.T, for a table that is too small and short-lived to be worth packing.
mx::array dot_rows(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& table);

// (rows,) bool: whether a row holds NaN or +inf, or nothing but -inf.
mx::array overflowed(std::shared_ptr<Backend> backend, const mx::array& x);

}  // namespace specdec
