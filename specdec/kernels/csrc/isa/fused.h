// The kernel for 4-bit and 8-bit affine weights that unpacks them in registers, once for a tile.
#pragma once

#include "activations.h"
#include "codecs/fields.h"

namespace specdec {
namespace {

// Exact integer dot products of one block. The prefetches go between the products, since a burst
// of them would stall until the first had come.
template <int Bits, typename B, int Rows>
[[gnu::always_inline]] inline void dot_block(const uint8_t* words, size_t lookahead, const B* x,
                                             Ints (&totals)[Rows][2]) {
  constexpr int kWidth = 8 * sizeof(typename B::Code);
  constexpr int kRun = B::kBytes && !kWideSums ? 8 : B::kSteps;  // steps before a sum overflows
  constexpr auto dot = B::kBytes ? dot_quads : dot_pairs;
#pragma GCC unroll 2
  for (int first = 0; first < B::kSteps; first += kRun) {
    Words sums[Rows][2] = {};
#pragma GCC unroll 32
    for (int step = first; step < first + kRun; ++step) {
      constexpr int kStepsInWord = kWidth / Bits;
      const size_t at = step / kStepsInWord * kWordBytes;
      if (step % kStepsInWord == 0 && at % 64 == 0) prefetch(words + lookahead + at, kWordBytes);
      const Words left = read_field<Bits, kWidth>(words, step);
      const Words right = read_field<Bits, kWidth>(words + sizeof(Words), step);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Words codes = splat_word(x[row].codes + step * B::kInputs);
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

// weight = scale * code + bias, so a block adds scale * dot(codes, x) + bias * sum(x). Every kernel
// rounds here and nowhere else, so they all give the same bits.
template <typename B>
[[gnu::always_inline]] inline void add_scaled(Ints dots, Floats scales, Floats biases, const B& x,
                                              Floats& sum) {
  sum =
      fma(__builtin_convertvector(dots, Floats), scales * x.scale, fma(biases, splat(x.sum), sum));
}

template <int Bits, typename B, int Rows>
[[gnu::always_inline]] inline void add_block(Format format, const uint8_t* header,
                                             const uint8_t* words, size_t lookahead, const B* x,
                                             Floats (&sums)[Rows][2]) {
  const size_t vector_bytes = kLanes * bytes_of(format);
  Ints dots[Rows][2] = {};
  prefetch(header + lookahead, 4 * kPanel);
  dot_block<Bits>(words, lookahead, x, dots);
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const Floats scales = load_floats(format, header + half * vector_bytes);
    const Floats biases = load_floats(format, header + (2 + half) * vector_bytes);
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      add_scaled(dots[row][half], scales, biases, x[row], sums[row][half]);
    }
  }
}

// One panel of each stream.
template <int Bits, typename B, int Rows>
[[gnu::noinline]] void fused_tile(const Panels& w, const Streams& streams, const Tile& tile,
                                  Floats (*sums)[Rows][2]) {
  constexpr int kBlockBytes = code_bytes(Bits, B::Size);
  const Format format = w.format;
  const int blocks = w.inputs / B::Size, last_in_group = w.group_size / B::Size - 1;
  const int count = streams.count;
  const size_t gap = streams.gap * w.panel_bytes, lookahead = tile.lookahead;
  const size_t share_step = tile.share_bytes ? tile.share_bytes / blocks : 0;
  const uint8_t* words = w.data + streams.first * w.panel_bytes;
  const uint8_t *header = words, *share = words + tile.share_offset;
  const auto* x = static_cast<const B*>(tile.activations);

  for (int block = 0; block < blocks; ++block) {
    if ((block & last_in_group) == 0) header = words, words += 2 * kPanel * bytes_of(format);
#pragma GCC unroll 1
    for (int s = 0; s < count; ++s) {
      prefetch<2>(share + s * gap, share_step);
      add_block<Bits>(format, header + s * gap, words + s * gap, lookahead, x, sums[s]);
    }
    words += kBlockBytes, share += share_step, x += Rows;
  }
}

template <int Rows>
void fused_tile(const Panels& w, const Streams& streams, const Tile& tile,
                Floats (*sums)[Rows][2]) {
  with_block(w, [&]<typename B>() {
    if constexpr (B::kBytes && kByteWeights) {
      if (w.byte_activations) return fused_tile<8, B>(w, streams, tile, sums);
    }
    fused_tile<B::kBytes ? 4 : 8, B>(w, streams, tile, sums);
  });
}

}  // namespace
}  // namespace specdec
