// Attention of one row and one head, over the committed tokens and the row's own ancestors. Keys are
// dealt to the SIMD groups by position, not by slot, so a tree's row adds as a plain step would.
//
// queries, out: (heads, rows, DIM), keys, values: (heads / SHARING, capacity, DIM) from slot `start`,
// paths: (rows, deepest) pending rows, depths: (rows,)
constexpr int kGroups = 8, kEach = (DIM + 31) / 32;  // SIMD groups, and a lane's dimensions
threadgroup float tops[kGroups];
threadgroup float totals[kGroups];
threadgroup float sums[kGroups * DIM];
const int lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const int head = threadgroup_position_in_grid.y, row = threadgroup_position_in_grid.z;
const int committed = sizes[0], start = sizes[1], capacity = sizes[2];
const int rows = sizes[3], deepest = sizes[4];
const long own = (long(head) * rows + row) * DIM;

float query[kEach] = {}, sum[kEach] = {};
for (int i = 0, d = lane; d < DIM; ++i, d += 32) query[i] = float(queries[own + d]) * scale;

// An online softmax: `total` and `sum` are relative to the best score so far.
float top = -3e38f, total = 0;
const int end = committed + depths[row], oldest = WINDOW ? metal::max(0, end - WINDOW) : 0;
for (int position = oldest + group; position < end; position += kGroups) {
  const int pending = position - committed;
  const int slot = pending < 0 ? position : committed + paths[row * deepest + pending];
  const long at = (long(head / SHARING) * capacity + slot - start) * DIM;
  float part = 0;
  for (int i = 0, d = lane; d < DIM; ++i, d += 32) {
    part = metal::fma(query[i], float(keys[at + d]), part);
  }
  const float score = simd_sum(part), best = metal::max(top, score);
  const float fade = metal::exp(top - best), weight = metal::exp(score - best);
  total = metal::fma(total, fade, weight);
  for (int i = 0, d = lane; d < DIM; ++i, d += 32) {
    sum[i] = metal::fma(sum[i], fade, weight * float(values[at + d]));
  }
  top = best;
}

if (lane == 0) {
  tops[group] = top;
  totals[group] = total;
}
for (int i = 0, d = lane; d < DIM; ++i, d += 32) sums[group * DIM + d] = sum[i];
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int g = 0; g < kGroups; ++g) top = metal::max(top, tops[g]);
for (int d = group * 32 + lane; d < DIM; d += kGroups * 32) {
  float mixed = 0, all = 0;
  for (int g = 0; g < kGroups; ++g) {
    const float share = metal::exp(tops[g] - top);
    mixed = metal::fma(sums[g * DIM + d], share, mixed);
    all = metal::fma(totals[g], share, all);
  }
  out[own + d] = T(mixed / all);
}
