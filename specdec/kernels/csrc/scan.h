// A linear recurrence, as in Mamba-2 and the gated delta rule, on a state that the caller keeps.
#pragma once

#include "backend.h"

namespace specdec {

// `ScanStep` has the rule. All are float32:
//   queries, keys: (rows, key heads, key_dim)    values: (rows, heads, value_dim)
//   decays: (rows, heads, key_dim or 1)          betas: (rows, heads)
//   state: (heads, value_dim, key_dim)
// Returns a vector: the new state, and then the outputs, in the shape of the values.
inline mx::array scan(std::shared_ptr<Backend> backend, const mx::array& queries,
                      const mx::array& keys, const mx::array& values, const mx::array& decays,
                      const mx::array& state, const std::optional<mx::array>& betas) {
  require(keys.ndim() == 3 && values.ndim() == 3 && decays.ndim() == 3 && keys.size() > 0 &&
              values.size() > 0,
          "a scan takes (rows, heads, size) arrays");
  const int rows = keys.shape(0), key_heads = keys.shape(1), key_dim = keys.shape(2);
  const int heads = values.shape(1), value_dim = values.shape(2), rates = decays.shape(2);
  std::vector<mx::array> inputs = {queries, keys, values, decays, state};
  if (betas) inputs.push_back(*betas);
  const mx::Shape shapes[] = {keys.shape(),
                              keys.shape(),
                              {rows, heads, value_dim},
                              {rows, heads, rates == 1 ? 1 : key_dim},
                              {heads, value_dim, key_dim},
                              {rows, heads}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].dtype() == mx::float32 && inputs[i].shape() == shapes[i], "a scan's input ", i,
            " must be float32 of shape ", shapes[i]);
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
        backend->isa.scan_step(
            {key_dim, value_dim, in.floats(0) + key_at, in.floats(1) + key_at,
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
