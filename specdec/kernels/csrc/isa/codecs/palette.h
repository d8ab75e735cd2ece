// Indices into a table that neighbouring channels share: weight = scale * table[index].
// A panel is { scales, tables[16 entries][low or high byte], words }.
//
// A byte shuffle looks up 16 entries, and has a table of its own for each 128 bits of a vector.
// That is four channels, so a table may be shared by any multiple of four.
#pragma once

#include "channels.h"

namespace specdec {
namespace {

template <int Bits>
struct Palette {
  static constexpr int kParts = (1 << Bits) / 16;

  static size_t header_bytes(const Panels& w) { return line_bytes(w) + 2 * kParts * kWordBytes; }
  static size_t panel_bytes(const Panels& w) {
    return header_bytes(w) + code_bytes(Bits, w.inputs);
  }

  static void pack(const Panels& w, const CodedRow& row, int lane, uint8_t* panel) {
    write_line(w, panel, lane, row.scales);
    const int quad = lane / 4 * 16;
    for (int i = 0; i < 1 << Bits; ++i) {
      uint8_t* entry = panel + line_bytes(w) + i / 16 * 2 * kWordBytes + quad + i % 16;
      entry[0] = row.table[i], entry[kWordBytes] = row.table[i] >> 8;
    }
    // Where `zip` will move an index's entry into its own lane.
    uint8_t* words = panel + header_bytes(w) + quad + lane % 4 * 2;
    for (int i = 0; i < w.inputs; ++i) {
      write_field(words + i % 4 / 2 * 8 + i % 2, Bits, i / 4, read_code(row.codes, Bits, i));
    }
  }

  // Joins low and high bytes, from the 8 that start at First in each 128 bits.
  template <int First>
  static Words zip(Chars low, Chars high) {
    constexpr int kHigh = sizeof(Chars);
    const auto from = [](int i) { return i % 2 * kHigh + i / 16 * 16 + First + i % 16 / 2; };
    return Words(shuffle(low, high, from));
  }

  static Chars entries(const Chars (&tables)[kParts], Chars index) {
    if constexpr (kParts == 1) {
      return look_up(tables[0], index);
    } else {
      const Chars odd = Chars(Words(index) << 3), upper = Chars(Words(index) << 2);  // in the signs
      const Chars first = odd < 0 ? look_up(tables[1], index) : look_up(tables[0], index);
      const Chars second = odd < 0 ? look_up(tables[3], index) : look_up(tables[2], index);
      return upper < 0 ? second : first;
    }
  }

  struct Reader {
    static constexpr int kOffset = 0, kFewRows = 3;
    Floats scales[2];
    Chars lows[2][kParts], highs[2][kParts];
    const uint8_t* words;

    Reader(const Panels& w, const uint8_t* panel) : words(panel + header_bytes(w)) {
      for (int half = 0; half < 2; ++half) {
        scales[half] = read_line(w, panel, half);
        const uint8_t* at = panel + line_bytes(w) + half * sizeof(Words);
        for (int part = 0; part < kParts; ++part, at += 2 * kWordBytes) {
          lows[half][part] = load<Chars>(at), highs[half][part] = load<Chars>(at + kWordBytes);
        }
      }
    }

    [[gnu::always_inline]] Words fields(int block, int step, int half) const {
      return read_field<Bits>(words + block * code_bytes(Bits, 64) + half * sizeof(Words),
                              step / 2);
    }

    [[gnu::always_inline]] Words codes(Words indices, int step, int half) const {
      const Chars low = entries(lows[half], Chars(indices)),
                  high = entries(highs[half], Chars(indices));
      return step % 2 ? zip<8>(low, high) : zip<0>(low, high);
    }
  };

  static constexpr Codec kCodec{.mode = "palette",
                                .bits = Bits,
                                .largest = kLargestCode,
                                .table_size = 1 << Bits,
                                .panel_bytes = panel_bytes,
                                .pack = pack,
                                .decode = decode_blocks<Reader>,
                                .multiply = multiply_few<Reader>,
                                .few_rows = Reader::kFewRows};
};

}  // namespace
}  // namespace specdec
