// Keys and values of 8 or 4 bits, affine, in groups of 64 dimensions. A range is a float16 scale
// and bias. No byte is shared between slots, so a slot can be rewritten or moved alone.
//   a panel of keys:  ranges[group][scale or bias][slot], codes[dimension or pair of them][slot]
//   a row of values:  ranges[group], codes; at 4 bits a byte pairs columns that are kLanes apart
#pragma once

#include "dense.h"
#include "rowwise.h"

namespace specdec {
namespace {

// Rounds up to 64 values to codes, and returns their range.
inline Halves encode_group(const float* x, int n, int bits, uint8_t* codes) {
  Floats low = splat(x[0]), high = low;
  for (int i = 0; i < n; i += kLanes) {
    const Floats some = load_some(x + i, n - i, x[0]);
    low = min(low, some), high = max(high, some);
  }
  const float largest = (1 << bits) - 1, least = fold(low, min);
  const Halves range = to_f16(Floats{(lane_max(high) - least) / largest, least});
  const Floats stored = load_f16(&range);
  const float inverse = stored[0] > 0 ? 1 / stored[0] : 0;
  for (int i = 0; i < n; i += kLanes) {
    const Floats steps = (load_some(x + i, n - i) - stored[1]) * inverse;
    store(codes + i, low_bytes(Words(min(max(steps, Floats{}), splat(largest)) + kRounder)));
  }
  return range;
}

void store_coded(const HeadCache& cache, uint8_t* keys, int lane, uint8_t* values, const float* key,
                 const float* value) {
  const int groups = cache_groups(cache.dim), pair = cache.bits == 4;
  for (int group = 0; group < groups; ++group) {
    const int first = kCacheGroup * group, n = smaller(kCacheGroup, cache.dim - first);
    uint8_t codes[kCacheGroup] = {};
    Halves range = encode_group(key + first, n, cache.bits, codes);
    for (int i = 0; i < 2; ++i)
      store<uint16_t>(keys + 2 * ((2 * group + i) * kPanel + lane), range[i]);
    uint8_t* to = keys + (4 * groups + (first >> pair)) * kPanel + lane;
    for (int i = 0; i < n; i += 1 + pair, to += kPanel)
      *to = pair ? codes[i] | codes[i + 1] << 4 : codes[i];

    range = encode_group(value + first, n, cache.bits, codes);
    std::memcpy(values + 4 * group, &range, 4);
    to = values + 4 * groups + (first >> pair);
    for (int i = 0; i < n; i += kPanel, to += kPanel >> pair) {
      const Octets left = load<Octets>(codes + i), right = load<Octets>(codes + i + kLanes);
      pair ? store(to, left | right << 4) : (store(to, left), store(to + kLanes, right));
    }
  }
}

void move_coded_key(const HeadCache& cache, const uint8_t* from, int from_lane, uint8_t* to,
                    int lane) {
  const size_t header = 4 * cache_groups(cache.dim) * kPanel;
  for (size_t at = 0; at < header; at += 2 * kPanel) {
    std::memcpy(to + at + 2 * lane, from + at + 2 * from_lane, 2);
  }
  for (size_t at = header; at < cache.key_bytes * kPanel; at += kPanel)
    to[at + lane] = from[at + from_lane];
}

}  // namespace
}  // namespace specdec
