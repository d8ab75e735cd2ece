// Rounds a row of activations to integers, in blocks, to meet coded weights.
#pragma once

#include "rowwise.h"

namespace specdec {
namespace {

template <typename Integer, int BlockSize>
struct Block {
  using Code = Integer;
  static constexpr int Size = BlockSize;
  static constexpr bool kBytes = sizeof(Code) == 1;
  static constexpr int kInputs = 4 / sizeof(Code), kSteps = Size / kInputs;  // a step is a word

  Code codes[Size];
  float scale;
  float sum;  // of the rounded values, or the bias would not cancel the weight codes' offset
};

// Calls body.operator()<Block>() with the kind of block that these weights take.
template <typename Body>
inline void with_block(const Panels& w, Body&& body) {
  auto sized = [&]<typename Code>() {
    block_size(w) == 32 ? body.template operator()<Block<Code, 32>>()
                        : body.template operator()<Block<Code, 64>>();
  };
  takes_bytes(w) ? sized.template operator()<int8_t>() : sized.template operator()<int16_t>();
}

// A word of 8-bit weights holds its inputs in the order 0, 2, 1, 3.
inline Floats in_word_order(Floats x) {
  Floats swapped;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) swapped[i] = x[i % 4 == 1 ? i + 1 : i % 4 == 2 ? i - 1 : i];
  return swapped;
}

template <typename B>
inline void round_block(const float* x, bool reorder, B& block) {
  Floats top{}, sum{};
  for (int i = 0; i < B::Size; i += kLanes) top = max(top, Floats(load<Words>(x + i) & 0x7fffffff));
  const float scale = lane_max(top) / (B::kBytes ? 127 : 32767);
  const Floats inverse = splat(scale > 1e-37f ? 1 / scale : 0);
  for (int i = 0; i < B::Size; i += kLanes) {
    const Floats rounded = fma(load<Floats>(x + i), inverse, splat(kRounder));
    if constexpr (B::kBytes) {
      store(block.codes + i, low_bytes(Words(reorder ? in_word_order(rounded) : rounded)));
    } else {
      store(block.codes + i, __builtin_convertvector(Words(rounded), Halves));
    }
    sum += rounded - kRounder;
  }
  block.scale = scale;
  block.sum = lane_sum(sum) * scale;
}

void quantize(const Panels& w, const float* x, int row, int rows, void* tile) {
  with_block(w, [&]<typename B>() {
    auto* block = static_cast<B*>(tile) + row;
    for (int first = 0; first < w.inputs; first += B::Size, block += rows) {
      float turned[64];
      if (w.codec->turn) w.codec->turn(w, first, x + first, turned);
      round_block(w.codec->turn ? turned : x + first, kByteWeights && w.byte_activations, *block);
    }
  });
}

}  // namespace
}  // namespace specdec
