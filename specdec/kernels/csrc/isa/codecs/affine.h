// MLX's affine weights: a scale and a bias for each group of a channel's inputs.
// A panel is [group]{ scales, biases, words }.
#pragma once

#include "fields.h"

namespace specdec {
namespace {

template <int Bits>
struct Affine {
  static constexpr int kWidth = Bits == 8 ? 16 : 8;  // of a decoded code

  static size_t group_bytes(const Panels& w) {
    return 2 * line_bytes(w) + code_bytes(Bits, w.group_size);
  }
  static size_t panel_bytes(const Panels& w) { return w.inputs / w.group_size * group_bytes(w); }

  // What `write_field` would make of a word of 4-bit or 8-bit codes, only faster: the first half
  // of them go to the even places, and the second half to the odd ones.
  template <typename Word>
  static Word interleave(Word word) {
    word = (word & 0xff0000ff) | (word & 0x0000ff00) << 8 | (word & 0x00ff0000) >> 8;
    if (Bits == 8) return word;
    return (word & 0xf00ff00f) | (word & 0x00f000f0) << 4 | (word & 0x0f000f00) >> 4;
  }

  static void pack(const Panels& panels, const CodedRow& given, int lane, uint8_t* panel) {
    const Panels w = panels;  // copies, or each byte that is stored might have changed them
    const CodedRow row = given;
    const int size = w.group_size;
    for (int group = 0; group < w.inputs / size; ++group, panel += group_bytes(w)) {
      write_line(w, panel, lane, row.scales + group * bytes_of(w.format));
      write_line(w, panel + line_bytes(w), lane, row.biases + group * bytes_of(w.format));
      const uint8_t* codes = row.codes + group * size * Bits / 8;
      uint8_t* words = panel + 2 * line_bytes(w) + 4 * lane;
      if constexpr (Bits % 4 == 0) {
        using FourWords = uint32_t __attribute__((vector_size(16)));
        for (int i = 0; i < size * Bits / 32; i += 4) {
          const FourWords four = interleave(load<FourWords>(codes + 4 * i));
          for (int j = 0; j < 4; ++j) store(words + (i + j) * kWordBytes, four[j]);
        }
      } else {
        for (int i = 0; i < size; ++i)
          write_field(words + i % 4, Bits, i / 4, read_code(codes, Bits, i));
      }
    }
  }

  static void decode(const Panels& w, const uint8_t* panel, int first, int count, void* to) {
    constexpr int kSteps = kWidth;                                // in 32 inputs
    const int size = block_size(w), split = w.group_size == 128;  // a group into two blocks
    auto* out = static_cast<Decoded*>(to);
    for (int block = first; block < first + count; ++block, ++out) {
      const uint8_t* header = panel + (block >> split) * group_bytes(w);
      const uint8_t* words = header + 2 * line_bytes(w) + (block & split) * code_bytes(Bits, size);
      for (int half = 0; half < 2; ++half) {
        out->scales[half] = read_line(w, header, half);
        out->biases[half] = read_line(w, header + line_bytes(w), half);
      }
      for (int part = 0; part < size / 32; ++part, words += code_bytes(Bits, 32)) {
        Words own[Bits][2];  // a local copy, so that the stores below cannot alias it
#pragma GCC unroll 16
        for (int i = 0; i < 2 * Bits; ++i)
          own[i / 2][i % 2] = load<Words>(words + i * sizeof(Words));
#pragma GCC unroll 32
        for (int i = 0; i < 2 * kSteps; ++i) {
          const auto* half = reinterpret_cast<const uint8_t*>(&own[0][i % 2]);
          out->steps[part * kSteps + i / 2][i % 2] = read_field<Bits, kWidth>(half, i / 2);
        }
      }
    }
  }

  static constexpr Codec kCodec{.mode = "affine",
                                .bits = Bits,
                                .largest = (1 << Bits) - 1,
                                .grouped = true,
                                .fused = Bits % 4 == 0,
                                .panel_bytes = panel_bytes,
                                .pack = pack,
                                .decode = decode};
};

}  // namespace
}  // namespace specdec
