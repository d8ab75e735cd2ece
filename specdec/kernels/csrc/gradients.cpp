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

namespace {

// One row of logits beside the distribution that it is compared with.
struct ComparedRow {
  const float *logits, *probs;
  int size;
  float* weights;   // exp(logits - top), which a gradient overwrites
  float top, total;  // of the logits, and of the weights
};

// Returns `value` of each row. Given a gradient, it returns the logits' gradient instead, which
// `backward` writes over each row's `weights`.
template <typename Value, typename Backward>
mx::array compare(const char* name, std::shared_ptr<Backend> backend, const mx::array& logits,
                  const mx::array& probs, const mx::array& picks,
                  const std::optional<mx::array>& gradient, Value value, Backward backward) {
  require_matrix("the logits", logits, -1, -1);
  const int rows = logits.shape(0), n = logits.shape(1);
  require_matrix("the distributions", probs, -1, n);
  require_vector("the picks", picks, mx::int32, rows);
  std::vector<mx::array> inputs = {logits, probs, picks};
  if (gradient) {
    require_vector("the gradient", *gradient, mx::float32, rows);
    inputs.push_back(*gradient);
  }
  const bool forward = !gradient;
  auto work = [=, count = probs.shape(0)](const Inputs& in, void* data) {
    const int* chosen = static_cast<const int*>(in.data[2]);
    require(std::all_of(chosen, chosen + rows, [=](int i) { return i >= 0 && i < count; }),
            "a pick is outside the distributions");
    float* out = static_cast<float*>(data);
    backend->pool.run(rows, [&](size_t row) {
      const float *x = in.floats(0) + row * n, *p = in.floats(1) + size_t(chosen[row]) * n;
      float* weights = forward ? scratch<struct Exponentials>(n) : out + row * n;
      const float top = x[backend->isa.argmax(x, n)];
      const ComparedRow own{x, p, n, weights, top, backend->isa.exp_shifted(x, top, 1, n, weights)};
      forward ? void(out[row] = value(own)) : backward(own, in.floats(3)[row]);
    });
  };
  return launch(name, forward ? mx::Shape{rows} : logits.shape(), mx::float32, std::move(inputs),
                work);
}

}  // namespace

mx::array cross_entropy(std::shared_ptr<Backend> backend, const mx::array& logits,
                        const mx::array& probs, const mx::array& picks,
                        const std::optional<mx::array>& gradient) {
  auto value = [](ComparedRow r) {
    return r.top + std::log(r.total) - dot(r.probs, r.logits, r.size);
  };
  auto backward = [](ComparedRow r, float dy) {
    const float inverse = 1 / r.total;
    for (int i = 0; i < r.size; ++i) r.weights[i] = (r.weights[i] * inverse - r.probs[i]) * dy;
  };
  return compare("CrossEntropy", backend, logits, probs, picks, gradient, value, backward);
}

mx::array overlap(std::shared_ptr<Backend> backend, const mx::array& logits, const mx::array& probs,
                  const mx::array& picks, const std::optional<mx::array>& gradient) {
  auto value = [](ComparedRow r) {
    const float inverse = 1 / r.total;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < r.size; ++i) sum += std::min(r.weights[i] * inverse, +r.probs[i]);
    return sum;
  };
  // Only where q is under p does it count, so d/dx_i = q_i * ([q_i < p_i] - the sum of such q).
  auto backward = [](ComparedRow r, float dy) {
    const float inverse = 1 / r.total;
    float* q = r.weights;
    float under = 0;
    for (int i = 0; i < r.size; ++i) q[i] *= inverse;
#pragma omp simd reduction(+ : under)
    for (int i = 0; i < r.size; ++i) under += q[i] * float(q[i] < r.probs[i]);
    for (int i = 0; i < r.size; ++i) q[i] *= (float(q[i] < r.probs[i]) - under) * dy;
  };
  return compare("Overlap", backend, logits, probs, picks, gradient, value, backward);
}

}  // namespace specdec
