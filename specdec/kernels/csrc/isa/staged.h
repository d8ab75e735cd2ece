// The kernel for every coded format. The codec decodes a few blocks of a panel into L1, once for
// all the rows, and each tile then multiplies plain integers.
#pragma once

#include "fused.h"

namespace specdec {
namespace {

// `Run` is how many steps of byte codes a running sum can hold.
template <int Run, typename B, int Rows>
[[gnu::always_inline]] inline void dot_decoded(const Decoded& w, const B* x,
                                               Ints (&totals)[Rows][2]) {
  constexpr auto dot = B::kBytes ? dot_quads : dot_pairs;
  auto codes = [&](int row, int step) { return splat_word(x[row].codes + step * B::kInputs); };
#pragma GCC unroll 2
  for (int first = 0; first < B::kSteps; first += Run) {
    if constexpr (Run == 2) {  // too short to be worth registers of its own
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        auto pair = [&](int half) {
          const Words sum = dot(Words{}, w.steps[first][half], codes(row, first));
          return Words(totals[row][half] +
                       quad_total(dot(sum, w.steps[first + 1][half], codes(row, first + 1))));
        };
        Words left = pair(0), right = pair(1);
        keep_in_registers(left, right);
        totals[row][0] = Ints(left), totals[row][1] = Ints(right);
      }
    } else {
      Words sums[Rows][2] = {};
#pragma GCC unroll 8
      for (int step = first; step < first + Run; ++step) {
        const Words left = w.steps[step][0], right = w.steps[step][1];
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          sums[row][0] = dot(sums[row][0], left, codes(row, step));
          sums[row][1] = dot(sums[row][1], right, codes(row, step));
          keep_in_registers(sums[row][0], sums[row][1]);
        }
      }
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) {
        const Words sum = sums[i / 2][i % 2];
        totals[i / 2][i % 2] += B::kBytes ? quad_total(sum) : Ints(sum);
      }
    }
  }
}

// Meanwhile it fetches `lines` cache lines for each block, from `ahead` on.
template <int Run, typename B, int Rows>
[[gnu::noinline]] void staged_tile(const Decoded* w, int count, const B* x, Floats (*sums)[2],
                                   const uint8_t* ahead, int lines) {
  for (const Decoded* end = w + count; w < end; ++w, x += Rows) {
    for (int i = 0; i < lines; ++i, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    Ints dots[Rows][2] = {};
    dot_decoded<Run>(*w, x, dots);
#pragma GCC unroll 32
    for (int i = 0; i < 2 * Rows; ++i) {
      const int row = i / 2, half = i % 2;
      add_scaled(dots[row][half], w->scales[half], w->biases[half], x[row], sums[row][half]);
    }
  }
}

template <int Run, typename B>
void staged_panel(const Panels& w, const uint8_t* panel, const Band& band, Floats (*sums)[2]) {
  constexpr int kChunk = 4;  // blocks
  Decoded decoded[kChunk];
  const int blocks = w.inputs / B::Size, block_bytes = w.panel_bytes / blocks;
  const int lines = (block_bytes - 1) / (64 * band.count) + 1;  // the tiles share out the fetching
  for (int first = 0; first < blocks; first += kChunk) {
    const int count = smaller(kChunk, blocks - first);
    w.codec->decode(w, panel, first, count, decoded);
    // A chunk is decoded at once, so all of the next one must arrive during these products.
    const uint8_t* ahead = panel + size_t(first + count) * block_bytes + band.lookahead;
    for (int t = 0, row = 0; t < band.count; row += band.tiles[t++].rows) {
      with_constant<kTileRows>(band.tiles[t].rows, [&]<int Rows>() {
        const B* x = static_cast<const B*>(band.tiles[t].activations) + first * Rows;
        staged_tile<Run, B, Rows>(decoded, count, x, sums + row, ahead + 64 * t * count * lines,
                                  lines);
      });
    }
  }
}

inline void staged_panel(const Panels& w, const uint8_t* panel, const Band& band,
                         Floats (*sums)[2]) {
  const Tile& tile = band.tiles[0];
  if (band.count == 1 && tile.rows <= w.codec->few_rows) {
    return w.codec->multiply(w, panel, {tile.activations, tile.rows, band.lookahead, 0, 0}, sums);
  }
  with_block(w, [&]<typename B>() {
    if constexpr (kWideSums || !B::kBytes) {
      staged_panel<B::kSteps, B>(w, panel, band, sums);
    } else if (w.codec->largest <= 15) {
      staged_panel<8, B>(w, panel, band, sums);
    } else {
      staged_panel<2, B>(w, panel, band, sums);
    }
  });
}

// One channel's weights as floats.
void unpack(const Panels& w, int channel, float* out) {
  const uint8_t* panel = w.data + channel / kPanel * w.panel_bytes;
  const int half = channel % kPanel / kLanes, lane = channel % kLanes;
  if (!w.codec) {
    for (int k = 0; k < w.inputs; ++k) out[k] = read_line(w, panel + k * line_bytes(w), half)[lane];
    return;
  }
  const int size = block_size(w);
  for (int block = 0; block < w.inputs / size; ++block, out += size) {
    Decoded d;
    w.codec->decode(w, panel, block, 1, &d);
    float turned[64], *to = w.codec->turn_back ? turned : out;
    for (int k = 0; k < size; ++k) {
      const int code = w.codec->largest <= kLargestByteCode
                           ? uint8_t(d.steps[k / 4][half][lane] >> k % 4 * 8)
                           : int16_t(d.steps[k / 2][half][lane] >> k % 2 * 16);
      to[k] = d.scales[half][lane] * code + d.biases[half][lane];
    }
    if (w.codec->turn_back) w.codec->turn_back(w, block * size, turned, out);
  }
}

}  // namespace
}  // namespace specdec
