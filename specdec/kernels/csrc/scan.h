// The convolution and recurrence of Mamba-2 and the gated delta rule. The caller keeps the state.
#pragma once

#include "rowwise.h"

namespace specdec {

// Convolves each channel alone. x: (1, rows + taps - 1, channels), weight: (channels, taps, 1)
inline mx::array depthwise(std::shared_ptr<Backend> backend, const mx::array& x,
                           const mx::array& weight) {
  require(x.ndim() == 3 && weight.ndim() == 3 && weight.size() > 0 && x.shape(0) == 1 &&
              x.shape(1) >= weight.shape(1) && x.shape(2) == weight.shape(0) &&
              weight.shape(2) == 1 && x.dtype() == mx::float32 && weight.dtype() == mx::float32,
          "cannot convolve ", x.shape(), " with ", weight.shape(), ", or not in float32");
  const int n = x.shape(2), taps = weight.shape(1), rows = x.shape(1) - taps + 1;
  auto work = [=](const Inputs& in, void* out) {
    each_row(backend->pool, rows, n, [&](size_t row) {
      const float *from = in.floats(0) + row * n, *w = in.floats(1);
      float* y = static_cast<float*>(out) + row * n;
      std::fill_n(y, n, 0.0f);
      for (int tap = 0; tap < taps; ++tap, from += n) {
        for (int i = 0; i < n; ++i) y[i] += from[i] * w[i * taps + tap];
      }
    });
  };
  return launch("Depthwise", {1, rows, n}, mx::float32, {x, weight}, work);
}

// `ScanStep` has the rule. All are float32, with a batch of one:
//   queries, keys: (1, rows, key heads, key_dim)    values: (1, rows, heads, value_dim)
//   decays: (1, rows, heads, key_dim or 1)          betas: (1, rows, heads)
//   state: (1, heads, value_dim, key_dim)
// Returns a vector: the new state, and then the outputs, in the shape of the values.
inline mx::array scan(std::shared_ptr<Backend> backend, const mx::array& queries,
                      const mx::array& keys, const mx::array& values, const mx::array& decays,
                      const mx::array& state, const std::optional<mx::array>& betas) {
  require(keys.ndim() == 4 && values.ndim() == 4 && decays.ndim() == 4 && keys.size() > 0 &&
              values.size() > 0,
          "a scan takes (1, rows, heads, size) arrays");
  const int rows = keys.shape(1), key_heads = keys.shape(2), key_dim = keys.shape(3);
  const int heads = values.shape(2), value_dim = values.shape(3), rates = decays.shape(3);
  std::vector<mx::array> inputs = {queries, keys, values, decays, state};
  if (betas) inputs.push_back(*betas);
  const mx::Shape key_shape = {1, rows, key_heads, key_dim};
  const mx::Shape shapes[] = {key_shape,
                              key_shape,
                              {1, rows, heads, value_dim},
                              {1, rows, heads, rates == 1 ? 1 : key_dim},
                              {1, heads, value_dim, key_dim},
                              {1, rows, heads}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].dtype() == mx::float32 && inputs[i].shape() == shapes[i], "a scan's input ",
            i, " must be float32 of shape ", shapes[i]);
  }
  require(heads % key_heads == 0, "heads must be a multiple of the key heads");

  const size_t head_size = size_t(value_dim) * key_dim;
  auto work = [=](const Inputs& in, void* out) {
    float* states = static_cast<float*>(out);
    backend->pool.run(heads, [&](int head) {
      float *to = states + head * head_size, *spread = scratch<struct Decays>(key_dim);
      const float* from = in.floats(4) + head * head_size;
      for (size_t row = 0; row < size_t(rows); ++row, from = to) {
        const size_t at = row * heads + head, key_at = at / (heads / key_heads) * key_dim;
        const float* decay = in.floats(3) + at * rates;
        if (rates == 1) std::fill_n(spread, key_dim, *decay);
        backend->isa.scan_step({key_dim, value_dim, in.floats(0) + key_at, in.floats(1) + key_at,
                                in.floats(2) + at * value_dim, rates == 1 ? spread : decay,
                                in.data.size() > 5 ? in.floats(5) + at : nullptr,
                                states + heads * head_size + at * value_dim},
                               from, to);
      }
    });
  };
  return launch("Scan", {int(state.size() + values.size())}, mx::float32, std::move(inputs), work);
}

}  // namespace specdec
