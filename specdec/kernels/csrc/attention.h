// RoPE, the cache write and attention, as one primitive over packed rows.
#pragma once

#include "kv_cache.h"
#include "layout.h"

namespace specdec {

struct AttentionOptions {
  int heads, kv_heads, dim;
  float scale;
  std::vector<float> frequencies;           // radians a position, for each rotated pair
  std::vector<int> axes;                    // which of a row's positions each pair follows
  float rope_scale;                         // multiplies the rotated dimensions
  bool interleaved;                         // pairs are neighbours, not the two halves
  int window;                               // 0 sees the whole past
  bool half_cache;                          // float16, not float32
  int cache_bits;                           // 8 or 4 quantises the cache, and 0 does not
  std::vector<float> query_gain, key_gain;  // of norms on each head before RoPE, or empty
  bool norm_values;                         // with no gain
  float eps;
  bool gated;          // each query head is followed by gates for its output
  bool shared;         // reads the cache that an earlier layer wrote, and takes no keys or values
  bool writes_only;    // takes no queries, and returns a column of zeros
  bool bidirectional;  // a chain's rows also see the later rows of their pass
  float score_cap;     // a soft cap on the scores, or 0
  std::vector<float> sinks;  // each head's score of a key that has no value, or empty
};

class Attention : public std::enable_shared_from_this<Attention> {
 public:
  Attention(std::shared_ptr<Backend> backend, AttentionOptions options);

  KVCache new_cache() const { return {backend_, shape_, o_.window > 0}; }

  // x: (rows, [queries | keys | values]), with a cache for each span. Returns (rows, heads * dim).
  mx::array apply(const mx::array& x, std::shared_ptr<const Layout> layout,
                  const std::vector<KVCache*>& caches) const;

  // For primitives that hold attention among other steps. It readies the caches, and returns what
  // attends from one buffer into another. Launch that with `launch_on_caches`.
  using Attend = std::function<void(const float* x, float* out)>;
  Attend open(std::shared_ptr<const Layout> layout, const std::vector<KVCache*>& caches) const;

  int inputs() const { return query_columns() + (o_.shared ? 0 : 2 * o_.kv_heads * o_.dim); }
  int outputs() const { return o_.writes_only ? 1 : o_.heads * o_.dim; }

 private:
  struct Opened;
  class Pass;

  int query_stride() const { return o_.gated ? 2 * o_.dim : o_.dim; }
  int query_columns() const { return o_.writes_only ? 0 : o_.heads * query_stride(); }

  std::shared_ptr<Backend> backend_;
  AttentionOptions o_;
  KVShape shape_;
};

// As `launch` on x, but after the last kernel that wrote each cache, and before the next.
mx::array launch_on_caches(const char* name, const mx::array& x, int out_columns,
                           const std::vector<KVCache*>& caches, Work work);

}  // namespace specdec
