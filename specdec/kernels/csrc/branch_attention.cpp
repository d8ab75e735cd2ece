#include "branch_attention.h"

#include <algorithm>

#include "loops.h"

namespace specdec {
namespace {

struct KeyRange {
  int first, end;          // the shared run
  int own_first, own_end;  // the row's own

  int own() const { return own_end - own_first; }
};

struct BranchProblem {
  int rows, keys, heads, kv_heads, dim;
  float scale;
  const float *q, *k, *v;
  const int* order;
  const KeyRange* key_ranges;
  const float* gradient;  // null in the forward pass
};

// One KV head. Queries go in tiles, whose shared runs are multiplied as one dense block.
class BranchHead {
 public:
  BranchHead(const Isa& isa, const BranchProblem& p, int head)
      : isa_(isa),
        p_(p),
        head_(head),
        group_(p.heads / p.kv_heads),
        panel_(2 * isa.lanes),
        width_(divide_up(p.dim, panel_) * panel_),
        slots_(divide_up(p.keys, panel_) * panel_),
        keys_(gather<struct Keys>(p.k)),
        values_(gather<struct Values>(p.v)) {}

  void forward(float* out) {
    for_each_tile([&] {
      mix(weights_, values_, out);  //
    });
  }

  void backward(float* d_queries, float* d_keys, float* d_values) {
    float* key_sums = zeros<struct KeySums>(size_t(slots_) * width_);
    float* value_sums = zeros<struct ValueSums>(size_t(slots_) * width_);
    for_each_tile([&] {
      const float* d_out = copy_tile<struct Gradients>(p_.gradient);
      float* d_scores = score<struct ScoreGradients>(d_out, values_);
      for (int i = 0; i < count_; ++i) {
        const float* weights = weights_ + i * stride_;
        float* d = d_scores + i * stride_;
        const float mean = dot(weights, d, stride_);
        for (int j = 0; j < stride_; ++j) d[j] = weights[j] * (d[j] - mean) * p_.scale;
      }
      mix(d_scores, keys_, d_queries);
      spread(d_scores, queries_, key_sums);
      spread(weights_, d_out, value_sums);
    });
    for (int slot = 0; slot < p_.keys; ++slot) {
      std::copy_n(key_sums + size_t(slot) * width_, p_.dim, d_keys + key_at(slot));
      std::copy_n(value_sums + size_t(slot) * width_, p_.dim, d_values + key_at(slot));
    }
  }

 private:
  static constexpr int kTile = 32;

  // Keys or values in their listed order, twice: [slot][width], and [panel][dim][slot].
  struct Table {
    const float *rows, *panels;
  };

  template <typename Tag>
  static float* zeros(size_t count) {
    float* data = scratch<Tag>(count);
    std::fill_n(data, count, 0.0f);
    return data;
  }

  size_t key_at(int slot) const { return (size_t(p_.order[slot]) * p_.kv_heads + head_) * p_.dim; }
  const KeyRange& key_range(int i) const { return p_.key_ranges[(first_ + i) / group_]; }
  size_t query_at(int i) const {
    const size_t row = (first_ + i) / group_, head = head_ * group_ + (first_ + i) % group_;
    return (row * p_.heads + head) * p_.dim;
  }

  template <typename Tag>
  Table gather(const float* from) const {
    float* rows = zeros<Tag>(2 * size_t(slots_) * width_);
    float* panels = rows + size_t(slots_) * width_;
    for (int slot = 0; slot < p_.keys; ++slot) {
      const float* row = from + key_at(slot);
      float* column = panels + size_t(slot - slot % panel_) * p_.dim + slot % panel_;
      std::copy_n(row, p_.dim, rows + size_t(slot) * width_);
      for (int d = 0; d < p_.dim; ++d) column[d * panel_] = row[d];
    }
    return {rows, panels};
  }

  template <typename Tag>
  const float* copy_tile(const float* from) const {
    float* tile = zeros<Tag>(kTile * width_);
    for (int i = 0; i < count_; ++i) std::copy_n(from + query_at(i), p_.dim, tile + i * width_);
    return tile;
  }

  // Calls `body` with `queries_` and `weights_` set. A tile ends where the text changes.
  template <typename Body>
  void for_each_tile(Body body) {
    for (first_ = 0; first_ < p_.rows * group_; first_ += count_) {
      int begin = key_range(0).first, end = key_range(0).end, own = key_range(0).own();
      for (count_ = 1; count_ < std::min(kTile, p_.rows * group_ - first_); ++count_) {
        const KeyRange& next = key_range(count_);
        if (next.first >= end || next.end <= begin) break;
        begin = std::min(begin, next.first), end = std::max(end, next.end);
        own = std::max(own, next.own());
      }
      begin_ = begin / panel_ * panel_;
      shared_ = divide_up(end - begin_, panel_) * panel_;
      stride_ = shared_ + divide_up(own, 16) * 16;
      queries_ = copy_tile<struct Queries>(p_.q);
      weights_ = score<struct Weights>(queries_, keys_);
      for (int i = 0; i < count_; ++i) softmax(key_range(i), weights_ + i * stride_);
      body();
    }
  }

  // [query][stride]: the dot products with the tile's shared slots, then with the query's own.
  template <typename Tag>
  float* score(const float* x, const Table& table) const {
    float* scores = zeros<Tag>(kTile * stride_);
    isa_.multiply_add({count_, shared_, p_.dim, x, width_, 1,
                       table.panels + size_t(begin_) * p_.dim, panel_, p_.dim * panel_, scores,
                       stride_});
    for_each_own([&](int i, size_t slot, int at) {
      scores[at] = dot(x + i * width_, table.rows + slot * width_, p_.dim);
    });
    return scores;
  }

  void softmax(const KeyRange& seen, float* scores) const {
    std::fill(scores, scores + seen.first - begin_, -INFINITY);
    std::fill(scores + seen.end - begin_, scores + shared_, -INFINITY);
    std::fill(scores + shared_ + seen.own(), scores + stride_, -INFINITY);
    const float top = scores[isa_.argmax(scores, stride_)];
    const float inverse = 1 / isa_.exp_shifted(scores, top, p_.scale, stride_, scores);
    for (int j = 0; j < stride_; ++j) scores[j] *= inverse;
  }

  // Each query's weighted sum of the table's rows.
  void mix(const float* weights, const Table& table, float* out) const {
    float* sums = zeros<struct Sums>(kTile * width_);
    isa_.multiply_add({count_, width_, shared_, weights, stride_, 1,
                       table.rows + size_t(begin_) * width_, width_, panel_, sums, width_});
    for_each_own([&](int i, size_t slot, int at) {
      add_scaled(weights[at], table.rows + slot * width_, p_.dim, sums + i * width_);
    });
    for (int i = 0; i < count_; ++i) std::copy_n(sums + i * width_, p_.dim, out + query_at(i));
  }

  // Adds to each slot its weighted sum of the tile's `x`.
  void spread(const float* weights, const float* x, float* sums) const {
    isa_.multiply_add({shared_, width_, count_, weights, 1, stride_, x, width_, panel_,
                       sums + size_t(begin_) * width_, width_});
    for_each_own([&](int i, size_t slot, int at) {
      add_scaled(weights[at], x + i * width_, p_.dim, sums + slot * width_);
    });
  }

  template <typename Body>
  void for_each_own(Body body) const {
    for (int i = 0; i < count_; ++i) {
      const KeyRange& seen = key_range(i);
      for (int j = 0; j < seen.own(); ++j) body(i, seen.own_first + j, i * stride_ + shared_ + j);
    }
  }

  const Isa& isa_;
  const BranchProblem& p_;
  const int head_, group_, panel_, width_, slots_;
  const Table keys_, values_;

  int first_ = 0, count_ = 0;  // the tile's queries, counted by row and then by head
  int begin_ = 0, shared_ = 0, stride_ = 0;
  const float* queries_ = nullptr;
  float* weights_ = nullptr;
};

void check_indices(mx::array order, mx::array ranges, int rows, int keys) {
  require(order.dtype() == mx::int32 && order.shape() == mx::Shape{keys} &&
              ranges.dtype() == mx::int32 && ranges.shape() == mx::Shape{rows, 4},
          "attention needs an int32 place for each key, and four int32 bounds for each row");
  order = mx::contiguous(order), ranges = mx::contiguous(ranges);
  mx::eval(order, ranges);
  std::vector<bool> listed(keys);
  for (int i = 0; i < keys; ++i) {
    const int key = order.data<int>()[i];
    require(key >= 0 && key < keys && !listed[key], "the order must list each key once");
    listed[key] = true;
  }
  for (const int *r = ranges.data<int>(), *end = r + 4 * rows; r < end; r += 2) {
    require(0 <= r[0] && r[0] <= r[1] && r[1] <= keys, "a row's range must lie within the keys");
  }
}

}  // namespace

mx::array branch_attention(std::shared_ptr<Backend> backend, const BranchInputs& x,
                           const std::optional<mx::array>& gradient) {
  require_matrix("the queries", x.queries, -1, -1);
  require_matrix("the keys", x.keys, -1, -1);
  const int rows = x.queries.shape(0), columns = x.queries.shape(1);
  const int keys = x.keys.shape(0), key_columns = x.keys.shape(1), dim = x.dim;
  require_matrix("the values", x.values, keys, key_columns);
  require(dim > 0 && key_columns % dim == 0 && columns % key_columns == 0,
          "the queries and the keys must be whole heads, in whole groups");
  check_indices(x.order, x.ranges, rows, keys);

  std::vector<mx::array> inputs = {x.queries, x.keys, x.values, x.order, x.ranges};
  mx::Shape shape = {rows, columns};
  if (gradient) {
    require_matrix("the gradient", *gradient, rows, columns);
    inputs.push_back(*gradient);
    shape = {int(x.queries.size() + 2 * x.keys.size())};
  }
  auto work = [=, scale = x.scale, backward = gradient.has_value()](const Inputs& in, void* data) {
    const BranchProblem problem{rows,
                                keys,
                                columns / dim,
                                key_columns / dim,
                                dim,
                                scale,
                                in.floats(0),
                                in.floats(1),
                                in.floats(2),
                                static_cast<const int*>(in.data[3]),
                                static_cast<const KeyRange*>(in.data[4]),
                                backward ? in.floats(5) : nullptr};
    float* out = static_cast<float*>(data);
    backend->pool.run(problem.kv_heads, [&](int head) {
      BranchHead pass(backend->isa, problem, head);
      if (!backward) return pass.forward(out);
      float* d_keys = out + size_t(rows) * columns;
      pass.backward(out, d_keys, d_keys + size_t(keys) * key_columns);
    });
  };
  return launch("BranchAttention", std::move(shape), mx::float32, std::move(inputs), work);
}

}  // namespace specdec
