// Our trellis format: circles of 64 weights, each rotated first, and its encoder.
// weight = scale * (level - 510)
#pragma once

#include "circles.h"

namespace specdec {
namespace {

// The orthogonal map of each block: these signs, then a Hadamard transform of 64 values.
constexpr uint64_t kSigns = 0x9e3779b97f4a7c15;  // a set bit is -1

inline void flip_signs(float* x) {
#pragma GCC unroll 16
  for (int i = 0; i < 64; i += kLanes) {
    Words signs;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = uint32_t(kSigns >> (i + lane)) << 31;
    store(x + i, load<Words>(x + i) ^ signs);
  }
}

inline void hadamard(float* x) {
  for (int i = 0; i < 64; i += kLanes) {
    Floats own = load<Floats>(x + i) * 0.125f;
#pragma GCC unroll 4
    for (int distance = 1; distance < kLanes; distance *= 2) {
      Floats partner, signs;
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j)
        partner[j] = own[j ^ distance], signs[j] = j & distance ? -1 : 1;
      own = partner + signs * own;
    }
    store(x + i, own);
  }
  for (int distance = kLanes; distance < 64; distance *= 2) {
    for (int i = 0; i < 64; i += kLanes) {
      if (i & distance) continue;
      const Floats a = load<Floats>(x + i), b = load<Floats>(x + i + distance);
      store(x + i, a + b), store(x + i + distance, a - b);
    }
  }
}

template <int Bits>
struct Trellis {
  using Codes = Circles<Bits, 64>;
  static constexpr int kWords = 2 * Bits;  // in a block
  static constexpr int kBranches = 1 << Bits, kNodes = 1 << (kStateBits - Bits);

  static void turn(const Panels& w, int first, const float* from, float* to) {
    float rotated[64];
    std::memcpy(rotated, from, sizeof rotated);
    flip_signs(rotated), hadamard(rotated);
    pair_up(w, first, rotated, to);
  }

  static void turn_back(const Panels& w, int first, const float* from, float* to) {
    unpair(w, first, from, to);
    hadamard(to), flip_signs(to);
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
      search.levels[s] = int(Levels().codes(s - Words{})[0] & 0xffff) - kMiddleLevel;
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
                                .circle = 64,
                                .panel_bytes = Codes::panel_bytes,
                                .pack = Codes::pack,
                                .decode = decode_blocks<Codes>,
                                .multiply = multiply_few<Codes>,
                                .few_rows = Codes::kFewRows,
                                .turn = turn,
                                .turn_back = turn_back,
                                .encode = encode};
};

}  // namespace
}  // namespace specdec
