#include "delta_net.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace specdec {
namespace {

float* floats_of(const std::shared_ptr<Bytes>& bytes) {
  return reinterpret_cast<float*>(bytes->data());
}

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

DeltaCache::DeltaCache(std::shared_ptr<const DeltaNet> layer) : layer_(std::move(layer)) {
  const size_t size = layer_->matrix_offset(layer_->o_.value_heads) * sizeof(float);
  committed_ = std::make_shared<Bytes>(size);
  working_ = std::make_shared<Bytes>(size);
  std::memset(committed_->data(), 0, size);
}

void DeltaCache::keep(int, const std::vector<int>& path) {
  int left = path.size();
  require(left <= pending_ && (path.empty() || path.back() == left - 1),
          "a recurrent state can keep only the first of its pending rows");
  if (left == pending_ && left > 0) {
    std::swap(committed_, working_);
    left = 0;
  }
  for (auto saved = saved_.begin(); left > 0; left -= saved++->count) {
    const DeltaNet::Run run{committed_, committed_, saved->first_row, std::min(left, saved->count)};
    last = launch("DeltaReplay", {}, mx::float32, {saved->x, *last},
                  [layer = layer_, run](const Inputs& in, void* out) {
                    layer->advance(run, in.floats(0), nullptr);
                    *static_cast<float*>(out) = 0;
                  });
  }
  saved_.clear();
  pending_ = 0;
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
  std::vector<mx::array> inputs = {x};
  std::vector<Run> runs;
  for (size_t i = 0; i < caches.size(); ++i) {
    const DeltaCache* cache = caches[i];
    const Span& span = layout.spans[i];
    require(cache && cache->layer_.get() == this, "the cache was made for another layer");
    require(std::ranges::count(caches, cache) == 1, "two spans cannot share a cache");
    require(
        span.straight == span.end_slot() && span.first_slot() - span.committed == cache->pending_,
        "a recurrent layer takes only a chain that follows its pending rows");
    runs.push_back({cache->pending_ ? cache->working_ : cache->committed_, cache->working_,
                    span.first_row, span.count});
    if (cache->last) inputs.push_back(*cache->last);
  }
  mx::array out = launch("DeltaNet", {layout.rows, outputs()}, mx::float32, std::move(inputs),
                         [self = shared_from_this(), runs](const Inputs& in, void* out) {
                           for (const Run& run : runs) {
                             self->advance(run, in.floats(0), static_cast<float*>(out));
                           }
                         });
  for (size_t i = 0; i < caches.size(); ++i) {
    caches[i]->last = out;
    caches[i]->saved_.push_back({x, runs[i].first_row, runs[i].count});
    caches[i]->pending_ += runs[i].count;
  }
  return out;
}

// With no `out`, only the state is wanted.
void DeltaNet::advance(const Run& run, const float* x, float* out) const {
  x += run.first_row * columns();
  if (out) out += size_t(run.first_row) * outputs();
  float* mixed = scratch<struct Mixed>(run.count * channels());
  backend_->pool.run(2 * o_.key_heads + o_.value_heads,
                     [&](int head) { convolve(run, head, x, mixed); });
  backend_->pool.run(o_.value_heads, [&](int head) { recur(run, head, x, mixed, out); });
}

// `head` counts the query heads, then the key heads, then the value heads.
void DeltaNet::convolve(const Run& run, int head, const float* x, float* mixed) const {
  const int value_head = head - 2 * o_.key_heads, past = taps() - 1;
  const int size = value_head < 0 ? o_.key_dim : o_.value_dim;
  const size_t first = value_head < 0 ? head * size : channels() - outputs() + value_head * size;
  // Rows before 0 are the ones that the state remembers.
  auto input = [&](int row) {
    return (row < 0 ? floats_of(run.from) + (past + row) * channels() : x + row * columns()) +
           first;
  };
  for (int row = 0; row < run.count; ++row) {
    float* sum = mixed + row * channels() + first;
    std::fill_n(sum, size, 0.0f);
    for (int tap = 0; tap <= past; ++tap) {
      const float *weights = &o_.convolution[tap * channels() + first],
                  *in = input(row - past + tap);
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
  for (int i = 0; i < past; ++i) {
    std::copy_n(input(run.count - past + i), size, floats_of(run.to) + i * channels() + first);
  }
}

void DeltaNet::recur(const Run& run, int head, const float* x, const float* mixed,
                     float* out) const {
  const Isa& isa = backend_->isa;
  const int key_at = head / (o_.value_heads / o_.key_heads) * o_.key_dim;
  const int keys = o_.key_heads * o_.key_dim, value_at = head * o_.value_dim;
  const float* from = floats_of(run.from) + matrix_offset(head);
  float* to = floats_of(run.to) + matrix_offset(head);
  float* y = scratch<struct Recalled>(o_.value_dim);
  for (size_t row = 0; row < size_t(run.count); ++row, from = to) {
    const float *qkv = mixed + row * channels(), *gates = x + row * columns() + channels();
    const float b = gates[outputs() + head], a = gates[outputs() + o_.value_heads + head];
    const float decay = std::exp(-o_.rates[head] * softplus(a + o_.step_biases[head]));
    // A decay this small leaves nothing but denormal numbers, which are slow.
    isa.delta_step(
        {o_.key_dim, o_.value_dim, qkv + key_at, qkv + keys + key_at, qkv + 2 * keys + value_at,
         decay < 1e-20f ? 0 : decay, 1 / (1 + std::exp(-b)), y},
        from, to);
    if (!out) continue;
    isa.rms_norm(y, o_.gain.data(), o_.eps, o_.value_dim, y);
    isa.gate(Activation::silu, gates + value_at, y, o_.value_dim, out + row * outputs() + value_at);
  }
}

}  // namespace specdec
