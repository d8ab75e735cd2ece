// The floating-point tile that dense projections and training share.
#pragma once

#include "vectors.h"

namespace specdec {
namespace {

inline Floats load_floats(Format format, const uint8_t* from) {
  if (format == Format::bf16) return Floats(load_halves(from) << 16);
  if (format == Format::f16) return load_f16(from);
  return load<Floats>(from);
}

// sums[row][channel] += x[row][k] * w[k][channel], for k rising, over one panel of channels.
template <Format F, int Rows>
inline void accumulate(const float* x, size_t x_stride, const uint8_t* w, size_t w_stride,
                       int depth, Floats (&sums)[Rows][2], size_t x_step = 1) {
  for (int k = 0; k < depth; ++k, w += w_stride) {
    const Floats left = load_floats(F, w), right = load_floats(F, w + kLanes * bytes_of(F));
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Floats value = splat(x[row * x_stride + k * x_step]);
      sums[row][0] = fma(value, left, sums[row][0]);
      sums[row][1] = fma(value, right, sums[row][1]);
    }
  }
}

// Calls body.operator()<Rows>(first) for each tile of `count` rows. The last two tiles are evened
// out, since a tile of very few rows is bound by FMA latency.
template <int Most, typename Body>
inline void for_each_tile(int count, Body&& body) {
  for (int first = 0, rows; first < count; first += rows) {
    const int left = count - first;
    rows = left <= Most ? left : smaller(Most, (left + 1) / 2);
    with_constant<Most>(rows, [&]<int Rows>() { body.template operator()<Rows>(first); });
  }
}

}  // namespace
}  // namespace specdec
