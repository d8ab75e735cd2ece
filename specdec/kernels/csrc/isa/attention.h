// Attention of a few queries over one KV head, reading the keys and the values once.
//
// A query's result does not depend on the other queries or on rows it cannot see: a score is
// summed within one lane, hidden slots get a weight of exactly 0, values are added in the order
// of their positions, and the softmax's sum picks its lane by position, not by slot.
// 0 times NaN is NaN, so no stored value is ever NaN or infinite: see `spoil_slot`.
#pragma once

#include "cache_fetcher.h"
#include "cache_tiles.h"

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

// Turns the scores from `first` to `last` into weights in place, and adds those to `sum`.
inline void weigh(const Ancestry& rows, int first, int last, float top, float* scores,
                  Floats& sum) {
  for (int slot = first / kLanes * kLanes; slot <= last; slot += kLanes) {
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

void sum_groups(const HeadCache& cache, const Queries& q) {
  float* sums = q.group_sums;
  for (int i = 0; i < q.count; ++i) {
    const float* query = q.vectors + i * cache.padded_dim;
    for (int start = 0; start < cache.dim; start += kCacheGroup) {
      const int end = smaller(start + kCacheGroup, cache.dim);
      Floats sum{};
      for (int d = start; d < end; d += kLanes) sum += load_some(query + d, end - d);
      *sums++ = lane_sum(sum);
    }
  }
}

// The scores of the panels from `begin` to `end`, which lie in one page.
template <int Bits, int Count>
void score_keys(const HeadCache& cache, int begin, int end, const Queries& q) {
  if (end - begin == Count * kPanel) {
    return for_each_tile<kTileQueries<Bits, Count>>(q.count, [&]<int Rows>(int first) {
      score_tile<Bits, Count, Rows>(cache, key_panel(cache, begin), begin, q, first);
    });
  }
  if constexpr (Count > 1) {
    for (int slot = begin; slot < end; slot += kPanel) {
      score_keys<Bits, 1>(cache, slot, slot + kPanel, q);
    }
  }
}

template <int Bits, int Count>
void add_values(const HeadCache& cache, const ValueRun& run, int column, const Queries& q) {
  for (; column + Count * kPanel <= cache.padded_dim; column += Count * kPanel) {
    for_each_tile<kTileQueries<Bits, Count>>(q.count, [&]<int Rows>(int first) {
      value_tile<Bits, Count, Rows>(cache, run, column, q, first);
    });
  }
  if constexpr (Count > 1) {
    if (column < cache.padded_dim) add_values<Bits, 1>(cache, run, column, q);
  }
}

template <int Bits, int Count>
void attend_in(const HeadCache& cache, const Ancestry& rows, const Queries& q) {
  int oldest = rows.straight, last = q.horizon - 1;
  for (int i = 0; i < q.count; ++i) {
    oldest = smaller(oldest, oldest_seen(rows, q.slots[i], q.window));
    last = larger(last, q.slots[i]);
  }
  const int first = next_visible(rows, q, oldest);
  const int begin = first / kPanel * kPanel, end = (last / kPanel + 1) * kPanel;
  if constexpr (kCoded<Bits>) sum_groups(cache, q);

  // A view jumps about, so there each step fetches only the next.
  CacheFetcher fetcher(cache, first, last);
  if (!q.visible && !q.is_warm) fetcher.start();
  for (int slot = begin, next; slot < end; slot = next) {
    constexpr int kSlots = Count * kPanel;
    const int stop = q.visible ? slot + kPanel : smaller(end, (slot / kSlots + 1) * kSlots);
    next = next_visible(rows, q, stop) / kPanel * kPanel;
    fetcher.fetch((stop - slot) * cache.key_bytes);
    if (q.visible && next < end) prefetch(key_panel(cache, next), kPanel * cache.key_bytes);
    score_keys<Bits, Count>(cache, slot, stop, q);
  }

  auto scores = [&](int i) { return q.scores + i * q.score_stride; };
  float tops[kMaxQueries];
  for (int i = 0; i < q.count; ++i) {
    if (q.score_cap) soft_cap(scores(i) + begin, q.score_cap, end - begin, scores(i) + begin);
    mask(rows, q, q.slots[i], begin, end, scores(i));
    if (q.visible) mask_view(q.visible, begin, rows.committed, scores(i));
    tops[i] = row_max(scores(i) + begin, end - begin);
  }

  // Values go in short runs, each of which stays in L1 while its columns are visited. A run's
  // weights are made just before, so that the exponentials too overlap with the fetching.
  Floats sums[kMaxQueries];
  std::memset(sums, 0, sizeof(Floats) * q.count);
  std::memset(q.out, 0, sizeof(float) * q.count * cache.padded_dim);
  for (int slot = first, next; slot <= last; slot = next) {
    const int most = q.visible ? kValueRun / 2 : kValueRun;  // a short run skips more of a view
    const int length = smaller(most - slot % most, last + 1 - slot);
    next = next_visible(rows, q, slot + length);
    fetcher.fetch(length * cache.value_bytes);
    if (q.visible && next <= last) prefetch(value_row(cache, next), most * cache.value_bytes);
    for (int i = 0; i < q.count; ++i) {
      weigh(rows, slot, slot + length - 1, tops[i], scores(i), sums[i]);
    }
    const ValueRun run{value_row(cache, slot), cache.value_bytes, slot, length};
    if (kCoded<Bits> && q.count > kTileQueries<Bits, 1>) {
      add_values<32, 1>(cache, expand_values<Bits>(run, cache.padded_dim, q.expanded), 0, q);
    } else {
      add_values<Bits, Count>(cache, run, 0, q);
    }
  }

  for (int i = 0; i < q.count; ++i) {
    const float total = lane_sum(sums[i]) + (q.sinks[i] ? exp(splat(*q.sinks[i] - tops[i]))[0] : 0);
    float* out = q.out + i * cache.padded_dim;
    for (int d = 0; d < cache.dim; d += kLanes) store(out + d, load<Floats>(out + d) / total);
    if (q.chunk) tally(rows, first, last, scores(i), total, q.chunk, q.shares[i]);
  }
}

void attend(const HeadCache& cache, const Ancestry& rows, const Queries& queries) {
  with_panel_count(queries.count, [&]<int Count>() {
    if (cache.bits == 8) return attend_in<8, Count>(cache, rows, queries);
    if (cache.bits == 4) return attend_in<4, Count>(cache, rows, queries);
    if (cache.format == Format::f16) return attend_in<16, Count>(cache, rows, queries);
    attend_in<32, Count>(cache, rows, queries);
  });
}

}  // namespace
}  // namespace specdec
