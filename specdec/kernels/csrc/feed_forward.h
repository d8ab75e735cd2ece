// The second half of a decoder layer: a gated MLP, or a mixture of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "projection.h"

namespace specdec {

using Part = std::shared_ptr<const Projection>;

class FeedForward : public std::enable_shared_from_this<FeedForward> {
 public:
  virtual ~FeedForward() = default;
  virtual int hidden() const = 0;
  virtual size_t nbytes() const = 0;  // of the weights that one row meets

  // out = residual + f(x), each (rows, hidden). All three may be the same memory.
  virtual void run(const float* x, size_t rows, const float* residual, float* out) const = 0;

  mx::array apply(const mx::array& x, const mx::array& residual) const {
    require_matrix("the feed-forward input", x, -1, hidden());
    const int rows = x.shape(0);
    require_matrix("the residual", residual, rows, hidden());
    return launch("FeedForward", x.shape(), mx::float32, {x, residual},
                  [self = shared_from_this(), rows](const Inputs& in, void* out) {
                    self->run(in.floats(0), rows, in.floats(1), static_cast<float*>(out));
                  });
  }
};

class GatedMlp final : public FeedForward {
 public:
  GatedMlp(Part gate_up, Part down) : gate_up_(gate_up), down_(down) {
    require(gate_up->outputs() == down->inputs() && down->outputs() == gate_up->inputs(),
            "the sizes of a layer's parts do not fit together");
  }

  int hidden() const override { return down_->outputs(); }
  size_t nbytes() const override { return gate_up_->nbytes() + down_->nbytes(); }

  void run(const float* x, size_t rows, const float* residual, float* out) const override {
    float* gated = scratch<struct Gated>(rows * down_->inputs());
    gate_up_->run(x, rows, nullptr, gated);
    down_->run(gated, rows, residual, out);
  }

 private:
  Part gate_up_, down_;
};

// Each row goes to the `chosen` experts that the router scores highest. Any norm is inside the
// router and the experts. With a `shared_gate`, every row also goes to the last expert, whose share
// is the sigmoid of that gate's score.
class Mixture final : public FeedForward {
 public:
  Mixture(Part router, std::vector<GatedMlp> experts, int chosen, bool renormalises,
          Part shared_gate)
      : router_(router),
        shared_gate_(shared_gate),
        experts_(experts),
        chosen_(chosen),
        renormalises_(renormalises) {
    require(router->outputs() + bool(shared_gate) == std::ssize(experts) && chosen > 0 &&
                chosen <= router->outputs(),
            "the router must score every expert, and choose from one to all");
    require(!shared_gate || (shared_gate->inputs() == hidden() && shared_gate->outputs() == 1),
            "the shared expert's gate must give one score");
    for (const auto& expert : experts) {
      require(expert.hidden() == hidden(), "the experts must fit the router");
    }
  }

  int hidden() const override { return router_->inputs(); }
  size_t nbytes() const override {
    const size_t shared = shared_gate_ ? shared_gate_->nbytes() + experts_.back().nbytes() : 0;
    return router_->nbytes() + chosen_ * experts_[0].nbytes() + shared;
  }

  // An expert's rows go together, so that its weights are read once. A row sums its experts in
  // the order of their numbers, whatever the other rows chose.
  void run(const float* x, size_t rows, const float* residual, float* out) const override {
    const size_t n = hidden();
    const std::vector<std::vector<Route>> routes = route(x, rows);
    std::vector<size_t> used, starts;  // the experts that have rows, and where those lie in `all`
    for (size_t expert = 0, start = 0; expert < routes.size(); start += routes[expert++].size()) {
      if (routes[expert].empty()) continue;
      used.push_back(expert);
      starts.push_back(start * n);
    }
    float* all = scratch<struct Routed>(rows * (chosen_ + bool(shared_gate_)) * n);
    auto run_expert = [&](int u) {
      const std::vector<Route>& own = routes[used[u]];
      float* y = all + starts[u];
      for (size_t i = 0; i < own.size(); ++i) std::copy_n(x + own[i].row * n, n, y + i * n);
      experts_[used[u]].run(y, own.size(), nullptr, y);
    };
    // Where there are enough to go round, a thread takes whole experts, and so seldom waits.
    if (Pool& pool = router_->pool(); std::ssize(used) >= 4 * pool.threads()) {
      pool.run(used.size(), run_expert);
    } else {
      for (size_t u = 0; u < used.size(); ++u) run_expert(u);
    }

    float* sums = scratch<struct Sums>(rows * n);
    std::fill_n(sums, rows * n, 0.0f);
    for (const auto& own : routes) {
      for (const auto [row, share] : own) {
        for (size_t k = 0; k < n; ++k) sums[row * n + k] += share * all[k];
        all += n;
      }
    }
    std::transform(sums, sums + rows * n, residual, out, std::plus());
  }

 private:
  struct Route {
    size_t row;
    float share;
  };

  // For each expert, the rows that chose it, with their weights.
  std::vector<std::vector<Route>> route(const float* x, size_t rows) const {
    const int count = router_->outputs();
    float* scores = scratch<struct RouterScores>(rows * count);
    router_->run(x, rows, nullptr, scores);
    std::vector<std::vector<Route>> routes(experts_.size());
    std::vector<int> order(count);
    for (size_t row = 0; row < rows; ++row, scores += count) {
      // NaN cannot be sorted. As infinity, it still makes the row's result NaN.
      std::replace_if(scores, scores + count, [](float s) { return std::isnan(s); }, INFINITY);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::partial_sort(order, order.begin() + chosen_, {},
                                [&](int i) { return std::pair(-scores[i], i); });
      auto odds = [&](int rank) { return std::exp(scores[order[rank]] - scores[order[0]]); };
      float total = 0;
      for (int rank = 0; rank < (renormalises_ ? chosen_ : count); ++rank) total += odds(rank);
      for (int rank = 0; rank < chosen_; ++rank) {
        routes[order[rank]].push_back({row, odds(rank) / total});
      }
    }
    if (shared_gate_) {
      scores = scratch<struct RouterScores>(rows);
      shared_gate_->run(x, rows, nullptr, scores);
      for (size_t row = 0; row < rows; ++row) {
        routes.back().push_back({row, 1 / (1 + std::exp(-scores[row]))});
      }
    }
    return routes;
  }

  Part router_, shared_gate_;  // the second may be null
  std::vector<GatedMlp> experts_;
  int chosen_;
  bool renormalises_;
};

}  // namespace specdec
