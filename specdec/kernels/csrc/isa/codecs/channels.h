// The kernels of a format whose codes are 16-bit integers, with one scale for each channel:
// weight = scale * (code - kOffset). Such a format is a `Reader` of a panel, with:
//
//   kFewRows                    up to so many rows are faster without staging
//   scales[half]
//   fields(block, step, half)   the stored bits of one of a block's 32 steps, which callers unroll
//   codes(fields, step, half)   what they stand for
#pragma once

#include "../fused.h"

namespace specdec {
namespace {

// Calls take(step, left, right) with a block's codes. The fields are read a step early, since a CPU
// does not look far enough ahead to fill the waits in a step's long chain of operations.
template <typename Reader>
[[gnu::always_inline]] inline void read_block(const Reader& reader, int block, auto take) {
  Words left = reader.fields(block, 0, 0), right = reader.fields(block, 0, 1);
#pragma GCC unroll 32
  for (int step = 0; step < 32; ++step) {
    const Words own[] = {left, right};
    if (step < 31)
      left = reader.fields(block, step + 1, 0), right = reader.fields(block, step + 1, 1);
    take(step, reader.codes(own[0], step, 0), reader.codes(own[1], step, 1));
  }
}

template <typename Reader>
void decode_blocks(const Panels& w, const uint8_t* panel, int first, int count,
                   void* __restrict to) {
  const Reader reader(w, panel);
  auto* out = static_cast<Decoded*>(to);
  for (int block = first; block < first + count; ++block, ++out) {
    for (int half = 0; half < 2; ++half) {
      out->scales[half] = reader.scales[half];
      out->biases[half] = -float(Reader::kOffset) * reader.scales[half];
    }
    read_block(reader, block, [&](int step, Words left, Words right) {
      out->steps[step][0] = left, out->steps[step][1] = right;
    });
  }
}

// Multiplies each step as it is decoded. For a few rows, that saves more than staging shares.
template <typename Reader, int Rows>
void multiply_tile(const Panels& w, const uint8_t* panel, const Tile& tile, Floats (*sums)[2]) {
  const Reader reader(w, panel);
  const auto* x = static_cast<const Block<int16_t, 64>*>(tile.activations);
  const int blocks = w.inputs / 64;
  const size_t block_bytes = w.panel_bytes / blocks;
  const uint8_t* ahead = panel + tile.lookahead;
  for (int block = 0; block < blocks; ++block, x += Rows, ahead += block_bytes) {
    prefetch(ahead, block_bytes);
    Words dots[Rows][2] = {};
    read_block(reader, block, [&](int step, Words left, Words right) {
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        const Words pair = splat_word(x[row].codes + 2 * step);
        dots[row][0] = dot_pairs(dots[row][0], left, pair);
        dots[row][1] = dot_pairs(dots[row][1], right, pair);
        keep_in_registers(dots[row][0], dots[row][1]);
      }
    });
#pragma GCC unroll 8
    for (int i = 0; i < 2 * Rows; ++i) {
      const int row = i / 2, half = i % 2;
      const Floats scales = reader.scales[half], biases = -float(Reader::kOffset) * scales;
      add_scaled(Ints(dots[row][half]), scales, biases, x[row], sums[row][half]);
    }
  }
}

template <typename Reader>
void multiply_few(const Panels& w, const uint8_t* panel, const Tile& tile, void* sums) {
  with_constant<Reader::kFewRows>(tile.rows, [&]<int Rows>() {
    multiply_tile<Reader, Rows>(w, panel, tile, static_cast<Floats(*)[2]>(sums));
  });
}

}  // namespace
}  // namespace specdec
