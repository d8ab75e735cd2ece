// The bitshift trellis code (QTIP; Tseng et al., 2024), in circular blocks of 64 weights.
// weight = scale * (level(state) - 510), where a state is 12 neighbouring bits of the block.
// A panel is { scales, words }.
#pragma once

#include "../rowwise.h"
#include "fields.h"

namespace specdec {
namespace {

constexpr int kStateBits = 12, kMiddleLevel = 510;

template <int Bits>
struct Trellis {
  static constexpr int kWords = 2 * Bits;  // in a block
  static constexpr int kBranches = 1 << Bits, kNodes = 1 << (kStateBits - Bits);

  static Words level(Words state) { return byte_sum(state * 34038481 + 76625530); }

  static size_t panel_bytes(const Panels& w) { return line_bytes(w) + code_bytes(Bits, w.inputs); }

  static void pack(const Panels& w, const CodedRow& row, int lane, uint8_t* panel) {
    write_line(w, panel, lane, row.scales);
    for (int i = 0; i < w.inputs * Bits / 32; ++i) {
      std::memcpy(panel + line_bytes(w) + i * kWordBytes + 4 * lane, row.codes + 4 * i, 4);
    }
  }

  // Weight t adds its bits at (63 - t) * Bits, below those of the weights before it.
  [[gnu::always_inline]] static Words state(const Words (&words)[kWords], int t) {
    const int word = (63 - t) * Bits / 32, shift = (63 - t) * Bits % 32;
    Words bits = words[word] >> shift;
    if (shift > 32 - kStateBits) bits |= words[(word + 1) % kWords] << (32 - shift);
    return bits & ((1 << kStateBits) - 1);
  }

  static void decode(const Panels& w, const uint8_t* panel, int first, int count, void* to) {
    auto* out = static_cast<Decoded*>(to);
    for (int block = first; block < first + count; ++block, ++out) {
      for (int half = 0; half < 2; ++half) {
        out->scales[half] = read_line(w, panel, half);
        out->biases[half] = -float(kMiddleLevel) * out->scales[half];
        const uint8_t* at = panel + line_bytes(w) + code_bytes(Bits, 64 * block);
        Words words[kWords];
#pragma GCC unroll 8
        for (int i = 0; i < kWords; ++i)
          words[i] = load<Words>(at + (2 * i + half) * sizeof(Words));
#pragma GCC unroll 32
        for (int t = 0; t < 64; t += 2) {
          out->steps[t / 2][half] = level(state(words, t)) | level(state(words, t + 1)) << 16;
        }
      }
    }
  }

  // Viterbi's search, with a block in each lane. A node is the bits that a state hands on to the
  // next, so the state s leads from the node s >> Bits to the node s % kNodes.
  struct Search {
    float levels[1 << kStateBits];
    Floats x[64];
    Floats costs[65][kNodes];  // the least squared error of a path to each node

    // From costs[0], over the weights from `start` on, and round to those before it.
    // Without the attribute, GCC 12 can lose sight of its stores and drop the call.
    [[gnu::noipa]] void forward(int start) {
      for (int t = 0; t < 64; ++t) {
        const Floats weight = x[(start + t) % 64];
        for (int upper = 0; upper < kNodes / kBranches; ++upper) {
          Floats before[kBranches];
#pragma GCC unroll 16
          for (int i = 0; i < kBranches; ++i) before[i] = costs[t][upper + i * kNodes / kBranches];
          for (int node = upper * kBranches; node < (upper + 1) * kBranches; ++node) {
            Floats best = splat(kInfinity);
#pragma GCC unroll 16
            for (int i = 0; i < kBranches; ++i) {
              const Floats error = weight - levels[node + i * kNodes];
              best = min(fma(error, error, before[i]), best);
            }
            costs[t + 1][node] = best;
          }
        }
      }
    }

    // The node before `node` on its best path. Recomputed, so `forward` stores no back-pointers.
    int back(int lane, int start, int t, int node) const {
      int best = node;
      float least = kInfinity;
      for (int s = node; s < 1 << kStateBits; s += kNodes) {
        const float error = x[(start + t) % 64][lane] - levels[s];
        const float cost = costs[t][s >> Bits][lane] + error * error;
        if (cost < least) least = cost, best = s;
      }
      return best >> Bits;
    }

    // A block's path must end at the node where it starts. To choose that node, the block is
    // first searched rolled by half, with free ends. This returns the node at the seam.
    int find_joint(int lane) const {
      int node = 0;
      for (int i = 1; i < kNodes; ++i) node = costs[64][i][lane] < costs[64][node][lane] ? i : node;
      for (int t = 63; t >= 32; --t) node = back(lane, 32, t, node);
      return node;
    }
  };
  static_assert(sizeof(Search) <= kEncoderScratch);

  static void encode(const float* x, int blocks, void* scratch, uint32_t* out) {
    Search& search = *static_cast<Search*>(scratch);
    for (uint32_t s = 0; s < 1 << kStateBits; ++s) {
      search.levels[s] = int(level(s - Words{})[0]) - kMiddleLevel;
    }
    for (int first = 0; first < blocks; first += kLanes) {
      const int count = smaller(kLanes, blocks - first);
      for (int i = 0; i < 64 * kLanes; ++i) {
        search.x[i % 64][i / 64] = i < 64 * count ? x[64 * first + i] : 0;
      }
      for (Floats& cost : search.costs[0]) cost = Floats{};
      search.forward(32);
      int joints[kLanes];
      for (int lane = 0; lane < count; ++lane) joints[lane] = search.find_joint(lane);

      for (Floats& cost : search.costs[0]) cost = splat(kInfinity);
      for (int lane = 0; lane < count; ++lane) search.costs[0][joints[lane]][lane] = 0;
      search.forward(0);
      for (int lane = 0; lane < count; ++lane, out += kWords) {
        std::memset(out, 0, 4 * kWords);
        for (int t = 63, node = joints[lane]; t >= 0; node = search.back(lane, 0, t--, node)) {
          for (int i = 0, at = (63 - t) * Bits; i < Bits; ++i, ++at) {
            out[at / 32] |= uint32_t(node >> i & 1) << at % 32;
          }
        }
      }
    }
  }

  static constexpr Codec kCodec{.mode = "trellis",
                                .bits = Bits,
                                .largest = 2 * kMiddleLevel,
                                .rotated = true,
                                .panel_bytes = panel_bytes,
                                .pack = pack,
                                .decode = decode,
                                .encode = encode};
};

}  // namespace
}  // namespace specdec
