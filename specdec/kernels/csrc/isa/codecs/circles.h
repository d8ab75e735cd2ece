// The bitshift trellis code (QTIP; Tseng et al., 2024). The codes of some weights form a circle of
// bits. A weight's state is 12 neighbouring bits of it, and its level is a hash of the state.
#pragma once

#include "channels.h"

namespace specdec {
namespace {

constexpr int kStateBits = 12, kMiddleLevel = 510;
constexpr uint16_t kStateMask = (1 << kStateBits) - 1;

// The sum of the four bytes of kFactor * state + kAddend, worked in halves, for twice the states in
// a vector. With kLead added to the state, the low half needs no addend, and so carries nothing.
class Levels {
 public:
  static constexpr int kOffset = kMiddleLevel, kFewRows = 1;

  Levels() { keep_in_registers(low_, high_); }  // or GCC multiplies with four shifts and sums

  [[gnu::always_inline]] Words codes(Words states, int = 0, int = 0) const {
    const Shorts led = Shorts(states) + kLead;
    const Shorts high =
        led * Shorts(high_) + high_products(led, Shorts(low_)) + uint16_t(kRest >> 16);
    return Words(byte_sums(led * Shorts(low_)) + byte_sums(high));
  }

 private:
  static constexpr uint32_t kFactor = 34038481, kAddend = 76625530;
  static constexpr uint16_t kLead = 10586;
  static constexpr uint32_t kRest = kAddend - kFactor * kLead;
  static_assert(kRest % 0x10000 == 0);

  Words low_ = Words(uint16_t(kFactor) - Shorts{}),
        high_ = Words(uint16_t(kFactor >> 16) - Shorts{});
};

// A step of `Circles` holds the inputs i and i + 32 of its block.
inline void pair_up(const Panels&, int, const float* __restrict from, float* __restrict to) {
  for (int i = 0; i < 32; ++i) to[2 * i] = from[i], to[2 * i + 1] = from[i + 32];
}
inline void unpair(const Panels&, int, const float* from, float* to) {
  for (int i = 0; i < 32; ++i) to[i] = from[2 * i], to[i + 32] = from[2 * i + 1];
}

// Circles of Size inputs of one channel. Weight t's state starts at bit (Size - 1 - t) * Bits.
// A panel is { scales, [block of 64]{ words } }. The low halves of a block's words have the bits of
// its first 32 weights, and the high halves those of the rest, so one shift yields two states.
template <int Bits, int Size>
struct Circles : Levels {
  static constexpr int kWords = 2 * Bits, kBlocks = Size / 64;

  static size_t panel_bytes(const Panels& w) { return line_bytes(w) + code_bytes(Bits, w.inputs); }

  static void pack(const Panels& w, const CodedRow& row, int lane, uint8_t* panel) {
    write_line(w, panel, lane, row.scales);
    uint8_t* to = panel + line_bytes(w) + 4 * lane;
    for (int block = 0; block < w.inputs / 64; ++block) {
      const uint8_t* from = row.codes + (block ^ (kBlocks - 1)) * 4 * kWords;  // the last is lowest
      for (int i = 0; i < kWords; ++i, to += kWordBytes) {
        const uint32_t rest = load<uint16_t>(from + 2 * i);
        store(to, load<uint16_t>(from + 2 * (kWords + i)) | rest << 16);
      }
    }
  }

  Floats scales[2];
  const uint8_t* words;

  Circles(const Panels& w, const uint8_t* panel)
      : scales{read_line(w, panel, 0), read_line(w, panel, 1)}, words(panel + line_bytes(w)) {}

  [[gnu::always_inline]] Words fields(int block, int step, int half) const {
    auto load_word = [&](int block, int i) {
      return load<Words>(words + block * code_bytes(Bits, 64) + (2 * i + half) * sizeof(Words));
    };
    // The first weights' states run on into the block before theirs in the circle.
    const int before = block % kBlocks ? block - 1 : block + kBlocks - 1;
    auto word = [&](int i) {
      return Shorts(i < kWords ? load_word(block, i)
                               : load_word(before, 0) >> 16 | load_word(block, 0) << 16);
    };
    // States are cut from windows of 16 bits. Neighbours share one, since it costs three
    // operations.
    constexpr int kSpare = 16 - kStateBits, kShared = (kSpare / Bits + 1) * Bits;
    const int at = (31 - step) * Bits, past = larger(at % 16 - kSpare - 1, 0);
    const int start = at % 16 <= kSpare ? at / 16 * 16 : at - past / Bits * Bits % kShared;
    Shorts bits = word(start / 16) >> start % 16;
    if (start % 16) bits |= word(start / 16 + 1) << (16 - start % 16);
    bits >>= at - start;
    return Words(at - start == kSpare ? bits : bits & kStateMask);
  }
};

}  // namespace
}  // namespace specdec
