// What the codecs share: where a code lies in a panel, and what a decoded block looks like.
#pragma once

#include "../dense.h"

namespace specdec {
namespace {

// Up to 64 inputs of one panel. weight = scale * code + bias. A step holds four byte codes in each
// lane, or two 16-bit ones if the codec's largest is above kLargestByteCode.
struct Decoded {
  Floats scales[2], biases[2];  // for the panel's two vectors of channels
  Words steps[32][2];
};

constexpr size_t kWordBytes = 2 * sizeof(Words);  // one word of every channel of a panel
constexpr size_t code_bytes(int bits, int inputs) { return size_t(kPanel) * inputs * bits / 8; }

// MLX packs a row's codes as one stream of bits, the lowest first.
inline unsigned read_code(const uint8_t* codes, int bits, int index) {
  const int at = index * bits / 8, shift = index * bits % 8;
  const unsigned next = shift + bits > 8 ? codes[at + 1] << 8 : 0;
  return (codes[at] | next) >> shift & ((1 << bits) - 1);
}

// In a panel, each byte of a word starts a stream of its own, which goes on in the same byte of
// the next word. One shift and one mask then yield four codes in every lane.
inline void write_field(uint8_t* stream, int bits, int step, unsigned code) {
  const int word = step * bits / 8, shift = step * bits % 8;
  stream[word * kWordBytes] |= code << shift;
  if (shift + bits > 8) stream[(word + 1) * kWordBytes] |= code >> (8 - shift);
}

// With a Width of 16, the streams are each half of a word, and yield two codes in every lane.
template <int Bits, int Width = 8>
[[gnu::always_inline]] inline Words read_field(const uint8_t* words, int step) {
  if constexpr (Bits == 8 && Width == 8) return load<Words>(words + step * kWordBytes);
  constexpr uint32_t kOnes = Width == 8 ? 0x01010101 : 0x00010001, kAll = kOnes * ((1 << Bits) - 1);
  const int shift = step * Bits % Width, here = smaller(Bits, Width - shift);
  const uint8_t* at = words + step * Bits / Width * kWordBytes;
  const uint32_t mask = kOnes * ((1 << here) - 1);
  const Words low = load<Words>(at) >> shift & mask;
  return here == Bits ? low : low | (load<Words>(at + kWordBytes) << here & (kAll & ~mask));
}

// A line is one scale or bias for each channel of a panel.
inline size_t line_bytes(const Panels& w) { return kPanel * bytes_of(w.format); }

inline void write_line(const Panels& w, uint8_t* line, int lane, const uint8_t* from) {
  w.format == Format::f32 ? std::memcpy(line + 4 * lane, from, 4)
                          : std::memcpy(line + 2 * lane, from, 2);
}

inline Floats read_line(const Panels& w, const uint8_t* line, int half) {
  return load_floats(w.format, line + half * kLanes * bytes_of(w.format));
}

}  // namespace
}  // namespace specdec
