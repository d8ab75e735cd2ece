// Which sequence, position and parent each row of a pass has.
#pragma once

#include <array>
#include <tuple>

#include "backend.h"

namespace specdec {

constexpr int kAxes = 3;  // of mRoPE: time, height and width
using RopePositions = std::vector<std::array<int, kAxes>>;

// One sequence's rows. `parents` covers all its pending rows; the last `count` are in this pass.
struct Span {
  int committed;
  std::vector<int> parents, positions;
  int straight;  // slots below this form a chain
  int first_row, count;
  RopePositions rope_positions;  // of this pass's rows, or empty if `positions` serve

  int end_slot() const { return committed + static_cast<int>(parents.size()); }
  int first_slot() const { return end_slot() - count; }
  Ancestry ancestry() const { return {committed, straight, parents.data(), positions.data()}; }
};

struct Layout {
  // (committed, parents, count, rope_positions)
  using Entry = std::tuple<int, std::vector<int>, int, RopePositions>;

  explicit Layout(std::vector<Entry> entries) {
    for (auto& [committed, parents, count, turned] : entries) {
      const int pending = parents.size();
      require(committed >= 0 && committed < 1 << 30 && count >= 1 && count <= pending,
              "a span needs a length of 0 or more, and a parent for each of its rows");
      require(turned.empty() || std::ssize(turned) == count, "each row needs RoPE's positions");
      Span span{committed, std::move(parents), {}, committed, rows, count, std::move(turned)};
      for (int i = 0; i < pending; ++i) {
        const int parent = span.parents[i];
        require(parent >= -1 && parent < i, "row ", i, " cannot have the parent ", parent);
        span.positions.push_back(parent < 0 ? committed : span.positions[parent] + 1);
        if (parent == i - 1 && span.straight == committed + i) ++span.straight;
      }
      rows += count;
      spans.push_back(std::move(span));
    }
  }

  std::vector<Span> spans;
  int rows = 0;
};

}  // namespace specdec
