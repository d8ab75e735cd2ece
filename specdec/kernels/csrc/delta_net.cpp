#include "delta_net.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace specdec {
namespace {

float* floats_of(const std::shared_ptr<Bytes>& bytes) {
  return reinterpret_cast<float*>(bytes->data());
}

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

// Advances a state over a tree of rows. A state is [tap][channel] inputs, then each head's matrix.
struct DeltaCache::Run {
  struct Source {
    int input, row;
  };

  std::vector<Source> sources;  // for each node, as are the parents
  std::vector<int> parents;
  Walk walk;
  std::shared_ptr<Bytes> from, to;  // `to` gets the state after the walk's last step
  int replayed = 0;                 // the first so many nodes give no output
};

DeltaCache::DeltaCache(std::shared_ptr<const DeltaNet> layer) : layer_(std::move(layer)) {
  const size_t size = layer_->matrix_offset(layer_->o_.value_heads) * sizeof(float);
  committed_ = std::make_shared<Bytes>(size);
  working_ = std::make_shared<Bytes>(size);
  std::memset(committed_->data(), 0, size);
}

DeltaCache::Run DeltaCache::run_over(const std::vector<int>& rows, std::vector<int> parents,
                                     std::vector<mx::array>& inputs) const {
  std::vector<Run::Source> sources;
  for (int row : rows) {
    const mx::array& x = saved_[row].x;
    const int input = std::ranges::find(inputs, x.id(), &mx::array::id) - inputs.begin();
    if (input == std::ssize(inputs)) inputs.push_back(x);
    sources.push_back({input, saved_[row].row});
  }
  Walk walk(parents);
  return {std::move(sources), std::move(parents), std::move(walk), committed_, committed_};
}

DeltaCache::Run DeltaCache::extend(const mx::array& x, const Span& span,
                                   std::vector<mx::array>& inputs) {
  const int earlier = span.first_slot() - span.committed, pending = span.parents.size();
  saved_.erase(saved_.begin() + earlier, saved_.end());
  for (int i = 0; i < span.count; ++i) saved_.push_back({x, span.first_row + i});

  // If the new rows all descend from the tip, they start there. Otherwise they start from the
  // committed state, and their pending ancestors are replayed.
  const auto follows_tip = [&](int parent) { return parent == tip_ || parent >= earlier; };
  const bool resumes = tip_ >= 0 && tip_ < earlier &&
                       std::all_of(span.parents.begin() + earlier, span.parents.end(), follows_tip);
  std::vector<bool> is_needed(pending);
  for (int row = pending - 1; row >= 0; --row) {
    if (row >= earlier) is_needed[row] = true;
    if (is_needed[row] && !resumes && span.parents[row] >= 0) is_needed[span.parents[row]] = true;
  }
  std::vector<int> rows, parents, node_of(pending, -1);
  for (int row = 0; row < pending; ++row) {
    if (!is_needed[row]) continue;
    node_of[row] = rows.size();
    rows.push_back(row);
    parents.push_back(span.parents[row] < 0 ? -1 : node_of[span.parents[row]]);
  }

  Run run = run_over(rows, std::move(parents), inputs);
  if (resumes) run.from = working_;
  run.to = working_;
  run.replayed = rows.size() - span.count;
  tip_ = rows[run.walk.steps.back().node];
  return run;
}

void DeltaCache::keep(int, const std::vector<int>& path) {
  require(std::ranges::all_of(path, [&](int row) { return row >= 0 && row < std::ssize(saved_); }),
          "a recurrent state can keep only its pending rows");
  if (!path.empty() && path.back() == tip_) {
    std::swap(committed_, working_);
  } else if (!path.empty()) {
    std::vector<int> chain(path.size());
    std::iota(chain.begin(), chain.end(), -1);
    std::vector<mx::array> inputs = {*last};
    Run run = run_over(path, std::move(chain), inputs);
    run.replayed = path.size();
    last = launch("DeltaReplay", {}, mx::float32, std::move(inputs),
                  [layer = layer_, run = std::move(run)](const Inputs& in, void* out) {
                    layer->advance(run, in, nullptr);
                    *static_cast<float*>(out) = 0;
                  });
  }
  saved_.clear();
  tip_ = -1;
}

DeltaCache DeltaCache::fork() {
  if (last) last->eval();
  DeltaCache forked(layer_);
  std::memcpy(forked.committed_->data(), committed_->data(), committed_->size());
  return forked;
}

DeltaNet::DeltaNet(std::shared_ptr<Backend> backend, DeltaOptions options)
    : backend_(std::move(backend)), o_(std::move(options)) {
  require(std::min({o_.key_heads, o_.value_heads, o_.key_dim, o_.value_dim}) > 0 &&
              o_.value_heads % o_.key_heads == 0,
          "value heads must be a positive multiple of key heads, and their sizes positive");
  require(taps() > 0 && o_.convolution.size() == taps() * channels() &&
              std::ssize(o_.rates) == o_.value_heads &&
              std::ssize(o_.step_biases) == o_.value_heads && std::ssize(o_.gain) == o_.value_dim,
          "the sizes of a DeltaNet's weights do not fit its heads");
}

size_t DeltaNet::matrix_offset(int head) const {
  const int width = kDeltaVectors * backend_->isa.lanes;
  const size_t matrix = size_t(divide_up(o_.value_dim, width)) * width * o_.key_dim;
  return divide_up((taps() - 1) * channels(), 16) * 16 + head * matrix;
}

mx::array DeltaNet::apply(const mx::array& x, const Layout& layout,
                          const std::vector<DeltaCache*>& caches) const {
  require_matrix("a DeltaNet's input", x, layout.rows, columns());
  require(caches.size() == layout.spans.size(), "a DeltaNet needs a cache for each span");
  for (size_t i = 0; i < caches.size(); ++i) {
    const DeltaCache* cache = caches[i];
    const Span& span = layout.spans[i];
    require(cache && cache->layer_.get() == this, "the cache was made for another layer");
    require(std::ranges::count(caches, cache) == 1, "two spans cannot share a cache");
    require(span.first_slot() - span.committed <= std::ssize(cache->saved_),
            "a recurrent layer's rows must follow its pending rows");
  }
  std::vector<mx::array> inputs = {x};
  std::vector<Run> runs;
  for (size_t i = 0; i < caches.size(); ++i) {
    runs.push_back(caches[i]->extend(x, layout.spans[i], inputs));
    if (caches[i]->last) inputs.push_back(*caches[i]->last);
  }
  auto work = [self = shared_from_this(), runs = std::move(runs)](const Inputs& in, void* out) {
    for (const Run& run : runs) self->advance(run, in, static_cast<float*>(out));
  };
  mx::array out =
      launch("DeltaNet", {layout.rows, outputs()}, mx::float32, std::move(inputs), std::move(work));
  for (DeltaCache* cache : caches) cache->last = out;
  return out;
}

void DeltaNet::advance(const Run& run, const Inputs& in, float* out) const {
  Rows x;
  for (auto [input, row] : run.sources) x.push_back(in.floats(input) + row * columns());
  float* mixed = scratch<struct Mixed>(x.size() * channels());
  backend_->pool.run(2 * o_.key_heads + o_.value_heads,
                     [&](int head) { convolve(run, head, x, mixed); });
  backend_->pool.run(o_.value_heads, [&](int head) { recur(run, head, x, mixed, out); });
}

// `head` counts the query heads, then the key heads, then the value heads.
void DeltaNet::convolve(const Run& run, int head, const Rows& x, float* mixed) const {
  const int value_head = head - 2 * o_.key_heads, past = taps() - 1;
  const int size = value_head < 0 ? o_.key_dim : o_.value_dim;
  const size_t first = value_head < 0 ? head * size : channels() - outputs() + value_head * size;
  // The input that lies `back` rows up a node's path. Below 0 are those that the state remembers.
  auto input = [&](int node, int back) {
    for (; back > 0; --back) node = node < 0 ? node - 1 : run.parents[node];
    return (node < 0 ? floats_of(run.from) + (past + node) * channels() : x[node]) + first;
  };
  for (int node = 0; node < std::ssize(x); ++node) {
    float* sum = mixed + node * channels() + first;
    std::fill_n(sum, size, 0.0f);
    for (int tap = 0; tap <= past; ++tap) {
      const float *weights = &o_.convolution[tap * channels() + first],
                  *in = input(node, past - tap);
      for (int i = 0; i < size; ++i) sum[i] += weights[i] * in[i];
    }
    backend_->isa.gate(Activation::sigmoid, sum, sum, size, sum);  // SiLU
    if (value_head < 0) {
      // Keys get length 1, and queries length 1 / sqrt(size).
      backend_->isa.rms_norm(sum, nullptr, 1e-6f / size, size, sum);
      const float scale = head < o_.key_heads ? 1.0f / size : 1 / std::sqrt(float(size));
      for (int i = 0; i < size; ++i) sum[i] *= scale;
    }
  }
  const int tip = run.walk.steps.back().node;
  for (int i = 0; i < past; ++i) {
    std::copy_n(input(tip, past - 1 - i), size, floats_of(run.to) + i * channels() + first);
  }
}

void DeltaNet::recur(const Run& run, int head, const Rows& x, const float* mixed,
                     float* out) const {
  const Isa& isa = backend_->isa;
  const int key_at = head / (o_.value_heads / o_.key_heads) * o_.key_dim;
  const int keys = o_.key_heads * o_.key_dim, value_at = head * o_.value_dim;
  const size_t matrix = matrix_offset(1) - matrix_offset(0);
  float* branches = scratch<struct Branches>((run.walk.buffers - 1) * matrix);
  auto state = [&](int buffer) {
    if (buffer > 0) return branches + (buffer - 1) * matrix;
    return floats_of(buffer < 0 ? run.from : run.to) + matrix_offset(head);
  };
  float* y = scratch<struct Recalled>(o_.value_dim);
  for (auto [node, from, to] : run.walk.steps) {
    const float *qkv = mixed + node * channels(), *gates = x[node] + channels();
    const float b = gates[outputs() + head], a = gates[outputs() + o_.value_heads + head];
    const float decay = std::exp(-o_.rates[head] * softplus(a + o_.step_biases[head]));
    // A decay this small leaves nothing but denormal numbers, which are slow.
    isa.delta_step(
        {o_.key_dim, o_.value_dim, qkv + key_at, qkv + keys + key_at, qkv + 2 * keys + value_at,
         decay < 1e-20f ? 0 : decay, 1 / (1 + std::exp(-b)), y},
        state(from), state(to));
    if (node < run.replayed) continue;
    const size_t row = run.sources[node].row;
    isa.rms_norm(y, o_.gain.data(), o_.eps, o_.value_dim, y);
    isa.gate(Activation::silu, gates + value_at, y, o_.value_dim, out + row * outputs() + value_at);
  }
}

}  // namespace specdec
