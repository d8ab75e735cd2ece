#include "attention.h"

#include <algorithm>
#include <cmath>

namespace specdec {

// A span's cache, as it was when the kernel joined the graph.
struct Attention::Opened {
  KVPages pages;
  std::shared_ptr<const View> view;
  int chunk = 0;  // of `logged`, which is empty unless the cache has a log
  AttentionLog::Rows logged = {};
};

// One evaluation: first every new key and value is stored, then the queries attend.
class Attention::Pass {
 public:
  Pass(const Attention& layer, const Layout& layout, const std::vector<Opened>& caches,
       const float* x, float* out)
      : o_(layer.o_),
        isa_(layer.backend_->isa),
        pool_(layer.backend_->pool),
        layout_(layout),
        caches_(caches),
        x_(x),
        columns_(layer.inputs()),
        query_stride_(layer.query_stride()),
        query_columns_(layer.query_columns()),
        pairs_(o_.frequencies.size()),
        turns_(scratch<struct Turns>(2 * pairs_ * layout.rows)),
        out_(out) {}

  void run() {
    pool_.run(layout_.spans.size(), [&](int span) { find_turns(layout_.spans[span]); });
    if (o_.writes_only) return store_all(), void(std::fill_n(out_, layout_.rows, 0.0f));

    // If one task has all of a KV head's queries, it can store that head too, and none waits.
    const std::vector<Task> tasks = plan();
    const bool one_each = tasks.size() == layout_.spans.size() * o_.kv_heads;
    if (!one_each) store_all();
    pool_.run(tasks.size(), [&](int i) {
      if (one_each) store(tasks[i].span, tasks[i].kv_head);
      attend(tasks[i]);
    });
  }

 private:
  struct Task {
    int span, kv_head;
    int first, count;  // of the span's queries on that head, ordered by row
  };

  int group() const { return o_.heads / o_.kv_heads; }

  // Queries that share a KV head go together, unless that would leave a thread without work.
  std::vector<Task> plan() const {
    const int most = std::min(kMaxQueries, divide_up(layout_.rows * o_.heads, pool_.threads()));
    std::vector<Task> tasks;
    for (int span = 0; span < std::ssize(layout_.spans); ++span) {
      const Split queries(layout_.spans[span].count * group(), most);
      for (int head = 0; head < o_.kv_heads; ++head) {
        for (int i = 0; i < queries.count; ++i) {
          tasks.push_back({span, head, queries.start(i), queries.size(i)});
        }
      }
    }
    return tasks;
  }

  // turns_[row] holds the cosines, then the sines.
  void find_turns(const Span& span) {
    for (int i = 0; i < span.count; ++i) {
      const int position = span.positions[span.positions.size() - span.count + i];
      float* turn = turns_ + 2 * pairs_ * (span.first_row + i);
      for (size_t pair = 0; pair < pairs_; ++pair) {
        const bool is_plain = span.rope_positions.empty();
        const int own = is_plain ? position : span.rope_positions[i][o_.axes[pair]];
        const float angle = own * o_.frequencies[pair];
        turn[pair] = std::cos(angle) * o_.rope_scale;
        turn[pairs_ + pair] = std::sin(angle) * o_.rope_scale;
      }
    }
  }

  // Copies a query or a key, with its norm and RoPE.
  void prepare(int row, const float* raw, const std::vector<float>& gain, float* head) const {
    if (gain.empty()) {
      std::copy_n(raw, o_.dim, head);
    } else {
      isa_.rms_norm(raw, gain.data(), o_.eps, o_.dim, head);
    }
    const float *cos = turns_ + 2 * pairs_ * row, *sin = cos + pairs_;
    const size_t step = o_.interleaved ? 2 : 1, gap = o_.interleaved ? 1 : pairs_;
    for (size_t i = 0; i < pairs_; ++i) {
      const float a = head[i * step], b = head[i * step + gap];
      head[i * step] = a * cos[i] - b * sin[i];
      head[i * step + gap] = a * sin[i] + b * cos[i];
    }
  }

  void store_all() const {
    pool_.run(layout_.spans.size() * o_.kv_heads,
              [&](int i) { store(i / o_.kv_heads, i % o_.kv_heads); });
  }

  void store(int span_index, int head) const {
    if (o_.shared) return;
    const Span& span = layout_.spans[span_index];
    const HeadCache cache = caches_[span_index].pages.head(head);
    float *key = scratch<struct Key>(o_.dim), *normed = scratch<struct Value>(o_.dim);
    for (int i = 0; i < span.count; ++i) {
      const int row = span.first_row + i;
      const float* raw = x_ + row * columns_ + query_columns_ + head * o_.dim;
      const float* value = raw + o_.kv_heads * o_.dim;
      prepare(row, raw, o_.key_gain, key);
      if (o_.norm_values) isa_.rms_norm(value, nullptr, o_.eps, o_.dim, normed);
      isa_.store_kv(cache, span.first_slot() + i, key, o_.norm_values ? normed : value);
    }
  }

  void attend(const Task& task) const {
    const Span& span = layout_.spans[task.span];
    const Opened& opened = caches_[task.span];
    const HeadCache cache = opened.pages.head(task.kv_head);
    auto row_of = [&](int i) { return span.first_row + (task.first + i) / group(); };
    auto head_of = [&](int i) { return task.kv_head * group() + (task.first + i) % group(); };
    auto raw_of = [&](int i) { return x_ + row_of(i) * columns_ + head_of(i) * query_stride_; };

    // A stride of an odd number of cache lines spreads the rows of scores over the cache's sets.
    const size_t stride = divide_up(span.end_slot(), 32) * 32 + 16;
    float* vectors = scratch<struct Vectors>(task.count * cache.padded_dim);
    Queries queries{task.count,
                    vectors,
                    {},
                    o_.window,
                    o_.bidirectional ? span.end_slot() : 0,
                    scratch<struct Scores>(task.count * stride),
                    stride,
                    scratch<struct Results>(task.count * cache.padded_dim),
                    scratch<struct Expanded>(kValueRun * cache.padded_dim),
                    scratch<struct GroupSums>(task.count * cache_groups(o_.dim)),
                    opened.view ? opened.view->data() + task.kv_head * span.committed : nullptr,
                    task.first > 0,
                    opened.chunk};
    queries.score_cap = o_.score_cap;
    for (int i = 0; i < task.count; ++i) {
      float* query = vectors + i * cache.padded_dim;
      prepare(row_of(i), raw_of(i), o_.query_gain, query);
      for (int d = 0; d < o_.dim; ++d) query[d] *= o_.scale;
      queries.slots[i] = span.first_slot() + row_of(i) - span.first_row;
      if (!o_.sinks.empty()) queries.sinks[i] = &o_.sinks[head_of(i)];
      if (opened.chunk)
        queries.shares[i] = opened.logged[row_of(i) - span.first_row]->of(head_of(i));
    }
    isa_.attend(cache, span.ancestry(), queries);
    for (int i = 0; i < task.count; ++i) {
      float* result = queries.out + i * cache.padded_dim;
      if (o_.gated) isa_.gate(Activation::sigmoid, raw_of(i) + o_.dim, result, o_.dim, result);
      std::copy_n(result, o_.dim, out_ + (size_t(row_of(i)) * o_.heads + head_of(i)) * o_.dim);
    }
  }

  const AttentionOptions& o_;
  const Isa& isa_;
  Pool& pool_;
  const Layout& layout_;
  const std::vector<Opened>& caches_;
  const float* x_;
  size_t columns_, query_stride_, query_columns_, pairs_;
  float* turns_;
  float* out_;
};

Attention::Attention(std::shared_ptr<Backend> backend, AttentionOptions options)
    : backend_(std::move(backend)),
      o_(std::move(options)),
      shape_{o_.kv_heads, o_.dim, backend_->isa.lanes, o_.half_cache ? Format::f16 : Format::f32,
             o_.cache_bits} {
  require(o_.cache_bits == 0 || o_.cache_bits == 4 || o_.cache_bits == 8,
          "a cache has 4 or 8 bits, or floats");
  require(o_.dim > 0 && o_.heads > 0 && o_.kv_heads > 0 && o_.heads % o_.kv_heads == 0,
          "heads must be a positive multiple of kv_heads, and the head size positive");
  require(2 * o_.frequencies.size() <= size_t(o_.dim), "RoPE cannot rotate more than a head");
  require(o_.axes.size() == o_.frequencies.size() &&
              std::ranges::all_of(o_.axes, [](int axis) { return axis >= 0 && axis < kAxes; }),
          "each rotated pair needs an axis from 0 to 2");
  for (const auto* gain : {&o_.query_gain, &o_.key_gain}) {
    require(gain->empty() || std::ssize(*gain) == o_.dim,
            "a head's gain must have the head's size");
  }
  require(o_.sinks.empty() || std::ssize(o_.sinks) == o_.heads, "each head needs a sink");
  require(o_.window >= 0, "the window cannot be negative");
}

mx::array Attention::apply(const mx::array& x, std::shared_ptr<const Layout> layout,
                           const std::vector<KVCache*>& caches) const {
  require_matrix("attention's input", x, layout->rows, inputs());
  auto work = [attend = open(std::move(layout), caches)](const Inputs& in, void* out) {
    attend(in.floats(0), static_cast<float*>(out));
  };
  return launch_on_caches("Attention", x, outputs(), caches, std::move(work));
}

Attention::Attend Attention::open(std::shared_ptr<const Layout> layout,
                                  const std::vector<KVCache*>& caches) const {
  require(caches.size() == layout->spans.size(), "attention needs a cache for each span");
  std::vector<Opened> opened;
  for (size_t i = 0; i < caches.size(); ++i) {
    require(caches[i] && caches[i]->shape() == shape_, "the cache was made for another layer");
    require(std::ranges::count(caches, caches[i]) == 1, "two spans cannot share a cache");
    const Span& span = layout->spans[i];
    require(!o_.bidirectional || span.straight == span.end_slot(), "a block must be a chain");
    const int oldest = o_.window ? std::max(0, span.committed - o_.window + 1) : 0;
    const int first_written = o_.shared ? span.end_slot() : span.first_slot();
    KVCache& cache = *caches[i];
    require(!cache.view || cache.view->size() == size_t(o_.kv_heads) * span.committed,
            "a view needs a flag for each head and each committed token");
    opened.push_back({cache.open(oldest, first_written, span.end_slot()), cache.view});
    cache.forget(oldest);
    if (cache.log && !cache.view && !o_.shared) {
      const int earlier = span.first_slot() - span.committed;
      opened.back().chunk = cache.log->chunk();
      opened.back().logged = cache.log->add(earlier, span.count, o_.heads, span.end_slot());
    }
  }
  return [self = shared_from_this(), layout, opened = std::move(opened)](
             const float* x, float* out) { Pass(*self, *layout, opened, x, out).run(); };
}

mx::array launch_on_caches(const char* name, const mx::array& x, int out_columns,
                           const std::vector<KVCache*>& caches, Work work) {
  std::vector<mx::array> inputs = {x};
  for (const KVCache* cache : caches) {
    if (cache->last && cache->last->id() != inputs.back().id()) inputs.push_back(*cache->last);
  }
  mx::array out =
      launch(name, {x.shape(0), out_columns}, mx::float32, std::move(inputs), std::move(work));
  for (KVCache* cache : caches) cache->last = out;
  return out;
}

}  // namespace specdec
