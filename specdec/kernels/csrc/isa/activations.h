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

// The orthogonal map of a rotated format: these signs, then a Hadamard transform of 64 values.
constexpr uint64_t kSigns = 0x9e3779b97f4a7c15;  // a set bit is -1

inline void flip_signs(float* x) {
#pragma GCC unroll 16
  for (int i = 0; i < 64; i += kLanes) {
    Words signs;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = uint32_t(kSigns >> (i + lane)) << 31;
    store(x + i, load<Words>(x + i) ^ signs);
  }
}

inline void hadamard(float* x) {
  for (int i = 0; i < 64; i += kLanes) {
    Floats own = load<Floats>(x + i) * 0.125f;
#pragma GCC unroll 4
    for (int distance = 1; distance < kLanes; distance *= 2) {
      Floats partner, signs;
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j)
        partner[j] = own[j ^ distance], signs[j] = j & distance ? -1 : 1;
      own = partner + signs * own;
    }
    store(x + i, own);
  }
  for (int distance = kLanes; distance < 64; distance *= 2) {
    for (int i = 0; i < 64; i += kLanes) {
      if (i & distance) continue;
      const Floats a = load<Floats>(x + i), b = load<Floats>(x + i + distance);
      store(x + i, a + b), store(x + i + distance, a - b);
    }
  }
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
    for (const float* end = x + w.inputs; x < end; x += B::Size, block += rows) {
      float turned[64];
      if (w.codec->rotated) {
        std::memcpy(turned, x, sizeof turned);
        flip_signs(turned), hadamard(turned);
      }
      round_block(w.codec->rotated ? turned : x, kByteWeights && w.byte_activations, *block);
    }
  });
}

}  // namespace
}  // namespace specdec
