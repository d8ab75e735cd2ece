// Products of two float matrices that both change from call to call, as in training.
//
// Both operands are cut the same way: into panels of kPanel lines, and those into blocks of
// kMatmulBlock steps along the summed axis. A block is either floats or, on VNNI, 8-bit integers
// with a scale for each line, which multiply about three times as fast.
#pragma once

#include "dense.h"
#include "rowwise.h"

namespace specdec {
namespace {

constexpr int kMatmulRows = kLanes == 16 ? 8 : 4;  // in a tile; divides kPanel

struct FloatBlock {
  float values[kMatmulBlock][kPanel];
};

struct ByteBlock {
  float scales[kPanel];
  int32_t offsets[kPanel];  // cancel the 128 that makes the other operand unsigned
  uint32_t words[kMatmulBlock / 4][kPanel];
};

// `count` values of the operand's contiguous axis, with zeros past its edges.
inline Floats load_edge(const float* from, int count) {
  return count > 0 ? load_some(from, count) : Floats{};
}

// Swaps the rows and the columns of a square, by interleaving its two halves again and again.
inline void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int done = 1; done < kLanes; done *= 2) {
    Floats mixed[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const Floats a = rows[i], b = rows[i + kLanes / 2];
      mixed[2 * i] = shuffle(a, b, [](int lane) { return lane % 2 * kLanes + lane / 2; });
      mixed[2 * i + 1] =
          shuffle(a, b, [](int lane) { return lane % 2 * kLanes + (kLanes + lane) / 2; });
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// From [depth][line]. The panels that follow in memory are read next, so it fetches one.
void read_across(const Operand& x, int line, int start, FloatBlock& block) {
  for (int k = 0; k < kMatmulBlock; ++k) {
    const float* from = x.data + size_t(start + k) * x.lines + line;
    const int count = start + k < x.depth ? x.lines - line : 0;
    prefetch<2>(from + 2 * kPanel, sizeof block.values[k]);
    for (int i = 0; i < kPanel; i += kLanes) {
      store(block.values[k] + i, load_edge(from + i, count - i));
    }
  }
}

// From [line][depth]. The same lines' next block is read next, so it fetches that.
void read_along(const Operand& x, int line, int start, FloatBlock& block) {
  for (int lane = 0; lane < kPanel; lane += kLanes, line += kLanes) {
    for (int k = 0; k < kMatmulBlock; k += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const float* from = x.data + size_t(line + i) * x.depth + start + k;
        prefetch<2>(from + kMatmulBlock, sizeof(Floats));
        square[i] = load_edge(from, line + i < x.lines ? x.depth - start - k : 0);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(block.values[k + i] + lane, square[i]);
    }
  }
}

// The codes are signed, or offset by 128 for the right operand.
void round_to_bytes(const FloatBlock& floats, bool right, ByteBlock& block) {
  const uint32_t flip = right ? 0x80808080 : 0;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    Words top_bits{};  // compared as integers, so that a NaN wins and reaches the product
    for (int k = 0; k < kMatmulBlock; ++k) {
      const Words magnitude = load<Words>(floats.values[k] + lane) & 0x7fffffff;
      top_bits = magnitude > top_bits ? magnitude : top_bits;
    }
    const Floats top = Floats(top_bits), inverse = top > 1e-30f ? 127 / top : Floats{};
    Ints sum{};
    for (int k = 0; k < kMatmulBlock; k += 4) {
      Words word{};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Floats values = load<Floats>(floats.values[k + i] + lane);
        const Words code = Words(fma(values, inverse, splat(kRounder))) - Words(splat(kRounder));
        word |= (code & 0xff) << 8 * i;
        sum += Ints(code);
      }
      store(block.words[k / 4] + lane, word ^ flip);
    }
    store(block.scales + lane, top / 127);
    store(block.offsets + lane, -128 * sum);
  }
}

size_t matmul_block_bytes(bool bytes) {
  return bytes && kByteWeights ? sizeof(ByteBlock) : sizeof(FloatBlock);
}

void pack_strip(const Operand& x, bool bytes, bool right, int first, int end, int block,
                void* packed) {
  const auto read = x.transposed ? read_across : read_along;
  for (int line = first; line < end; line += kPanel) {
    const size_t at = size_t(line / kPanel) * matmul_blocks(x.depth) + block;
    if (bytes && kByteWeights) {
      alignas(64) FloatBlock floats;
      read(x, line, block * kMatmulBlock, floats);
      round_to_bytes(floats, right, static_cast<ByteBlock*>(packed)[at]);
    } else {
      read(x, line, block * kMatmulBlock, static_cast<FloatBlock*>(packed)[at]);
    }
  }
}

using TileSums = Floats[kMatmulRows][2];

inline void add_tile(const FloatBlock& a, int row, const FloatBlock& b, int depth, TileSums& sums) {
  TileSums local = {};
  accumulate<Format::f32>(a.values[0] + row, 1, reinterpret_cast<const uint8_t*>(b.values),
                          sizeof b.values[0], depth, local, kPanel);
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kMatmulRows; ++i) sums[i / 2][i % 2] += local[i / 2][i % 2];
}

[[gnu::noinline, maybe_unused]] void add_tile(const ByteBlock& a, int row, const ByteBlock& b,
                                              int depth, TileSums& sums) {
  // The tiles of a block share out the fetch of the next blocks.
  constexpr size_t kFetchStep = sizeof(ByteBlock) / kPanel * kMatmulRows / (kMatmulBlock / 8);
  size_t ahead = sizeof(ByteBlock) + sizeof(ByteBlock) / kPanel * row;
  const uint32_t *codes = a.words[0] + row, *words = b.words[0];
  Words dots[kMatmulRows][2];
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kMatmulRows; ++i)
    dots[i / 2][i % 2] = splat_word(a.offsets + row + i / 2);
  // Padding is zero on the left, so a step past the depth adds nothing.
#pragma GCC unroll 1
  do {
    __builtin_prefetch(reinterpret_cast<const uint8_t*>(&a) + ahead);
    __builtin_prefetch(reinterpret_cast<const uint8_t*>(&b) + ahead);
#pragma GCC unroll 2
    for (int step = 0; step < 2; ++step, codes += kPanel, words += kPanel) {
      const Words left = load<Words>(words), right = load<Words>(words + kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < kMatmulRows; ++i) {
        dots[i][0] = dot_quads(dots[i][0], left, splat_word(codes + i));
        dots[i][1] = dot_quads(dots[i][1], right, splat_word(codes + i));
      }
    }
    ahead += kFetchStep, depth -= 8;
  } while (depth > 0);
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kMatmulRows; ++i) {
    const Floats scale = load<Floats>(b.scales + i % 2 * kLanes) * a.scales[row + i / 2];
    const Floats dot = __builtin_convertvector(Ints(dots[i / 2][i % 2]), Floats);
    sums[i / 2][i % 2] = fma(dot, scale, sums[i / 2][i % 2]);
  }
}

template <typename Block>
void multiply_blocks(const Block* a, const Block* b, const PanelProduct& p) {
  TileSums sums[kPanel / kMatmulRows] = {};
  for (int row = 0; row < p.rows; ++row) {
    __builtin_prefetch(p.out + row * p.stride, 1, 2);
    __builtin_prefetch(p.out + row * p.stride + p.columns - 1, 1, 2);
    if (p.added) prefetch<2>(p.added + row * p.stride, (p.columns + kLanes) * sizeof(float));
  }
  for (int k = 0; k < p.depth; k += kMatmulBlock, ++a, ++b) {
    for (int row = 0; row < p.rows; row += kMatmulRows) {
      add_tile(*a, row, *b, smaller(kMatmulBlock, p.depth - k), sums[row / kMatmulRows]);
    }
  }
  for (int row = 0; row < p.rows; ++row) {
    for (int i = 0; i < p.columns; i += kLanes) {
      const size_t at = row * p.stride + i;
      Floats value = sums[row / kMatmulRows][row % kMatmulRows][i / kLanes];
      if (p.added) value += load_some(p.added + at, p.columns - i);
      store_some(p.out + at, value, p.columns - i);
    }
  }
}

void multiply_panels(bool bytes, const void* a, const void* b, const PanelProduct& product) {
  if constexpr (kByteWeights) {
    using Bytes = const ByteBlock*;
    if (bytes) return multiply_blocks(static_cast<Bytes>(a), static_cast<Bytes>(b), product);
  }
  multiply_blocks(static_cast<const FloatBlock*>(a), static_cast<const FloatBlock*>(b), product);
}

void multiply_add(const SmallProduct& p) {
  for (int column = 0; column < p.columns; column += kPanel) {
    const float* w = p.w + column / kPanel * p.w_panel_stride;
    for_each_tile<kTileRows>(p.rows, [&]<int Rows>(int first) {
      auto at = [&](int i) {
        return p.out + size_t(first + i / 2) * p.out_stride + column + i % 2 * kLanes;
      };
      Floats sums[Rows][2];
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] = load<Floats>(at(i));
      accumulate<Format::f32>(p.x + size_t(first) * p.x_stride, p.x_stride,
                              reinterpret_cast<const uint8_t*>(w), p.w_stride * sizeof(float),
                              p.depth, sums, p.x_step);
#pragma GCC unroll 32
      for (int i = 0; i < 2 * Rows; ++i) store(at(i), sums[i / 2][i % 2]);
    });
  }
}

}  // namespace
}  // namespace specdec
