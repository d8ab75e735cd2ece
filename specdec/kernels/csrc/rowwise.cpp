#include "rowwise.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "loops.h"

namespace specdec {

mx::array rms_norm(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& gain,
                   float eps, const std::optional<mx::array>& residual, float scale) {
  require_matrix("a norm's input", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require_vector("a norm's gain", gain, mx::float32, n);
  std::vector<mx::array> inputs = {x, gain};
  if (residual) {
    require_matrix("the residual", *residual, rows, n);
    inputs.push_back(*residual);
  }
  auto work = [backend, rows, n, eps, scale](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      float* y = static_cast<float*>(out) + row * n;
      backend->isa.rms_norm(in.floats(0) + row * n, in.floats(1), eps, n, y);
      if (in.data.size() > 2) std::transform(y, y + n, in.floats(2) + row * n, y, std::plus());
      if (scale != 1) std::transform(y, y + n, y, [=](float value) { return value * scale; });
    });
  };
  return launch("RMSNorm", x.shape(), mx::float32, std::move(inputs), work);
}

mx::array soft_cap(std::shared_ptr<Backend> backend, const mx::array& x, float cap) {
  require_matrix("the capped values", x, -1, -1);
  constexpr size_t kShare = 1 << 14;
  const size_t size = x.size();
  return launch("SoftCap", x.shape(), mx::float32, {x}, [=](const Inputs& in, void* out) {
    backend->pool.run((size + kShare - 1) / kShare, [&](size_t share) {
      const size_t at = share * kShare;
      backend->isa.soft_cap(in.floats(0) + at, cap, std::min(kShare, size - at),
                            static_cast<float*>(out) + at);
    });
  });
}

mx::array softmax(std::shared_ptr<Backend> backend, const mx::array& x, float scale) {
  require_matrix("the logits", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  return launch("Softmax", x.shape(), mx::float32, {x}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const Isa& isa = backend->isa;
      const float* logits = in.floats(0) + row * n;
      float* y = static_cast<float*>(out) + row * n;
      const float inverse = 1 / isa.exp_shifted(logits, logits[isa.argmax(logits, n)], scale, n, y);
      for (int i = 0; i < n; ++i) y[i] *= inverse;
    });
  });
}

mx::array log_softmax(std::shared_ptr<Backend> backend, const mx::array& x) {
  require_matrix("the logits", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  return launch("LogSoftmax", x.shape(), mx::float32, {x}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const float* logits = in.floats(0) + row * n;
      float* y = static_cast<float*>(out) + row * n;
      const float top = logits[backend->isa.argmax(logits, n)];
      const float log_total = std::log(backend->isa.exp_shifted(logits, top, 1, n, y));
      for (int i = 0; i < n; ++i) y[i] = logits[i] - top - log_total;
    });
  });
}

// With gap = top - logit and weight = exp(-gap), it is log(total weight) + the weighted mean gap.
mx::array entropy(std::shared_ptr<Backend> backend, const mx::array& x) {
  require_matrix("the logits", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  return launch("Entropy", {rows}, mx::float32, {x}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const float* logits = in.floats(0) + row * n;
      float* weights = scratch<struct EntropyWeights>(n);
      const float top = logits[backend->isa.argmax(logits, n)];
      const float total = backend->isa.exp_shifted(logits, top, 1, n, weights);
      // The weight is exactly 0 long before this gap, and 0 times an infinite one would be NaN.
      constexpr float kWidestGap = 1000;
      for (int i = 0; i < n; ++i) weights[i] *= std::min(top - logits[i], kWidestGap);
      const double gaps = std::reduce(weights, weights + n, 0.0);
      static_cast<float*>(out)[row] = std::log(total) + gaps / total;
    });
  });
}

mx::array dot_rows(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& table) {
  require_matrix("a product's left side", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require_matrix("the table", table, -1, n);
  const int count = table.shape(0);
  constexpr int kShare = 32;
  auto work = [backend, rows, n, count](const Inputs& in, void* out) {
    backend->pool.run(divide_up(count, kShare), [&](int share) {
      for (size_t j = share * kShare; j < size_t(std::min(count, (share + 1) * kShare)); ++j) {
        for (size_t i = 0; i < size_t(rows); ++i) {
          static_cast<float*>(out)[i * count + j] =
              dot(in.floats(0) + i * n, in.floats(1) + j * n, n);
        }
      }
    });
  };
  return launch("DotRows", {rows, count}, mx::float32, {x, table}, work);
}

mx::array overflowed(std::shared_ptr<Backend> backend, const mx::array& x) {
  require_matrix("the logits", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  return launch("Overflowed", {rows}, mx::bool_, {x}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      auto within = [&](float low, float high) {
        return backend->isa.all_within(in.floats(0) + row * n, n, low, high);
      };
      const bool all_masked = in.floats(0)[row * n] == -INFINITY && within(-INFINITY, -INFINITY);
      static_cast<bool*>(out)[row] = all_masked || !within(-INFINITY, FLT_MAX);
    });
  });
}

mx::array top_k(std::shared_ptr<Backend> backend, const mx::array& x, int k) {
  require_matrix("the logits", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require(k >= 1 && k <= n, "cannot take the best ", k, " of ", n);
  return launch("TopK", {rows, k}, mx::int32, {x}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const float* logits = in.floats(0) + row * n;
      int32_t* best = static_cast<int32_t*>(out) + row * k;
      float worst = 0;
      for (int i = 0; i < n; ++i) {  // an insertion sort, which few of the values get into
        if (i >= k && !(logits[i] > worst)) continue;
        const int last = std::min(i, k - 1);
        int at = last;
        for (; at > 0 && logits[i] > logits[best[at - 1]]; --at) best[at] = best[at - 1];
        best[at] = i;
        worst = logits[best[last]];
      }
    });
  });
}

mx::array gate(std::shared_ptr<Backend> backend, Activation activation, const mx::array& gates,
               const mx::array& x) {
  require_matrix("the gated values", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require_matrix("the gates", gates, rows, n);
  return launch("Gate", x.shape(), mx::float32, {gates, x}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      backend->isa.gate(activation, in.floats(0) + row * n, in.floats(1) + row * n, n,
                        static_cast<float*>(out) + row * n);
    });
  });
}

}  // namespace specdec
