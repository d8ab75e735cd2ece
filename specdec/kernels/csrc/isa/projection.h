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
  const size_t prefetch_stride = tile.prefetch_bytes / w.inputs;
  const float* x = static_cast<const float*>(tile.activations);
  for (int k = 0; k < w.inputs; k += kRun) {
    for (int s = 0; s < streams.count; ++s) {
      const uint8_t* panel = w.data + (streams.first + s * streams.gap) * w.panel_bytes;
      prefetch_weights<kRun * kStride, Rows>(panel + tile.prefetch_offset + k * prefetch_stride);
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

void finish_row(const Epilogue& e, int row, Floats left, Floats right) {
  if (e.bias) {
    left += load<Floats>(e.bias);
    right += load<Floats>(e.bias + kLanes);
  }
  if (e.gate != Activation::none) left = activate(e.gate, left) * right;
  for (int i = 0; i < e.channels; i += kLanes) {
    const size_t at = row * e.stride + i;
    Floats value = i == 0 ? left : right;
    if (e.residual) value += load_some(e.residual + at, e.channels - i);
    store_some(e.out + at, value, e.channels - i);
  }
}

// The outputs are far apart, and often in another core's cache. They can arrive during the sums.
void prefetch_outputs(const Epilogue& e, int rows) {
  for (int row = 0; row < rows; ++row) {
    __builtin_prefetch(e.out + row * e.stride + e.channels - 1, 1);
    if (e.residual) __builtin_prefetch(e.residual + row * e.stride + e.channels - 1);
  }
}

void project(const Panels& w, const Streams& streams, const Tile& tile, const Epilogue* epilogues) {
  with_constant<kTileRows>(tile.rows, [&]<int Rows>() {
    Floats sums[kMaxStreams][Rows][2];
    for (int s = 0; s < streams.count; ++s) {
      prefetch_outputs(epilogues[s], Rows);
      for (auto& row : sums[s]) row[0] = row[1] = Floats{};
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
      for (int i = 0; i < Rows; ++i) finish_row(epilogues[s], i, sums[s][i][0], sums[s][i][1]);
    }
  });
}

void project_staged(const Panels& w, int panel, const Band& band, const Epilogue& epilogue) {
  Floats sums[kMostBandRows][2];
  int rows = 0;
  for (int t = 0; t < band.count; ++t) rows += band.tiles[t].rows;
  for (int row = 0; row < rows; ++row) sums[row][0] = sums[row][1] = Floats{};
  prefetch_outputs(epilogue, rows);
  staged_panel(w, w.data + panel * w.panel_bytes, band, sums);
  for (int row = 0; row < rows; ++row) finish_row(epilogue, row, sums[row][0], sums[row][1]);
}

}  // namespace
}  // namespace specdec
