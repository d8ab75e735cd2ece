// One panel of weights times one tile of rows.
#pragma once

#include <type_traits>

#include "dense.h"
#include "rowwise.h"

namespace specdec {
namespace {

// Calls body.operator()<Bits, Size>() with the weights' bits and the size of an activation block.
template <typename Body>
inline void with_block(const Panels& w, Body&& body) {
  const bool small = block_size(w) == 32;
  if (w.format == Format::q4) {
    small ? body.template operator()<4, 32>() : body.template operator()<4, 64>();
  } else {
    small ? body.template operator()<8, 32>() : body.template operator()<8, 64>();
  }
}

template <int Bits, int Size>
struct Block {
  using Code = std::conditional_t<Bits == 4, int8_t, int16_t>;
  Code codes[Size];
  float scale;
  float sum;  // of the rounded values, or the bias would not cancel the weight codes' offset
};

void quantize(const Panels& w, const float* x, int row, int rows, void* tile) {
  with_block(w, [&]<int Bits, int Size>() {
    typedef typename Block<Bits, Size>::Code Codes __attribute__((vector_size(Bits / 4 * kLanes)));
    static_assert(sizeof(Block<Bits, Size>) == block_bytes(Bits, Size));
    auto* block = static_cast<Block<Bits, Size>*>(tile) + row;
    for (const float* end = x + w.inputs; x < end; x += Size, block += rows) {
      Floats top{}, sum{};
      for (int i = 0; i < Size; i += kLanes)
        top = max(top, Floats(load<Words>(x + i) & 0x7fffffff));
      const float scale = lane_max(top) / (Bits == 4 ? 127 : 32767);
      const Floats inverse = splat(scale > 1e-37f ? 1 / scale : 0);
      for (int i = 0; i < Size; i += kLanes) {
        const Floats rounded = fma(load<Floats>(x + i), inverse, splat(kRounder));
        store(block->codes + i, __builtin_convertvector(Ints(rounded), Codes));
        sum += rounded - kRounder;
      }
      block->scale = scale;
      block->sum = lane_sum(sum) * scale;
    }
  });
}

// Exact integer dot products of one block. Each word of weights is unpacked once for all the rows.
template <int Bits, int Size, int Rows>
inline void dot_block(const uint8_t* words, const Block<Bits, Size>* x, Ints (&totals)[Rows][2]) {
  constexpr int kInputs = 16 / Bits;  // in half a word, which is one step
  constexpr int kSteps = Size / kInputs;
  constexpr int kRun =
      Bits == 4 && kNibbleRun < kSteps ? kNibbleRun : kSteps;  // steps that a running sum can hold
  constexpr uint32_t kMask = Bits == 4 ? 0x0f0f0f0f : 0x00ff00ff;
  constexpr auto dot = Bits == 4 ? dot_nibbles : dot_bytes;
#pragma GCC unroll 2
  for (int first = 0; first < kSteps; first += kRun) {
    Words sums[Rows][2] = {};
#pragma GCC unroll 32
    for (int step = first; step < first + kRun; ++step) {
      const uint8_t* at = words + step / 2 * 2 * sizeof(Words);
      const int shift = step % 2 * Bits;
      const Words left = load<Words>(at) >> shift & kMask;
      const Words right = load<Words>(at + sizeof(Words)) >> shift & kMask;
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Words codes = splat_word(x[row].codes + step * kInputs);
        sums[row][0] = dot(sums[row][0], left, codes);
        sums[row][1] = dot(sums[row][1], right, codes);
        keep_in_registers(sums[row][0], sums[row][1]);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < 2 * Rows; ++i) {
      const Words sum = sums[i / 2][i % 2];
      totals[i / 2][i % 2] += Bits == 4 ? nibble_total(sum) : Ints(sum);
    }
  }
}

// weight = scale * code + bias, so a block adds scale * dot(codes, x) + bias * sum(x).
template <int Bits, int Size, int Rows>
inline void add_block(Format scale_format, const uint8_t* header, const uint8_t* words,
                      const Block<Bits, Size>* x, Floats (&sums)[Rows][2]) {
  const size_t vector_bytes = kLanes * bytes_of(scale_format);
  Ints dots[Rows][2] = {};
  dot_block(words, x, dots);
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const Floats scales = load_floats(scale_format, header + half * vector_bytes);
    const Floats biases = load_floats(scale_format, header + (2 + half) * vector_bytes);
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Floats dot = __builtin_convertvector(dots[row][half], Floats);
      const Floats offset = fma(biases, splat(x[row].sum), sums[row][half]);
      sums[row][half] = fma(dot, scales * x[row].scale, offset);
    }
  }
}

template <int Bytes, int Rows>
inline void prefetch_weights(const uint8_t* from) {
  for (int at = 0; at < Bytes; at += 64)
    __builtin_prefetch(from + at, 0, Rows == 1 ? 3 : 2);  // L1, L2
}

template <int Bits, int Size, int Rows>
[[gnu::noinline]] void quantized_tile(const Panels& w, const Streams& streams, const Tile& tile,
                                      Floats (*sums)[Rows][2]) {
  constexpr int kBlockBytes = kPanel * Size * Bits / 8;
  const Format scale_format = w.scale_format;
  const int blocks = w.inputs / Size, last_in_group = w.group_size / Size - 1,
            count = streams.count;
  const size_t gap = streams.gap * w.panel_bytes, prefetch_step = tile.prefetch_bytes / blocks;
  const uint8_t* words = w.data + streams.first * w.panel_bytes;
  const uint8_t *header = words, *ahead = words + tile.prefetch_offset;
  const auto* x = static_cast<const Block<Bits, Size>*>(tile.activations);

  for (int block = 0; block < blocks; ++block) {
    if ((block & last_in_group) == 0) header = words, words += 2 * kPanel * bytes_of(scale_format);
#pragma GCC unroll 1
    for (int s = 0; s < count; ++s) {
      prefetch_weights<kBlockBytes + 64, Rows>(ahead + s * gap);
      add_block(scale_format, header + s * gap, words + s * gap, x, sums[s]);
    }
    words += kBlockBytes, ahead += prefetch_step, x += Rows;
  }
}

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
    if (w.format == Format::bf16) {
      dense_tile<Format::bf16>(w, streams, tile, sums);
    } else if (w.format == Format::f16) {
      dense_tile<Format::f16>(w, streams, tile, sums);
    } else if (w.format == Format::f32) {
      dense_tile<Format::f32>(w, streams, tile, sums);
    } else {
      with_block(w,
                 [&]<int Bits, int Size>() { quantized_tile<Bits, Size>(w, streams, tile, sums); });
    }
    for (int s = 0; s < streams.count; ++s) {
      for (int i = 0; i < Rows; ++i) finish_row(epilogues[s], i, sums[s][i][0], sums[s][i][1]);
    }
  });
}

}  // namespace
}  // namespace specdec
