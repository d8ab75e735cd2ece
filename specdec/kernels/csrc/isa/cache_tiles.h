// Attention's two products, straight from a cache of floats or of codes.
//
// A tile of few queries takes several panels at once, or each sum would wait for its last term.
#pragma once

#include "coded_cache.h"

namespace specdec {
namespace {

// Bits is 8 or 4 for codes, and 16 or 32 for floats.
template <int Bits>
constexpr bool kCoded = Bits <= 8;

struct PanelVectors {
  Floats left, right;
};

// So many panels' sums leave registers to spare, for several panels' keys or for unpacking.
constexpr int kRoomyTile = std::bit_floor(unsigned(kTileRows));

// Calls body.operator()<Count>() with the most panels that so many queries have registers for.
// They span no more than one group of dimensions.
template <int Count = 1, typename Body>
inline void with_panel_count(int queries, Body&& body) {
  if constexpr (2 * Count <= kRoomyTile && 2 * Count * kPanel <= kCacheGroup) {
    if (2 * Count * queries <= kRoomyTile) return with_panel_count<2 * Count>(queries, body);
  }
  body.template operator()<Count>();
}

template <int Bits, int Count>
constexpr int kTileQueries = Count > 1 || Bits == 4 ? kRoomyTile / Count : kTileRows;

template <int Bits>
inline PanelVectors read_floats(const uint8_t* at) {
  constexpr Format kFormat = Bits == 16 ? Format::f16 : Format::f32;
  return {load_floats(kFormat, at), load_floats(kFormat, at + kLanes * Bits / 8)};
}

inline PanelVectors as_floats(Words left, Words right) {
  return {__builtin_convertvector(Ints(left), Floats),
          __builtin_convertvector(Ints(right), Floats)};
}

// sums[query] += x[query] * vectors
template <int Rows>
[[gnu::always_inline]] inline void add_panel(const float* x, size_t x_stride, PanelVectors vectors,
                                             PanelVectors (&sums)[Rows]) {
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
    const Floats value = splat(x[row * x_stride]);
    sums[row].left = fma(value, vectors.left, sums[row].left);
    sums[row].right = fma(value, vectors.right, sums[row].right);
  }
}

// One dimension of a panel's keys. A coded panel gives its bare codes, and at 4 bits `odd` picks
// the dimension after the even `d`.
template <int Bits>
inline PanelVectors read_keys(const uint8_t* keys, int d, int odd) {
  const uint8_t* at = keys + size_t(d) * (kPanel * Bits / 8);
  if constexpr (!kCoded<Bits>) return read_floats<Bits>(at);
  const Words left = load_bytes(at), right = load_bytes(at + kLanes);
  if constexpr (Bits == 8) return as_floats(left, right);
  return odd ? as_floats(left >> 4, right >> 4) : as_floats(left & 15, right & 15);
}

// sums[panel][query] = the dot products over the dimensions from `first` to `end`.
template <int Bits, int Count, int Rows>
[[gnu::always_inline]] inline void dot_keys(const uint8_t* keys, size_t panel_bytes, const float* x,
                                            size_t x_stride, int first, int end,
                                            PanelVectors (&sums)[Count][Rows]) {
  auto add = [&](int d, int odd) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      add_panel(x + d + odd, x_stride, read_keys<Bits>(keys + i * panel_bytes, d, odd), sums[i]);
    }
  };
  constexpr int kStep = Bits == 4 ? 2 : 1;  // dimensions in a byte
  int d = first;
#pragma GCC unroll 1
  for (; d + kStep <= end; d += kStep) {
    add(d, 0);
    if (Bits == 4) add(d, 1);
  }
  if (Bits == 4 && d < end) add(d, 0);
}

// The scores of queries from `first` on. A key is scale * code + bias, so a group of its
// dimensions adds scale * dot(query, codes) + bias * sum(query).
template <int Bits, int Count, int Rows>
void score_tile(const HeadCache& cache, const uint8_t* keys, int slot, const Queries& q,
                int first) {
  const size_t panel_bytes = kPanel * cache.key_bytes;
  const float* x = q.vectors + first * cache.padded_dim;
  const int groups = kCoded<Bits> ? cache_groups(cache.dim) : 1;
  const size_t range_bytes = kCoded<Bits> ? 4 * kPanel : 0;
  for (int group = 0; group < groups; ++group) {
    const int start = group * kCacheGroup;
    const int end = group + 1 < groups ? start + kCacheGroup : cache.dim;
    PanelVectors sums[Count][Rows] = {};
    dot_keys<Bits>(keys + groups * range_bytes, panel_bytes, x, cache.padded_dim, start, end, sums);
#pragma GCC unroll 16
    for (int n = 0; n < Count * Rows; ++n) {
      const int panel = n / Rows, query = first + n % Rows;
      float* scores = q.scores + query * q.score_stride + slot + panel * kPanel;
      auto [left, right] = sums[panel][n % Rows];
      if constexpr (kCoded<Bits>) {
        const uint8_t* ranges = keys + panel * panel_bytes + group * range_bytes;
        const PanelVectors scales = read_floats<16>(ranges);
        const PanelVectors biases = read_floats<16>(ranges + 2 * kPanel);
        const float total = q.group_sums[query * groups + group];
        left = fma(left, scales.left, biases.left * total);
        right = fma(right, scales.right, biases.right * total);
        if (group) left += load<Floats>(scores), right += load<Floats>(scores + kLanes);
      }
      store(scores, left);
      store(scores + kLanes, right);
    }
  }
}

// Some slots' values, which lie side by side.
struct ValueRun {
  const uint8_t* values;
  size_t row_bytes;
  int slot, length;
};

// The panels of one slot's values, from `column` to the end of its group at most.
template <int Bits>
class ValueReader {
 public:
  ValueReader(const uint8_t* row, int padded_dim, int column) : at_(row + column * Bits / 8) {
    if constexpr (kCoded<Bits>) {
      const Words halves = splat_word(row + 4 * (column / kCacheGroup));
      const Floats range = load_f16(&halves);
      scale_ = splat(range[0]), bias_ = splat(range[1]);
      at_ += 4 * cache_groups(padded_dim);
    }
  }

  PanelVectors operator[](int panel) const {
    const uint8_t* at = at_ + panel * (kPanel * Bits / 8);
    if constexpr (!kCoded<Bits>) return read_floats<Bits>(at);
    const Words bytes = load_bytes(at);
    const auto [left, right] =
        Bits == 8 ? as_floats(bytes, load_bytes(at + kLanes)) : as_floats(bytes & 15, bytes >> 4);
    return {fma(left, scale_, bias_), fma(right, scale_, bias_)};
  }

 private:
  const uint8_t* at_;
  Floats scale_, bias_;
};

// The same values as floats, in `out`, so that several tiles need not each decode them.
template <int Bits>
ValueRun expand_values(const ValueRun& run, int padded_dim, float* out) {
  float* to = out;
  for (int k = 0; k < run.length; ++k) {
    for (int column = 0; column < padded_dim; column += kCacheGroup) {
      const ValueReader<Bits> values(run.values + k * run.row_bytes, padded_dim, column);
      for (int i = 0; i < smaller(kCacheGroup, padded_dim - column) / kPanel; ++i, to += kPanel) {
        const auto [left, right] = values[i];
        store(to, left), store(to + kLanes, right);
      }
    }
  }
  return {reinterpret_cast<uint8_t*>(out), padded_dim * sizeof(float), run.slot, run.length};
}

// Adds a run's weighted values to the results of queries from `first` on, in the order of slots.
template <int Bits, int Count, int Rows>
void value_tile(const HeadCache& cache, const ValueRun& run, int column, const Queries& q,
                int first) {
  auto result = [&](int n) {
    return q.out + (first + n % Rows) * cache.padded_dim + column + n / Rows * kPanel;
  };
  PanelVectors sums[Count][Rows];
#pragma GCC unroll 16
  for (int n = 0; n < Count * Rows; ++n) {
    sums[n / Rows][n % Rows] = {load<Floats>(result(n)), load<Floats>(result(n) + kLanes)};
  }
  const float* weights = q.scores + first * q.score_stride + run.slot;
  const uint8_t* row = run.values;
#pragma GCC unroll 1
  for (int k = 0; k < run.length; ++k, row += run.row_bytes) {
    const ValueReader<Bits> values(row, cache.padded_dim, column);
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) add_panel(weights + k, q.score_stride, values[i], sums[i]);
  }
#pragma GCC unroll 16
  for (int n = 0; n < Count * Rows; ++n) {
    store(result(n), sums[n / Rows][n % Rows].left);
    store(result(n) + kLanes, sums[n / Rows][n % Rows].right);
  }
}

}  // namespace
}  // namespace specdec
