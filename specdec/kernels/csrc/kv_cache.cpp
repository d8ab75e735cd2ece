#include "kv_cache.h"

#include <algorithm>
#include <cstring>

namespace specdec {

KVPages KVCache::open(int oldest, int first, int end) {
  require(first <= written_, "the cache holds ", written_, " tokens, not ", first);
  require(oldest >= forgotten_ * kPageSlots, "the cache's window has moved past token ", oldest);
  while (int(pages_.owners.size()) * kPageSlots < end) {
    add_page(std::make_shared<Bytes>(page_bytes()));
  }
  if (end > first) written_ = end;
  return pages_;
}

void KVCache::forget(int slot) {
  for (; forgotten_ < slot / kPageSlots; ++forgotten_) {
    pages_.owners[forgotten_] = nullptr;
    pages_.starts[forgotten_] = nullptr;
  }
}

void KVCache::keep(int committed, const std::vector<int>& path) {
  if (log) log->keep(path);
  if (path.empty()) return;
  require(committed >= 0 && path.front() >= 0 && path.back() < written_ - committed &&
              std::ranges::adjacent_find(path, std::greater_equal()) == path.end(),
          "a path must list pending rows in rising order");
  written_ = committed + path.size();
  if (path.back() == std::ssize(path) - 1) return;  // the start of a chain is in place already

  auto work = [backend = backend_, pages = open(committed, written_, written_), committed, path](
                  const Inputs&, void* out) {
    backend->pool.run(pages.shape.heads, [&](int head) {
      for (int i = 0; i < int(path.size()); ++i) {
        if (path[i] != i)
          backend->isa.move_kv(pages.head(head), committed + path[i], committed + i);
      }
    });
    *static_cast<float*>(out) = 0;
  };
  std::vector<mx::array> inputs;
  if (last) inputs.push_back(*last);
  last = launch("KeepPath", {}, mx::float32, std::move(inputs), work);
}

void KVCache::fill(int length) {
  require(pages_.owners.empty() && length >= 0, "only an empty cache can be filled");
  for (const auto& page : open(0, 0, length).owners) std::memset(page->data(), 0, page->size());
}

KVCache KVCache::fork(int length) {
  require(length >= forgotten_ * kPageSlots && length <= written_, "the cache cannot fork at ",
          length, " tokens");
  if (last) last->eval();
  KVCache forked(backend_, shape(), sliding_);
  const int full = length / kPageSlots;
  for (int i = 0; i < full; ++i) forked.add_page(pages_.owners[i]);
  if (length % kPageSlots) {
    forked.add_page(std::make_shared<Bytes>(page_bytes()));
    std::memcpy(forked.pages_.starts[full], pages_.starts[full], page_bytes());
  }
  forked.forgotten_ = forgotten_;
  forked.written_ = length;
  return forked;
}

size_t KVCache::nbytes() const { return (pages_.owners.size() - forgotten_) * page_bytes(); }

// A forgotten page is null.
void KVCache::add_page(std::shared_ptr<Bytes> page) {
  pages_.starts.push_back(page ? page->data() : nullptr);
  pages_.owners.push_back(std::move(page));
}

}  // namespace specdec
