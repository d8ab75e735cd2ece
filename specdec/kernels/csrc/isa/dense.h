// The floating-point tile that dense projections, attention and training share.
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

// out[row][channel of one panel] (+)= x[row][:depth] * w, a tile of rows at a time.
template <Format F, bool Add>
void multiply(int count, const float* x, size_t x_stride, const uint8_t* w, size_t w_stride,
              int depth, float* out, size_t out_stride, size_t x_step = 1) {
  for (int first = 0, rows; first < count; first += rows) {
    // The last two tiles are evened out, since a tile of very few rows is bound by FMA latency.
    const int left = count - first;
    rows = left <= kTileRows ? left : smaller(kTileRows, (left + 1) / 2);
    with_constant<kTileRows>(rows, [&]<int Rows>() {
      auto at = [&](int row, int half) { return out + (first + row) * out_stride + half * kLanes; };
      Floats sums[Rows][2];
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) {
        sums[i / 2][i % 2] = Add ? load<Floats>(at(i / 2, i % 2)) : Floats{};
      }
      accumulate<F>(x + first * x_stride, x_stride, w, w_stride, depth, sums, x_step);
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) store(at(i / 2, i % 2), sums[i / 2][i % 2]);
    });
  }
}

}  // namespace
}  // namespace specdec
