// One panel of weights times one tile of rows.
#pragma once

#include "dense.h"
#include "rowwise.h"

namespace specdec {
namespace {

// `Size` activations of one row, as integers, for weights of `Bits` bits.
template <int WeightBits, typename ActivationCode, int BlockSize>
struct Block {
  static constexpr int Bits = WeightBits, Size = BlockSize;
  using Code = ActivationCode;
  static constexpr bool kBytes = sizeof(Code) == 1;

  Code codes[Size];
  float scale;
  float sum;  // of the rounded values, or the bias would not cancel the weight codes' offset
};

// Calls body.operator()<Block>() with the kind of block that these weights take.
template <typename Body>
inline void with_block(const Panels& w, Body&& body) {
  auto sized = [&]<int Bits, typename Code>() {
    block_size(w) == 32 ? body.template operator()<Block<Bits, Code, 32>>()
                        : body.template operator()<Block<Bits, Code, 64>>();
  };
  if (w.format == Format::q4) return sized.template operator()<4, int8_t>();
  if constexpr (kWideSums) {
    if (w.byte_activations) return sized.template operator()<8, int8_t>();
  }
  sized.template operator()<8, int16_t>();
}

// A word of 8-bit weights holds its inputs in the order 0, 2, 1, 3.
inline Floats in_word_order(Floats x) {
  Floats swapped;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) swapped[i] = x[i % 4 == 1 ? i + 1 : i % 4 == 2 ? i - 1 : i];
  return swapped;
}

void quantize(const Panels& w, const float* x, int row, int rows, void* tile) {
  with_block(w, [&]<typename B>() {
    constexpr int Size = B::Size;
    static_assert(sizeof(B) <= block_bytes(B::Bits, Size));
    auto* block = static_cast<B*>(tile) + row;
    for (const float* end = x + w.inputs; x < end; x += Size, block += rows) {
      Floats top{}, sum{};
      for (int i = 0; i < Size; i += kLanes)
        top = max(top, Floats(load<Words>(x + i) & 0x7fffffff));
      const float scale = lane_max(top) / (B::kBytes ? 127 : 32767);
      const Floats inverse = splat(scale > 1e-37f ? 1 / scale : 0);
      for (int i = 0; i < Size; i += kLanes) {
        Floats rounded = fma(load<Floats>(x + i), inverse, splat(kRounder));
        if (B::Bits == 8 && B::kBytes) rounded = in_word_order(rounded);
        if constexpr (B::kBytes) {
          store(block->codes + i, low_bytes(Words(rounded)));
        } else {
          store(block->codes + i, __builtin_convertvector(Words(rounded), Halves));
        }
        sum += rounded - kRounder;
      }
      block->scale = scale;
      block->sum = lane_sum(sum) * scale;
    }
  });
}

// Exact integer dot products of one block. Each word of weights is unpacked once for all the rows.
template <typename B, int Rows>
[[gnu::always_inline]] inline void dot_block(const uint8_t* words, const B* x,
                                             Ints (&totals)[Rows][2]) {
  constexpr int kInputs = 4 / sizeof(typename B::Code);  // in a step
  constexpr int kSteps = B::Size / kInputs, kStepsInWord = 32 / B::Bits / kInputs;
  constexpr int kRun = B::kBytes && !kWideSums ? 8 : kSteps;  // steps that a running sum can hold
  constexpr uint32_t kMask = kStepsInWord == 1 ? ~0u : B::Bits == 4 ? 0x0f0f0f0f : 0x00ff00ff;
  constexpr auto dot = B::kBytes ? dot_quads : dot_pairs;
#pragma GCC unroll 2
  for (int first = 0; first < kSteps; first += kRun) {
    Words sums[Rows][2] = {};
#pragma GCC unroll 32
    for (int step = first; step < first + kRun; ++step) {
      const uint8_t* at = words + step / kStepsInWord * 2 * sizeof(Words);
      const int shift = step % kStepsInWord * B::Bits;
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
      totals[i / 2][i % 2] += B::kBytes ? quad_total(sum) : Ints(sum);
    }
  }
}

// weight = scale * code + bias, so a block adds scale * dot(codes, x) + bias * sum(x).
template <typename B, int Rows>
[[gnu::always_inline]] inline void add_block(Format scale_format, const uint8_t* header,
                                             const uint8_t* words, const B* x,
                                             Floats (&sums)[Rows][2]) {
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

template <typename B, int Rows>
[[gnu::noinline]] void quantized_tile(const Panels& w, const Streams& streams, const Tile& tile,
                                      Floats (*sums)[Rows][2]) {
  constexpr int Size = B::Size, kBlockBytes = kPanel * Size * B::Bits / 8;
  const Format scale_format = w.scale_format;
  const int blocks = w.inputs / Size, last_in_group = w.group_size / Size - 1,
            count = streams.count;
  const size_t gap = streams.gap * w.panel_bytes, prefetch_step = tile.prefetch_bytes / blocks;
  const uint8_t* words = w.data + streams.first * w.panel_bytes;
  const uint8_t *header = words, *ahead = words + tile.prefetch_offset;
  const auto* x = static_cast<const B*>(tile.activations);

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
      with_block(w, [&]<typename B>() { quantized_tile<B>(w, streams, tile, sums); });
    }
    for (int s = 0; s < streams.count; ++s) {
      for (int i = 0; i < Rows; ++i) finish_row(epilogues[s], i, sums[s][i][0], sums[s][i][1]);
    }
  });
}

}  // namespace
}  // namespace specdec
