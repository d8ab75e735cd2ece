// Attention of a few queries over one KV head, reading the keys and the values once.
//
// A query's result does not depend on the other queries or on rows it cannot see: a score is
// summed within one lane, hidden slots get a weight of exactly 0, values are added in the order
// of their positions, and the softmax's sum picks its lane by position, not by slot.
// 0 times NaN is NaN, so no stored value is ever NaN or infinite: see `spoil_slot`.
#pragma once

#include "coded_cache.h"

namespace specdec {
namespace {

inline uint8_t* key_panel(const HeadCache& cache, int slot) {
  const size_t first = slot % kPageSlots / kPanel * kPanel;
  return cache.pages[slot / kPageSlots] + cache.offset + first * cache.key_bytes;
}

inline uint8_t* value_row(const HeadCache& cache, int slot) {
  const size_t at = kPageSlots * cache.key_bytes + slot % kPageSlots * cache.value_bytes;
  return cache.pages[slot / kPageSlots] + cache.offset + at;
}

template <typename Element, typename Convert>
void store_slot(const HeadCache& cache, int slot, const float* key, const float* value,
                Convert convert) {
  auto* keys = reinterpret_cast<Element*>(key_panel(cache, slot)) + slot % kPanel;
  auto* values = reinterpret_cast<Element*>(value_row(cache, slot));
  for (int i = 0; i < cache.dim; i += kLanes) {
    const int count = smaller(kLanes, cache.dim - i);
    const auto converted = convert(load_some(key + i, count));
    for (int lane = 0; lane < count; ++lane) keys[(i + lane) * kPanel] = converted[lane];
    store(values + i, convert(load_some(value + i, count)));
  }
}

// For a key or a value that the cache cannot hold. A query that sees the slot gets a score of NaN,
// and so a result of NaN. For any other query the mask replaces that score, and the value is 0.
void spoil_slot(const HeadCache& cache, int slot, bool halves) {
  constexpr uint16_t kHalfNaN = 0x7e00;
  // A panel starts with its slots' first dimensions, or with their first scales.
  uint8_t* first = key_panel(cache, slot) + slot % kPanel * (halves ? 2 : 4);
  halves ? store(first, kHalfNaN) : store(first, kNaN);
  std::memset(value_row(cache, slot), 0, cache.value_bytes);
}

void store_kv(const HeadCache& cache, int slot, const float* key, const float* value) {
  const bool halves = cache.bits || cache.format == Format::f16;
  const float most = halves ? 65504.0f : __FLT_MAX__;
  if (!all_within(key, cache.dim, -most, most) || !all_within(value, cache.dim, -most, most)) {
    spoil_slot(cache, slot, halves);
  } else if (cache.bits) {
    store_coded(cache, key_panel(cache, slot), slot % kPanel, value_row(cache, slot), key, value);
  } else if (cache.format == Format::f32) {
    store_slot<float>(cache, slot, key, value, [](Floats x) { return x; });
  } else {
    store_slot<uint16_t>(cache, slot, key, value, [](Floats x) { return to_f16(x); });
  }
}

void move_kv(const HeadCache& cache, int from, int to) {
  std::memcpy(value_row(cache, to), value_row(cache, from), cache.value_bytes);
  uint8_t *source = key_panel(cache, from), *target = key_panel(cache, to);
  if (cache.bits) return move_coded_key(cache, source, from % kPanel, target, to % kPanel);
  const size_t bytes = bytes_of(cache.format);
  for (size_t at = 0; at < cache.key_bytes * kPanel; at += kPanel * bytes) {
    std::memcpy(target + at + to % kPanel * bytes, source + at + from % kPanel * bytes, bytes);
  }
}

inline int position_of(const Ancestry& rows, int slot) {
  return slot < rows.straight ? slot : rows.positions[slot - rows.committed];
}

inline int oldest_seen(const Ancestry& rows, int slot, int window) {
  return window ? larger(0, position_of(rows, slot) - window + 1) : 0;
}

// Hides all of [begin, end) but the row at `slot` and those of its ancestors inside the window.
void mask(const Ancestry& rows, const Queries& q, int slot, int begin, int end, float* scores) {
  const int oldest = oldest_seen(rows, slot, q.window);
  auto hide = [&](int from, int to) {
    for (int i = larger(from, begin); i < to; ++i) scores[i] = -kInfinity;
  };
  for (; slot >= rows.straight; slot = rows.committed + rows.parents[slot - rows.committed]) {
    hide(position_of(rows, slot) < oldest ? slot : slot + 1, end);
    end = slot;
  }
  hide(larger(slot + 1, q.horizon), end);
  hide(begin, smaller(oldest, slot + 1));
}

// The first slot from `slot` on that a view does not hide.
inline int next_visible(const Ancestry& rows, const Queries& q, int slot) {
  if (!q.visible || slot >= rows.committed) return slot;
  const void* next = std::memchr(q.visible + slot, 1, rows.committed - slot);
  return next ? static_cast<const uint8_t*>(next) - q.visible : rows.committed;
}

// The scores of a panel that was skipped are stale, and are replaced too.
void mask_view(const uint8_t* visible, int begin, int end, float* scores) {
#pragma omp simd
  for (int slot = begin; slot < end; ++slot) {
    const float score = scores[slot];
    scores[slot] = visible[slot] ? score : -kInfinity;
  }
}

// Turns scores into weights in place, and returns their sum.
float softmax(const Ancestry& rows, int begin, int last, int end, float* scores) {
  const float top = row_max(scores + begin, end - begin);
  Floats sum{};
  for (int slot = begin; slot < end; slot += kLanes) {
    const Floats weights = exp(load<Floats>(scores + slot) - top);
    store(scores + slot, weights);
    if (slot + kLanes <= rows.straight) {
      sum += weights;
      continue;
    }
    for (int i = slot; i < smaller(slot + kLanes, last + 1); ++i) {
      sum[position_of(rows, i) % kLanes] += scores[i];
    }
  }
  return lane_sum(sum);
}

// shares[position / chunk] += weight / total
void tally(const Ancestry& rows, int begin, int last, const float* weights, float total, int chunk,
           float* shares) {
  const int straight = smaller(rows.straight, last + 1);
  for (int slot = begin, i = begin / chunk, end; slot < straight; slot = end, ++i) {
    end = smaller((i + 1) * chunk, straight);
    Floats sum{};
    for (int at = slot; at < end; at += kLanes) sum += load_some(weights + at, end - at);
    shares[i] = lane_sum(sum) / total;
  }
  for (int slot = straight; slot <= last; ++slot) {
    shares[position_of(rows, slot) / chunk] += weights[slot] / total;
  }
}

inline void prefetch(const uint8_t* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + at);
}

// A coded cache is expanded into L1 a little at a time, once for all the queries.
template <Format F, int Bits = 0>
void attend_in(const HeadCache& cache, const Ancestry& rows, const Queries& q) {
  constexpr size_t kBytes = bytes_of(F);
  const auto* expanded = reinterpret_cast<const uint8_t*>(q.expanded);
  int oldest = rows.straight, last = q.horizon - 1;
  for (int i = 0; i < q.count; ++i) {
    oldest = smaller(oldest, oldest_seen(rows, q.slots[i], q.window));
    last = larger(last, q.slots[i]);
  }
  const int begin = oldest / kPanel * kPanel, end = (last / kPanel + 1) * kPanel;

  const int first = next_visible(rows, q, oldest);
  for (int slot = first / kPanel * kPanel, next; slot < end; slot = next) {
    next = next_visible(rows, q, slot + kPanel) / kPanel * kPanel;
    prefetch(next < end ? key_panel(cache, next) : value_row(cache, first),
             kPanel * cache.key_bytes);
    if constexpr (Bits) expand_keys<Bits>(key_panel(cache, slot), cache.dim, q.expanded);
    multiply<F, false>(q.count, q.vectors, cache.padded_dim,
                       Bits ? expanded : key_panel(cache, slot), kPanel * kBytes, cache.dim,
                       q.scores + slot, q.score_stride);
  }

  float totals[kMaxQueries];
  for (int i = 0; i < q.count; ++i) {
    float* scores = q.scores + i * q.score_stride;
    mask(rows, q, q.slots[i], begin, end, scores);
    if (q.visible) mask_view(q.visible, begin, rows.committed, scores);
    totals[i] = softmax(rows, begin, last, end, scores);
    if (q.chunk) tally(rows, begin, last, scores, totals[i], q.chunk, q.shares[i]);
  }

  // Values go in short runs, each of which stays in L1 while its columns are visited.
  constexpr int kRun = 16;
  const size_t row_bytes = cache.padded_dim * kBytes;
  std::memset(q.out, 0, sizeof(float) * q.count * cache.padded_dim);
  for (int slot = first, next; slot <= last; slot = next) {
    const int run = smaller(kRun - slot % kRun, last + 1 - slot);
    next = next_visible(rows, q, slot + run);
    const uint8_t* values = Bits ? expanded : value_row(cache, slot);
    if (next <= last) prefetch(value_row(cache, next), kRun * cache.value_bytes);
    if constexpr (Bits) expand_values<Bits>(cache, value_row(cache, slot), run, q.expanded);
    for (int column = 0; column < cache.padded_dim; column += kPanel) {
      multiply<F, true>(q.count, q.scores + slot, q.score_stride, values + column * kBytes,
                        row_bytes, run, q.out + column, cache.padded_dim);
    }
  }
  for (int i = 0; i < q.count; ++i) {
    float* out = q.out + i * cache.padded_dim;
    for (int d = 0; d < cache.dim; d += kLanes) store(out + d, load<Floats>(out + d) / totals[i]);
  }
}

void attend(const HeadCache& cache, const Ancestry& rows, const Queries& queries) {
  if (cache.bits == 8) {
    attend_in<Format::f32, 8>(cache, rows, queries);
  } else if (cache.bits == 4) {
    attend_in<Format::f32, 4>(cache, rows, queries);
  } else if (cache.format == Format::f32) {
    attend_in<Format::f32>(cache, rows, queries);
  } else {
    attend_in<Format::f16>(cache, rows, queries);
  }
}

}  // namespace
}  // namespace specdec
