// One panel of weights times some rows, and what happens to the sums after.
#pragma once

#include "dense.h"
#include "staged.h"

namespace specdec {
namespace {

template <Format F, int Rows>
void dense_tile(const Panels& w, const Streams& streams, const Tile& tile,
                Floats (*sums)[Rows][2]) {
  constexpr int kRun = 32;  // inputs from one stream before the next has its turn
  constexpr size_t kStride = kPanel * bytes_of(F);
  const size_t share_stride = tile.share_bytes / w.inputs;
  const float* x = static_cast<const float*>(tile.activations);
  for (int k = 0; k < w.inputs; k += kRun) {
    for (int s = 0; s < streams.count; ++s) {
      const uint8_t* panel = w.data + (streams.first + s * streams.gap) * w.panel_bytes;
      if (tile.share_bytes) {
        prefetch<2>(panel + tile.share_offset + k * share_stride, kRun * (share_stride + 1));
      } else {
        prefetch<Rows == 1 ? 1 : 2>(panel + tile.lookahead + k * kStride, kRun * kStride);
      }
      Floats local[Rows][2];  // apart from `sums`, so that it can stay in registers
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) local[i / 2][i % 2] = sums[s][i / 2][i % 2];
      accumulate<F>(x + k, w.inputs, panel + k * kStride, kStride, smaller(kRun, w.inputs - k),
                    local);
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) sums[s][i / 2][i % 2] = local[i / 2][i % 2];
    }
  }
}

// Left to itself, the compiler would use a string instruction, which is slow to start.
inline void clear(Floats (*sums)[2], int rows) {
  Words left{}, right{};
  keep_in_registers(left, right);
  for (int row = 0; row < rows; ++row) sums[row][0] = Floats(left), sums[row][1] = Floats(right);
}

inline size_t first_output(const Epilogue& e, int panel) {
  return size_t(panel) * (e.gate == Activation::none ? kPanel : kLanes);
}

// The epilogue is a copy, so that the compiler knows that no store changes it.
[[gnu::always_inline]] inline void finish(Epilogue e, int panel, Floats (*sums)[2], int rows) {
  const size_t first = first_output(e, panel);
  const int channels = smaller(first_output(e, 1), e.outputs - first);
  for (int row = 0; row < rows; ++row) {
    Floats left = sums[row][0], right = sums[row][1];
    if (e.bias) {
      left += load<Floats>(e.bias + panel * kPanel);
      right += load<Floats>(e.bias + panel * kPanel + kLanes);
    }
    if (e.gate != Activation::none) left = activate(e.gate, left) * right;
    auto write = [&](size_t at, Floats value, int count) {
      if (e.residual) value += load_some(e.residual + at, count);
      store_some(e.out + at, value, count);
    };
    write(row * e.outputs + first, left, channels);
    if (channels > kLanes) write(row * e.outputs + first + kLanes, right, channels - kLanes);
  }
}

// The outputs are far apart, and often in another core's cache. They can arrive during the sums.
inline void prefetch_outputs(const Epilogue& e, int panel, int rows) {
  for (int row = 0; row < rows; ++row) {
    const size_t last = row * e.outputs + first_output(e, panel + 1) - 1;
    __builtin_prefetch(e.out + last, 1);
    if (e.residual) __builtin_prefetch(e.residual + last);
  }
}

void project(const Panels& w, const Streams& all, const Tile& tile, const Epilogue& epilogue) {
  with_constant<kTileRows>(tile.rows, [&]<int Rows>() {
    for (Streams streams = all; streams.first < all.first + all.length; ++streams.first) {
      Floats sums[kMaxStreams][Rows][2];
      for (int s = 0; s < streams.count; ++s) {
        prefetch_outputs(epilogue, streams.first + s * streams.gap, Rows);
        clear(sums[s], Rows);
      }
      if (w.codec) {
        fused_tile(w, streams, tile, sums);
      } else if (w.format == Format::bf16) {
        dense_tile<Format::bf16>(w, streams, tile, sums);
      } else if (w.format == Format::f16) {
        dense_tile<Format::f16>(w, streams, tile, sums);
      } else {
        dense_tile<Format::f32>(w, streams, tile, sums);
      }
      for (int s = 0; s < streams.count; ++s) {
        finish(epilogue, streams.first + s * streams.gap, sums[s], Rows);
      }
    }
  });
}

void project_staged(const Panels& w, int panel, const Band& band, const Epilogue& epilogue) {
  Floats sums[kMostBandRows][2];
  int rows = 0;
  for (int t = 0; t < band.count; ++t) rows += band.tiles[t].rows;
  clear(sums, rows);
  prefetch_outputs(epilogue, panel, rows);
  staged_panel(w, w.data + panel * w.panel_bytes, band, sums);
  finish(epilogue, panel, sums, rows);
}

}  // namespace
}  // namespace specdec
