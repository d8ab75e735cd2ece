#include "gradients.h"

#include <algorithm>
#include <cmath>

#include "loops.h"

namespace specdec {

mx::array rms_norm_gradient(std::shared_ptr<Backend> backend, const mx::array& x,
                            const mx::array& gain, float eps, const mx::array& gradient) {
  require_matrix("a norm's input", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1), shares = std::min(rows, 16);
  require_matrix("the gradient", gradient, rows, n);
  require_vector("a norm's gain", gain, mx::float32, n);
  auto work = [=](const Inputs& in, void* out) {
    backend->pool.run(shares, [&](size_t share) {
      const float* gain = in.floats(1);
      float* d_gain = static_cast<float*>(out) + (rows + share) * n;
      std::fill_n(d_gain, n, 0.0f);
      for (size_t row = rows * share / shares; row < rows * (share + 1) / shares; ++row) {
        const float *x = in.floats(0) + row * n, *dy = in.floats(2) + row * n;
        float* dx = static_cast<float*>(out) + row * n;
        const float r = 1 / std::sqrt(dot(x, x, n) / n + eps);
        for (int i = 0; i < n; ++i) d_gain[i] += dy[i] * x[i] * r;
        for (int i = 0; i < n; ++i) dx[i] = dy[i] * gain[i] * r;
        add_scaled(-dot(dx, x, n) * r * r / n, x, n, dx);
      }
    });
  };
  return launch("RMSNormGradient", {rows + shares, n}, mx::float32, {x, gain, gradient}, work);
}

mx::array silu_gate_gradient(std::shared_ptr<Backend> backend, const mx::array& gates,
                             const mx::array& x, const mx::array& gradient) {
  require_matrix("the gated values", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require_matrix("the gates", gates, rows, n);
  require_matrix("the gradient", gradient, rows, n);
  auto work = [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const float *g = in.floats(0) + row * n, *x = in.floats(1) + row * n;
      float *dg = static_cast<float*>(out) + row * n, *dx = dg + size_t(rows) * n;
      // With s = sigmoid(g): first dx = s * dy and dg = s * s * dy.
      backend->isa.gate(Activation::sigmoid, g, in.floats(2) + row * n, n, dx);
      backend->isa.gate(Activation::sigmoid, g, dx, n, dg);
      for (int i = 0; i < n; ++i) dg[i] = x[i] * (dx[i] + g[i] * (dx[i] - dg[i]));
      for (int i = 0; i < n; ++i) dx[i] *= g[i];
    });
  };
  return launch("GateGradient", {2 * rows, n}, mx::float32, {gates, x, gradient}, work);
}

mx::array rotate(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& cos,
                 const mx::array& sin, int dim) {
  require_matrix("the rotated values", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require_matrix("the cosines", cos, rows, -1);
  const int pairs = cos.shape(1);
  require_matrix("the sines", sin, rows, pairs);
  require(2 * pairs <= dim && n % dim == 0, "RoPE needs whole heads, and cannot rotate more");
  return launch("Rotate", x.shape(), mx::float32, {x, cos, sin}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const float *cos = in.floats(1) + row * pairs, *sin = in.floats(2) + row * pairs;
      for (size_t at = row * n; at < (row + 1) * n; at += dim) {
        const float* x = in.floats(0) + at;
        float* y = static_cast<float*>(out) + at;
        for (int i = 0; i < pairs; ++i) y[i] = x[i] * cos[i] - x[pairs + i] * sin[i];
        for (int i = 0; i < pairs; ++i) y[pairs + i] = x[i] * sin[i] + x[pairs + i] * cos[i];
        std::copy(x + 2 * pairs, x + dim, y + 2 * pairs);
      }
    });
  });
}

mx::array cross_entropy(std::shared_ptr<Backend> backend, const mx::array& logits,
                        const mx::array& probs, const mx::array& picks,
                        const std::optional<mx::array>& gradient) {
  require_matrix("the logits", logits, -1, -1);
  const int rows = logits.shape(0), n = logits.shape(1);
  require_matrix("the distributions", probs, -1, n);
  require_vector("the picks", picks, mx::int32, rows);
  std::vector<mx::array> inputs = {logits, probs, picks};
  if (gradient) {
    require_vector("the gradient", *gradient, mx::float32, rows);
    inputs.push_back(*gradient);
  }
  const bool backward = gradient.has_value();
  auto work = [backend, rows, n, backward, count = probs.shape(0)](const Inputs& in, void* data) {
    const int* picks = static_cast<const int*>(in.data[2]);
    require(std::all_of(picks, picks + rows, [=](int i) { return i >= 0 && i < count; }),
            "a pick is outside the distributions");
    float* out = static_cast<float*>(data);
    backend->pool.run(rows, [&](size_t row) {
      const float *x = in.floats(0) + row * n, *p = in.floats(1) + size_t(picks[row]) * n;
      float* weights = backward ? out + row * n : scratch<struct Exponentials>(n);
      const float top = x[backend->isa.argmax(x, n)];
      const float total = backend->isa.exp_shifted(x, top, 1, n, weights);
      if (backward) {
        const float dy = in.floats(3)[row], inverse = 1 / total;
        for (int i = 0; i < n; ++i) weights[i] = (weights[i] * inverse - p[i]) * dy;
      } else {
        out[row] = top + std::log(total) - dot(p, x, n);
      }
    });
  };
  return launch("CrossEntropy", backward ? logits.shape() : mx::Shape{rows}, mx::float32,
                std::move(inputs), work);
}

}  // namespace specdec
