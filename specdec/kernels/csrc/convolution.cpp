#include "convolution.h"

#include <algorithm>

#include "loops.h"

namespace specdec {
namespace {

struct Convolution {
  int rows, channels, taps, groups;

  int group_size() const { return channels / groups; }
  int reach(const Inputs& in, int row) const {
    return std::min({taps - 1, row, static_cast<const int32_t*>(in.data[3])[row]}) + 1;
  }

  // sum += (the kernel of `row` at `tap`) * x
  void add(const Inputs& in, size_t row, int tap, const float* x, float* __restrict sum) const {
    const float* base = in.floats(1) + tap * channels;
    const float* delta = in.floats(2) + (row * taps + tap) * groups;
    for (int group = 0, size = group_size(); group < groups; ++group) {
      const float own = delta[group];
      for (int c = group * size; c < (group + 1) * size; ++c) sum[c] += (base[c] + own) * x[c];
    }
  }

  void forward(Pool& pool, const Inputs& in, float* y) const {
    pool.run(rows, [&](size_t row) {
      std::fill_n(y + row * channels, channels, 0.0f);
      for (int t = 0; t < reach(in, row); ++t) {
        add(in, row, t, in.floats(0) + (row - t) * channels, y + row * channels);
      }
    });
  }

  // On one thread, since every row adds to the base's gradient.
  void backward(const Inputs& in, float* dx) const {
    float *d_base = dx + size_t(rows) * channels, *d_delta = d_base + taps * channels;
    std::fill_n(d_base, taps * (channels + size_t(rows) * groups), 0.0f);
    float* products = scratch<struct Products>(channels);
    for (size_t row = 0; row < size_t(rows); ++row) {
      const float* dy = in.floats(4) + row * channels;
      std::fill_n(dx + row * channels, channels, 0.0f);
      for (int t = 0; t < reach(in, row); ++t) {
        add(in, row, t, dy, dx + (row - t) * channels);
        const float* x = in.floats(0) + (row - t) * channels;
        std::transform(x, x + channels, dy, products, std::multiplies());
        add_scaled(1, products, channels, d_base + t * channels);
        float* sums = d_delta + (row * taps + t) * groups;
        for (int i = 0, size = group_size(); i < size; ++i) {
          for (int group = 0; group < groups; ++group) sums[group] += products[group * size + i];
        }
      }
    }
  }
};

}  // namespace

mx::array convolve(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& base,
                   const mx::array& delta, const mx::array& slots,
                   const std::optional<mx::array>& gradient) {
  require_matrix("a convolution's input", x, -1, -1);
  const int rows = x.shape(0), channels = x.shape(1);
  require_matrix("a convolution's kernel", base, -1, channels);
  require_matrix("a convolution's adjustments", delta, rows, -1);
  const int taps = base.shape(0), groups = delta.shape(1) / taps;
  require(delta.shape(1) % taps == 0 && channels % groups == 0,
          "a convolution needs whole groups of channels");
  require_vector("the slots", slots, mx::int32, rows);
  const Convolution c{rows, channels, taps, groups};
  if (!gradient) {
    return launch("Convolve", x.shape(), mx::float32, {x, base, delta, slots},
                  [=](const Inputs& in, void* out) {
                    c.forward(backend->pool, in, static_cast<float*>(out));
                  });
  }
  require_matrix("the gradient", *gradient, rows, channels);
  return launch("ConvolveGradient", {int(x.size() + base.size() + delta.size())}, mx::float32,
                {x, base, delta, slots, *gradient},
                [=](const Inputs& in, void* out) { c.backward(in, static_cast<float*>(out)); });
}

}  // namespace specdec
