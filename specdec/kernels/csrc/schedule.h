// How a product is cut up, by its row count. No choice here changes a row's result.
#pragma once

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

// The most rows of each band. Wider products go through the weights kMostBandRows at a time.
constexpr std::array kBands = {1, 3, 8, 32, INT_MAX};
using Schedules = std::array<Schedule, kBands.size()>;

constexpr Schedules kDefaultSchedules = {{
    {false, 8, 4, 3072},  // one row: bound by memory
    {false, 8, 2, 4096},  // a few rows: still bound by memory
    {false, 8, 1, 3072},  // more: the weights are still read only once
    {true, 8, 1, 3072},   // bound by arithmetic, so each weight is unpacked only once
    {true, 8, 1, 3072},
}};

constexpr int band_of(int rows) {
  int band = 0;
  while (rows > kBands[band]) ++band;
  return band;
}

class Projection;

// The projections of one size and format share their schedules, and are tuned together.
struct Shape {
  Schedules schedules = kDefaultSchedules;
  std::vector<std::weak_ptr<const Projection>> members;
};

}  // namespace specdec
