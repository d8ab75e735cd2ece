// 8-bit weights with one scale for each channel: weight = scale * (code - 128).
// A panel is { scales, words }.
#pragma once

#include "affine.h"

namespace specdec {
namespace {

struct Int8 {
  static size_t panel_bytes(const Panels& w) { return line_bytes(w) + code_bytes(8, w.inputs); }

  static void pack(const Panels& w, const CodedRow& row, int lane, uint8_t* panel) {
    write_line(w, panel, lane, row.scales);
    uint8_t* words = panel + line_bytes(w) + 4 * lane;
    for (int i = 0; i < w.inputs / 4; ++i) {
      store(words + i * kWordBytes, Affine<8>::interleave(load<uint32_t>(row.codes + 4 * i)));
    }
  }

  static void decode(const Panels& w, const uint8_t* panel, int first, int count, void* to) {
    for (int half = 0; half < 2; ++half) {
      const Floats scales = read_line(w, panel, half);
      const uint8_t* words =
          panel + line_bytes(w) + code_bytes(8, 64 * first) + half * sizeof(Words);
      auto* out = static_cast<Decoded*>(to);
      for (int block = 0; block < count; ++block, ++out) {
        out->scales[half] = scales, out->biases[half] = -128 * scales;
#pragma GCC unroll 16
        for (int step = 0; step < 32; step += 2, words += kWordBytes) {
          const Words even = read_field<8, 16>(words, 0), odd = read_field<8, 16>(words, 1);
          out->steps[step][half] = even, out->steps[step + 1][half] = odd;
        }
      }
    }
  }

  static constexpr Codec kCodec{.mode = "int8",
                                .bits = 8,
                                .largest = 255,
                                .panel_bytes = panel_bytes,
                                .pack = pack,
                                .decode = decode};
};

}  // namespace
}  // namespace specdec
