// Where a cache's latest tokens attended. The kernel has these weights anyway, and only sums them.
#pragma once

#include <deque>

#include "backend.h"

namespace specdec {

class AttentionLog {
 public:
  // One row's weights, which the kernel fills in when it runs: [query head][chunk].
  struct Row {
    Row(int heads, int chunks) : heads(heads), chunks(chunks), shares(size_t(heads) * chunks) {}
    float* of(int head) { return &shares[size_t(head) * chunks]; }

    int heads, chunks;
    std::vector<float> shares;
  };
  using Rows = std::vector<std::shared_ptr<Row>>;

  // It sums over `chunk` positions at a time, and keeps `tokens` committed rows.
  AttentionLog(int chunk, int tokens) : chunk_(chunk), tokens_(tokens) {
    require(chunk > 0 && tokens > 0, "attention is tracked for 1 or more tokens, in chunks");
  }

  int chunk() const { return chunk_; }

  // Room for `count` rows that follow `earlier` pending ones, and see `slots` slots at most.
  Rows add(int earlier, int count, int heads, int slots) {
    pending_.resize(earlier);
    for (int i = 0; i < count; ++i) {
      pending_.push_back(std::make_shared<Row>(heads, divide_up(slots, chunk_)));
    }
    return {pending_.begin() + earlier, pending_.end()};
  }

  void keep(const std::vector<int>& path) {
    for (int row : path) {
      if (row < std::ssize(pending_) && pending_[row]) latest_.push_back(pending_[row]);
      if (std::ssize(latest_) > tokens_) latest_.pop_front();
    }
    pending_.clear();
  }

  // (kv_heads, chunks of `length` tokens): the mean over the rows kept, and each head's queries.
  // The kernels must have run.
  mx::array mean(int kv_heads, int length) const {
    const int chunks = divide_up(length, chunk_);
    std::vector<float> sums(size_t(kv_heads) * chunks);
    for (const auto& row : latest_) {
      const int group = row->heads / kv_heads, count = std::min(chunks, row->chunks);
      const float scale = 1.0f / (group * latest_.size());
      for (int head = 0; head < row->heads; ++head) {
        const float* shares = row->of(head);
        float* sum = &sums[size_t(head / group) * chunks];
        for (int i = 0; i < count; ++i) sum[i] += scale * shares[i];
      }
    }
    return mx::array(sums.begin(), {kv_heads, chunks}, mx::float32);
  }

 private:
  int chunk_, tokens_;
  Rows pending_;
  std::deque<std::shared_ptr<Row>> latest_;
};

}  // namespace specdec
