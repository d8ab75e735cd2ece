// x @ weights.T, for palette or trellis codes. A SIMD group takes one output channel and ROWS rows,
// so a weight is decoded once for all of them. A row's order of sums does not depend on ROWS.
//
// x: (rows, INPUTS), codes: (OUTPUTS, INPUTS / 64, 2 * BITS), scales: (OUTPUTS,),
// table: (OUTPUTS / CHANNELS, 2^BITS) for a palette, out: (rows, OUTPUTS)
constexpr uint kBlock = 64, kWords = 2 * BITS;  // a block's codes are a circle of so many words
constexpr uint kRun = 16;                       // inputs that a lane takes at a time
const uint lane = thread_index_in_simdgroup, channel = thread_position_in_grid.x / 32;
const uint first_row = thread_position_in_grid.y * ROWS;
if (channel >= OUTPUTS) return;  // with its whole SIMD group

float sums[ROWS] = {};
for (uint run = lane * kRun; run < INPUTS; run += 32 * kRun) {
  const ulong block = (ulong(channel) * (INPUTS / kBlock) + run / kBlock) * kWords;
  for (uint input = run; input < run + kRun; ++input) {
    const uint at = (TRELLIS ? kBlock - 1 - input % kBlock : input % kBlock) * BITS;
    const ulong low = codes[block + at / 32], high = codes[block + (at / 32 + 1) % kWords];
    const uint stream = uint((high << 32 | low) >> (at % 32));
    float weight;
    if (TRELLIS) {  // the sum of the bytes of a hash of the 12-bit state
      const uint hash = 34038481u * (stream & 4095u) + 76625530u;
      weight = float((hash & 255u) + (hash >> 8 & 255u) + (hash >> 16 & 255u) + (hash >> 24)) - 510;
    } else {
      weight = float(table[(channel / CHANNELS << BITS) + (stream & ((1u << BITS) - 1))]);
    }
    for (uint i = 0; i < ROWS; ++i) {
      const ulong row = metal::min(first_row + i, uint(rows) - 1);
      sums[i] = metal::fma(float(x[row * INPUTS + input]), weight, sums[i]);
    }
  }
}
for (uint i = 0; i < ROWS; ++i) {
  const float total = simd_sum(sums[i]) * float(scales[channel]);
  if (lane == 0 && first_row + i < uint(rows)) {
    out[ulong(first_row + i) * OUTPUTS + channel] = T(total);
  }
}
