// Gated DeltaNet's convolution, recurrence and gated norm, as one primitive over packed rows.
#pragma once

#include "layout.h"
#include "walk.h"

namespace specdec {

struct DeltaOptions {
  int key_heads, value_heads, key_dim, value_dim;
  std::vector<float> convolution;         // [tap][channel], the oldest input's tap first
  std::vector<float> rates, step_biases;  // exp(A_log) and dt_bias, for each value head
  std::vector<float> gain;                // of the output's norm, for each value dimension
  float eps;
};

class DeltaNet;

// One layer's state for one sequence. A pass leaves the committed state alone and writes a second
// one, which is the state after one of its rows: the tip. Keeping the path to the tip swaps the
// two, and keeping any other replays its saved inputs.
// As in KVCache, `last` orders the kernels that touch the states.
class DeltaCache {
 public:
  explicit DeltaCache(std::shared_ptr<const DeltaNet> layer);

  void keep(int committed, const std::vector<int>& path);
  // A cache with a copy of the committed state.
  DeltaCache fork();
  size_t nbytes() const { return committed_->size() + working_->size(); }

  std::optional<mx::array> last;

 private:
  friend class DeltaNet;
  struct Saved {
    mx::array x;
    int row;
  };
  struct Run;

  // The work of a pass. It adds the arrays that it reads to `inputs`, of which x is the first.
  Run extend(const mx::array& x, const Span& span, std::vector<mx::array>& inputs);
  // Walks over some pending `rows`, whose `parents` count among those.
  Run run_over(const std::vector<int>& rows, std::vector<int> parents,
               std::vector<mx::array>& inputs) const;

  std::shared_ptr<const DeltaNet> layer_;
  std::shared_ptr<Bytes> committed_, working_;
  std::vector<Saved> saved_;  // each pending row's input
  int tip_ = -1;              // none, if `working_` is of no use
};

class DeltaNet : public std::enable_shared_from_this<DeltaNet> {
 public:
  DeltaNet(std::shared_ptr<Backend> backend, DeltaOptions options);

  // x: (rows, [queries | keys | values | gates | b | a]), with a cache for each span.
  // Returns (rows, value_heads * value_dim).
  mx::array apply(const mx::array& x, const Layout& layout,
                  const std::vector<DeltaCache*>& caches) const;

 private:
  friend class DeltaCache;
  using Run = DeltaCache::Run;
  using Rows = std::vector<const float*>;  // the input of each of a run's nodes

  void advance(const Run& run, const Inputs& in, float* out) const;
  void convolve(const Run& run, int head, const Rows& x, float* mixed) const;
  void recur(const Run& run, int head, const Rows& x, const float* mixed, float* out) const;

  int outputs() const { return o_.value_heads * o_.value_dim; }
  size_t channels() const { return 2 * o_.key_heads * o_.key_dim + outputs(); }
  size_t columns() const { return channels() + outputs() + 2 * o_.value_heads; }
  int taps() const { return o_.convolution.size() / channels(); }
  // In floats, from the start of a state.
  size_t matrix_offset(int head) const;

  std::shared_ptr<Backend> backend_;
  DeltaOptions o_;
};

}  // namespace specdec
