// An order in which a recurrence can visit a tree's rows while holding few states.
//
// A node's largest subtree comes last, and takes over the node's state in place. Each other subtree
// starts in the next buffer, and is at most half as large. So a chain needs one buffer, and a tree
// of n rows at most log2(n) + 1.
#pragma once

#include <algorithm>
#include <vector>

namespace specdec {

class Walk {
 public:
  struct Step {
    int node;
    int from, to;  // buffers; -1 holds the state before the tree
  };

  // Each node's parent is an earlier node, or -1.
  explicit Walk(const std::vector<int>& parents)
      : children_(parents.size() + 1), sizes_(parents.size(), 1) {
    for (int node = parents.size() - 1; node >= 0; --node) {
      if (parents[node] >= 0) sizes_[parents[node]] += sizes_[node];
      children_[parents[node] + 1].push_back(node);
    }
    descend(-1, -1, 0);
  }

  std::vector<Step> steps;  // the last leaves its state in buffer 0
  int buffers = 1;

 private:
  void descend(int node, int from, int to) {
    buffers = std::max(buffers, to + 1);
    for (; !children_[node + 1].empty(); from = to) {
      // Children are listed from the last, so of equal subtrees the first choice's is the heir.
      const std::vector<int>& children = children_[node + 1];
      const int heir = *std::max_element(children.rbegin(), children.rend(),
                                         [&](int a, int b) { return sizes_[a] < sizes_[b]; });
      for (int child : children) {
        if (child == heir) continue;
        steps.push_back({child, from, to + 1});
        descend(child, to + 1, to + 1);
      }
      steps.push_back({node = heir, from, to});
    }
  }

  std::vector<std::vector<int>> children_;  // of -1, then of each node
  std::vector<int> sizes_;
};

}  // namespace specdec
