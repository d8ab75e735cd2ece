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

inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
inline Floats inverse_scale(Floats top) { return top > 1e-30f ? 127 / top : Floats{}; }
inline Words rounded(Floats x, Floats inverse) { return Words(fma(x, inverse, splat(kRounder))); }
inline Ints as_integer(Words rounded) { return Ints(rounded - Words(splat(kRounder))); }

// A share of an operand: one block of some panels. `at(line)` is that line's block.
template <typename Block>
struct Strip {
  const Operand& x;
  int first, end;  // lines, in whole panels
  int start;       // along the summed axis
  Block* blocks;

  Block& at(int line) const {
    return blocks[size_t(line / kPanel) * matmul_blocks(x.depth) + start / kMatmulBlock];
  }
  Floats along_line(int line, int k) const {
    return load_edge(x.data + size_t(line) * x.depth + start + k,
                     line < x.lines ? x.depth - start - k : 0);
  }
  Floats across_lines(int line, int k) const {
    return load_edge(x.data + size_t(start + k) * x.lines + line,
                     start + k < x.depth ? x.lines - line : 0);
  }
};

void pack_floats(const Strip<FloatBlock>& s) {
  if (s.x.transposed) {
    for (int k = 0; k < kMatmulBlock; ++k) {
      for (int line = s.first; line < s.end; line += kLanes) {
        store(&s.at(line).values[k][line % kPanel], s.across_lines(line, k));
      }
    }
    return;
  }
  for (int line = s.first; line < s.end; ++line) {
    FloatBlock& block = s.at(line);
    for (int k = 0; k < kMatmulBlock; k += kLanes) {
      const Floats values = s.along_line(line, k);
      for (int i = 0; i < kLanes; ++i) block.values[k + i][line % kPanel] = values[i];
    }
  }
}

void pack_bytes_along(const Strip<ByteBlock>& s, uint32_t flip) {
  for (int line = s.first; line < s.end; ++line) {
    Floats values[kMatmulBlock / kLanes], top{};
    for (int k = 0; k < kMatmulBlock; k += kLanes) {
      top = max(top, magnitude(values[k / kLanes] = s.along_line(line, k)));
    }
    const float largest = lane_max(top);
    const Floats inverse = inverse_scale(splat(largest));
    uint8_t codes[kMatmulBlock];
    Ints sum{};
    for (int k = 0; k < kMatmulBlock; k += kLanes) {
      const Words integers = rounded(values[k / kLanes], inverse);
      store(codes + k, low_bytes(integers));
      sum += as_integer(integers);
    }
    ByteBlock& block = s.at(line);
    const int lane = line % kPanel;
    block.scales[lane] = largest / 127;
    block.offsets[lane] = -128 * int(lane_sum(__builtin_convertvector(sum, Floats)));
    for (int k = 0; k < kMatmulBlock; k += 4) {
      block.words[k / 4][lane] = load<uint32_t>(codes + k) ^ flip;
    }
  }
}

// Goes through the strip twice, in the order of memory: for the scales, then for the codes.
void pack_bytes_across(const Strip<ByteBlock>& s, uint32_t flip) {
  const int vectors = (s.end - s.first) / kLanes;
  Floats tops[kStripLines / kLanes] = {}, inverses[kStripLines / kLanes];
  Ints sums[kStripLines / kLanes] = {};
  for (int k = 0; k < kMatmulBlock; ++k) {
    for (int v = 0; v < vectors; ++v) {
      tops[v] = max(tops[v], magnitude(s.across_lines(s.first + v * kLanes, k)));
    }
  }
  for (int v = 0; v < vectors; ++v) inverses[v] = inverse_scale(tops[v]);
  for (int k = 0; k < kMatmulBlock; k += 4) {
    for (int v = 0, line = s.first; v < vectors; ++v, line += kLanes) {
      Words word{};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Words integers = rounded(s.across_lines(line, k + i), inverses[v]);
        word |= (integers & 0xff) << 8 * i;
        sums[v] += as_integer(integers);
      }
      store(&s.at(line).words[k / 4][line % kPanel], word ^ flip);
    }
  }
  for (int v = 0, line = s.first; v < vectors; ++v, line += kLanes) {
    store(&s.at(line).scales[line % kPanel], tops[v] / 127);
    store(&s.at(line).offsets[line % kPanel], -128 * sums[v]);
  }
}

size_t matmul_block_bytes(bool bytes) {
  return bytes && kByteWeights ? sizeof(ByteBlock) : sizeof(FloatBlock);
}

void pack_strip(const Operand& x, bool bytes, bool right, int first, int end, int block,
                void* packed) {
  const int start = block * kMatmulBlock;
  if (!bytes || !kByteWeights) {
    return pack_floats({x, first, end, start, static_cast<FloatBlock*>(packed)});
  }
  const Strip<ByteBlock> strip{x, first, end, start, static_cast<ByteBlock*>(packed)};
  const uint32_t flip = right ? 0x80808080 : 0;
  x.transposed ? pack_bytes_across(strip, flip) : pack_bytes_along(strip, flip);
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
