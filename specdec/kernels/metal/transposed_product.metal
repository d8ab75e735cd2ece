// x @ weights.T, for trellis codes whose circles run along the outputs. A threadgroup takes 32
// neighbouring channels and ROWS rows. Its SIMD groups share out the inputs, so the lanes of each
// read the same few words. A row's order of sums does not depend on ROWS.
//
// x: (rows, INPUTS), codes: (OUTPUTS / CIRCLE, INPUTS, CIRCLE * BITS / 32), scales: (INPUTS,),
// out: (rows, OUTPUTS)
constexpr uint kWords = CIRCLE * BITS / 32;
threadgroup float partial[GROUPS * ROWS * 32];
const uint lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
const uint channel = threadgroup_position_in_grid.x * 32 + lane;
const uint first_row = threadgroup_position_in_grid.y * ROWS;
const uint at = (CIRCLE - 1 - channel % CIRCLE) * BITS;

float sums[ROWS] = {};
for (uint input = group; input < INPUTS; input += GROUPS) {
  const ulong circle = (ulong(channel / CIRCLE) * INPUTS + input) * kWords;
  const float weight = trellis_level(bits_at(codes, circle, kWords, at)) * float(scales[input]);
  for (uint i = 0; i < ROWS; ++i) {
    const ulong row = metal::min(first_row + i, uint(rows) - 1);
    sums[i] = metal::fma(float(x[row * INPUTS + input]), weight, sums[i]);
  }
}
for (uint i = 0; i < ROWS; ++i) partial[(group * ROWS + i) * 32 + lane] = sums[i];
threadgroup_barrier(mem_flags::mem_threadgroup);
for (uint i = group; i < ROWS && first_row + i < uint(rows); i += GROUPS) {
  float total = 0;
  for (uint other = 0; other < GROUPS; ++other) total += partial[(other * ROWS + i) * 32 + lane];
  out[ulong(first_row + i) * OUTPUTS + channel] = T(total * float(unit));
}
