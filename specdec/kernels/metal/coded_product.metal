// x @ weights.T, for palette or trellis codes. A SIMD group takes one output channel and ROWS rows,
// so a weight is decoded once for all of them. A row's order of sums does not depend on ROWS.
//
// x: (rows, INPUTS), codes: (OUTPUTS, INPUTS / CIRCLE, CIRCLE * BITS / 32), scales: (OUTPUTS,),
// table: (OUTPUTS / CHANNELS, 2^BITS) for a palette, out: (rows, OUTPUTS)
constexpr uint kWords = CIRCLE * BITS / 32;
constexpr uint kRun = 16;  // inputs that a lane takes at a time
const uint lane = thread_index_in_simdgroup, channel = thread_position_in_grid.x / 32;
const uint first_row = thread_position_in_grid.y * ROWS;
if (channel >= OUTPUTS) return;  // with its whole SIMD group

float sums[ROWS] = {};
for (uint run = lane * kRun; run < INPUTS; run += 32 * kRun) {
  const ulong circle = (ulong(channel) * (INPUTS / CIRCLE) + run / CIRCLE) * kWords;
  for (uint input = run; input < run + kRun; ++input) {
    const uint at = (TRELLIS ? CIRCLE - 1 - input % CIRCLE : input % CIRCLE) * BITS;
    const uint stream = bits_at(codes, circle, kWords, at);
    const uint entry = (channel / CHANNELS << BITS) + (stream & ((1u << BITS) - 1));
    const float weight = TRELLIS ? trellis_level(stream) : float(table[entry]);
    for (uint i = 0; i < ROWS; ++i) {
      const ulong row = metal::min(first_row + i, uint(rows) - 1);
      sums[i] = metal::fma(float(x[row * INPUTS + input]), weight, sums[i]);
    }
  }
}
for (uint i = 0; i < ROWS; ++i) {
  const float total = simd_sum(sums[i]) * (float(scales[channel]) * float(unit));
  if (lane == 0 && first_row + i < uint(rows)) {
    out[ulong(first_row + i) * OUTPUTS + channel] = T(total);
  }
}
