#include "affine_encoder.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace specdec {
namespace {

constexpr int kGroupsInTask = 512;

struct Grid {
  float scale, bias;
};

// The grid starts at the group's extreme of larger size, and is stretched so that 0 is on it.
Grid fit_grid(const float* values, int size, int bits) {
  float low = INFINITY, high = -INFINITY;
#pragma omp simd reduction(min : low) reduction(max : high)
  for (int i = 0; i < size; ++i) {
    low = values[i] < low ? values[i] : low;
    high = values[i] > high ? values[i] : high;
  }
  const float gap = std::max((high - low) / ((1 << bits) - 1), 1e-7f);
  const Grid plain = std::abs(low) > std::abs(high) ? Grid{gap, low} : Grid{-gap, high};
  const float steps_to_zero = std::rint(plain.bias / plain.scale);
  return steps_to_zero ? Grid{plain.bias / steps_to_zero, plain.bias} : Grid{plain.scale, 0};
}

void write_codes(const float* values, int size, int bits, Grid grid, uint8_t* out) {
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the low bits
  const float largest = (1 << bits) - 1;
  uint8_t codes[kLargestGroup];
#pragma omp simd
  for (int i = 0; i < size; ++i) {
    const float steps = (values[i] - grid.bias) / grid.scale;
    const float positive = steps > 0 ? steps : 0;
    codes[i] = std::bit_cast<uint32_t>((positive < largest ? positive : largest) + kRounder);
  }
  for (int first = 0; first < size; first += 8) {  // eight codes fill `bits` bytes
    uint64_t eight = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) eight |= uint64_t(codes[first + i]) << i * bits;
    for (int byte = 0; byte < bits; ++byte) *out++ = eight >> 8 * byte;
  }
}

// The shape and type of some weights, which outlive their array.
struct Groups {
  Groups(const mx::array& weights, int bits) : is_bf16(weights.dtype() == mx::bfloat16) {
    require(
        weights.ndim() == 2 && weights.size() > 0 && (is_bf16 || weights.dtype() == mx::float32),
        "the weights to quantise must be a matrix of bfloat16 or float32");
    count = weights.shape(0), size = weights.shape(1);
    require((size == 32 || size == kLargestGroup) && bits >= 2 && bits <= 8,
            "cannot quantise groups of ", size, " to ", bits, " bits");
  }

  // Calls visit(group, its values as floats) for every group.
  template <typename Visit>
  void each(Pool& pool, const void* data, Visit visit) const {
    pool.run(divide_up(count, kGroupsInTask), [&](int task) {
      const size_t first = size_t(task) * kGroupsInTask;
      for (size_t group = first; group < std::min<size_t>(first + kGroupsInTask, count); ++group) {
        float widened[kLargestGroup];
        visit(group, read(data, group, widened));
      }
    });
  }

  const float* read(const void* data, size_t group, float* widened) const {
    if (!is_bf16) return static_cast<const float*>(data) + group * size;
    const uint16_t* halves = static_cast<const uint16_t*>(data) + group * size;
#pragma omp simd
    for (int i = 0; i < size; ++i) widened[i] = std::bit_cast<float>(uint32_t(halves[i]) << 16);
    return widened;
  }

  bool is_bf16;
  int count, size;
};

}  // namespace

mx::array affine_grids(std::shared_ptr<Backend> backend, const mx::array& weights, int bits) {
  const Groups groups(weights, bits);
  auto work = [=](const Inputs& in, void* out) {
    groups.each(backend->pool, in.data[0], [&](size_t group, const float* values) {
      static_cast<Grid*>(out)[group] = fit_grid(values, groups.size, bits);
    });
  };
  return launch("AffineGrids", {groups.count, 2}, mx::float32, {weights}, work);
}

mx::array searched_grids(std::shared_ptr<Backend> backend, const mx::array& weights,
                         const mx::array& importance, int bits, int dropped_bits) {
  const Groups groups(weights, bits);
  require_matrix("the importance", importance, -1, groups.size);
  const int in_row = importance.shape(0), rows = groups.count / in_row, lanes = backend->isa.lanes;
  require(groups.count % in_row == 0, "the importance must cover one row of the weights");
  require(dropped_bits >= 0 && dropped_bits <= 16, "cannot drop ", dropped_bits, " bits");
  auto work = [=](const Inputs& in, void* out) {
    backend->pool.run(divide_up(rows, lanes), [&](int task) {
      float* turned = scratch<struct Turned>((kLargestGroup + 2) * lanes);
      float *scales = turned + kLargestGroup * lanes, *biases = scales + lanes;
      for (int column = 0; column < in_row; ++column) {
        // Spare lanes repeat the last row.
        auto group_of = [&](int lane) {
          return size_t(std::min(task * lanes + lane, rows - 1)) * in_row + column;
        };
        for (int lane = 0; lane < lanes; ++lane) {
          float widened[kLargestGroup];
          const float* values = groups.read(in.data[0], group_of(lane), widened);
          for (int i = 0; i < groups.size; ++i) turned[i * lanes + lane] = values[i];
        }
        const float* shares = in.floats(1) + column * groups.size;
        const WeightedGroups weighted{turned, shares, groups.size, bits, dropped_bits};
        backend->isa.search_grids(weighted, scales, biases);
        for (int lane = 0; lane < lanes; ++lane) {
          static_cast<Grid*>(out)[group_of(lane)] = {scales[lane], biases[lane]};
        }
      }
    });
  };
  return launch("SearchedGrids", {groups.count, 2}, mx::float32, {weights, importance}, work);
}

mx::array affine_codes(std::shared_ptr<Backend> backend, const mx::array& weights,
                       const mx::array& grids, int bits) {
  const Groups groups(weights, bits);
  require_matrix("the grids", grids, groups.count, 2);
  const int bytes = groups.size * bits / 8;
  auto work = [=](const Inputs& in, void* out) {
    groups.each(backend->pool, in.data[0], [&](size_t group, const float* values) {
      write_codes(values, groups.size, bits, static_cast<const Grid*>(in.data[1])[group],
                  static_cast<uint8_t*>(out) + group * bytes);
    });
  };
  return launch("AffineCodes", {groups.count, bytes / 4}, mx::uint32, {weights, grids}, work);
}

}  // namespace specdec
