// How a product is cut up, by its row count. No choice here changes a row's result.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <memory>
#include <vector>

#include "isa/isa.h"

namespace specdec {

struct Schedule {
  bool staged;    // the staged kernel, even where there is a fused one
  int tile_rows;  // at most; an instruction set may hold fewer
  int streams;    // panels that a thread reads side by side, in the fused and dense kernels
  int lookahead;  // bytes that a lone tile prefetches ahead, over all its streams
};

// The most rows of each band. Up to 8, a schedule that suits one count can be slow for the next.
// Wider products go through the weights kMostBandRows at a time.
constexpr std::array kBands = {1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, INT_MAX};
using Schedules = std::array<Schedule, kBands.size()>;

constexpr Schedule default_schedule(int rows) {
  if (rows == 1) return {false, 8, 4, 3072};  // bound by memory
  if (rows <= 3) return {false, 8, 2, 4096};  // still bound by memory
  if (rows <= 8) return {false, 8, 1, 8192};  // the weights are still read only once
  return {true, 8, 1, 3072};  // bound by arithmetic, so each weight is unpacked only once
}

constexpr int band_of(int rows) {
  int band = 0;
  while (rows > kBands[band]) ++band;
  return band;
}

class Projection;

// The projections of one size and format share their schedules, and are tuned together.
struct Shape {
  Shape() { std::ranges::transform(kBands, schedules.begin(), default_schedule); }

  Schedules schedules;
  std::vector<std::weak_ptr<const Projection>> members;
  size_t timed = 0;  // how many members have been timed, so that the next timing takes others
};

}  // namespace specdec
