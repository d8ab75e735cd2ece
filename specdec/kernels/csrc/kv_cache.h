// One layer's keys and values for one sequence, in pages, so that growing copies nothing.
//
// Kernels write the pages in place. To make that safe in a lazy graph, each kernel that touches a
// cache takes the previous one's output as an input, and leaves its own in `last`.
#pragma once

#include "attention_log.h"
#include "backend.h"

namespace specdec {

struct KVShape {
  int heads, dim;
  int lanes;
  Format format;
  int bits;  // 0 for floats

  int padded_dim() const { return divide_up(dim, 2 * lanes) * 2 * lanes; }
  size_t key_bytes() const { return slot_bytes(dim, format, bits); }
  size_t value_bytes() const { return slot_bytes(padded_dim(), format, bits); }
  size_t head_bytes() const { return kPageSlots * (key_bytes() + value_bytes()); }
  bool operator==(const KVShape&) const = default;
};

// The pages as they were when a kernel joined the graph. It keeps them alive until it has run.
struct KVPages {
  KVShape shape;
  std::vector<std::shared_ptr<Bytes>> owners;
  std::vector<uint8_t*> starts;

  HeadCache head(int i) const {
    return {starts.data(),      i * shape.head_bytes(), shape.dim,
            shape.padded_dim(), shape.format,           shape.bits,
            shape.key_bytes(),  shape.value_bytes(),    i + 1 == shape.heads};
  }
};

using View = std::vector<uint8_t>;  // [head][committed slot]: 1 if it is seen, or else 0

class KVCache {
 public:
  KVCache(std::shared_ptr<Backend> backend, KVShape shape, bool sliding)
      : backend_(std::move(backend)), pages_{shape, {}, {}}, sliding_(sliding) {}

  // The pages for a kernel that reads the slots [oldest, first) and writes [first, end).
  KVPages open(int oldest, int first, int end);
  // Frees the pages that lie wholly before `slot`.
  void forget(int slot);
  // Moves the pending rows in `path` to the slots that follow `committed`.
  void keep(int committed, const std::vector<int>& path);
  // Fills an empty cache with `length` tokens of zeros, to time a pass at that context.
  void fill(int length);
  // A cache of the first `length` slots, which must be committed. No kernel writes to a committed
  // slot, so the two share every full page, and only the last is copied.
  KVCache fork(int length);

  // A sliding window forgets its oldest pages, which a shorter fork would need.
  bool is_trimmable() const { return !sliding_; }
  const KVShape& shape() const { return pages_.shape; }
  size_t nbytes() const;

  std::optional<mx::array> last;
  std::shared_ptr<const View> view;  // null if kernels see every slot
  std::optional<AttentionLog> log;

 private:
  void add_page(std::shared_ptr<Bytes> page);
  size_t page_bytes() const { return shape().heads * shape().head_bytes(); }

  std::shared_ptr<Backend> backend_;
  KVPages pages_;
  bool sliding_;
  int forgotten_ = 0;  // pages
  int written_ = 0;    // slots
};

}  // namespace specdec
