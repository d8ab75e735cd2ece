// mlx-bun's trellis format: circles of 256 weights, with no rotation.
// weight = scale * (level - 510) / 147.8
#pragma once

#include "circles.h"

namespace specdec {
namespace {

constexpr int kBunCircle = 256;
constexpr float kBunUnit = 1 / 147.800537109375;

template <int Bits>
struct Bun : Circles<Bits, kBunCircle> {
  Bun(const Panels& w, const uint8_t* panel) : Circles<Bits, kBunCircle>(w, panel) {
    for (Floats& scale : this->scales) scale *= kBunUnit;
  }

  static constexpr Codec kCodec{.mode = "bun",
                                .bits = Bits,
                                .largest = 2 * kMiddleLevel,
                                .circle = kBunCircle,
                                .panel_bytes = Bun::panel_bytes,
                                .pack = Bun::pack,
                                .decode = decode_blocks<Bun>,
                                .multiply = multiply_few<Bun>,
                                .few_rows = Bun::kFewRows,
                                .turn = pair_up,
                                .turn_back = unpair};
};

// Here a circle is one input of 256 channels, and the scales belong to the inputs. The rows of
// those channels together hold [input]{ circle }. A panel is [input]{ arc }: the bytes of the
// circle that its channels' states span. So the few bits that two panels share are stored in both.
template <int Bits>
struct TransposedBun : Levels {
  static constexpr int kCircleBytes = kBunCircle * Bits / 8;
  static constexpr int kArcBytes = ((kPanel - 1) * Bits + kStateBits + 7) / 8;

  // `load_table` reads past the last arc.
  static size_t panel_bytes(const Panels& w) { return size_t(w.inputs) * kArcBytes + 64; }

  static void pack(const Panels& w, const CodedRow& row, int lane, uint8_t* panel) {
    if (lane) return;  // the first channel brings the whole panel
    const int place = row.index % kBunCircle, start = (kBunCircle - kPanel - place) * Bits / 8;
    const uint8_t* circle = row.codes - size_t(place) * w.inputs * Bits / 8;
    for (int input = 0; input < w.inputs; ++input, circle += kCircleBytes, panel += kArcBytes) {
      if (place) {
        std::memcpy(panel, circle + start, kArcBytes);
      } else {
        for (int i = 0; i < kArcBytes; ++i) panel[i] = circle[(start + i) % kCircleBytes];
      }
    }
  }

  static void scale(const Panels& w, int first, const float* from, float* to) {
    for (int i = 0; i < 64; ++i) to[i] = from[i] * w.input_scales[first + i];
  }

  Floats scales[2] = {splat(kBunUnit), splat(kBunUnit)};
  Words places[2], shifts[2];  // of each state: the four bytes that hold it, and its bit in those
  const uint8_t* arcs;

  // A half reads an arc from this byte on, since a table holds only 16.
  static constexpr int first_byte(int half) {
    return kArcBytes > 16 && !half ? kLanes * Bits / 8 : 0;
  }

  TransposedBun(const Panels&, const uint8_t* panel) : arcs(panel) {
    for (int channel = 0; channel < kPanel; ++channel) {
      const int half = channel / kLanes, lane = channel % kLanes;
      const int at = (kPanel - 1 - channel) * Bits - 8 * first_byte(half);
      places[half][lane] = 0x03020100 + 0x01010101 * (at / 8), shifts[half][lane] = at % 8;
    }
  }

  [[gnu::always_inline]] Words fields(int block, int step, int half) const {
    const uint8_t* arc =
        arcs + size_t(block) * 64 * kArcBytes + 2 * step * kArcBytes + first_byte(half);
    auto bytes = [&](int at) { return Words(look_up(load_table(arc + at), Chars(places[half]))); };
    const Words even = bytes(0) >> shifts[half], odd = bytes(kArcBytes) << (16 - shifts[half]);
    return (even & kStateMask) | (odd & kStateMask << 16);
  }

  static constexpr Codec kCodec{.mode = "bun_transposed",
                                .bits = Bits,
                                .largest = 2 * kMiddleLevel,
                                .circle = kBunCircle,
                                .transposed = true,
                                .panel_bytes = panel_bytes,
                                .pack = pack,
                                .decode = decode_blocks<TransposedBun>,
                                .multiply = multiply_few<TransposedBun>,
                                .few_rows = TransposedBun::kFewRows,
                                .turn = scale,
                                .turn_back = scale};
};

}  // namespace
}  // namespace specdec
