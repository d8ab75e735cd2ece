// Brings a head's keys and values from memory a little before attention reads them.
//
// Attention reads one stretch after another: each page's keys, and then each page's values. A core
// draws far more bandwidth from several streams than from one, so stretches are fetched side by
// side, a group ahead of the reader. The last group is the first of the next head.
#pragma once

#include "vectors.h"

namespace specdec {
namespace {

class CacheFetcher {
 public:
  // For a reader of the slots from `first` to `last`.
  CacheFetcher(const HeadCache& cache, int first, int last)
      : cache_(cache),
        first_page_(first / kPageSlots),
        pages_(last / kPageSlots + 1 - first_page_),
        end_slot_((last / kPanel + 1) * kPanel),
        lead_(smaller(kMaxStreams, 2 * pages_)) {}

  // Fetches the first group, unless this thread did that while it read the head before.
  void start() {
    static thread_local const uint8_t* next_head = nullptr;
    if (next_head != stretch(0).at) {
      end_ = lead_;
      fetch(lead_ * kPageSlots * cache_.value_bytes);
    }
    next_head = stretch(2 * pages_).at;
    next_ = lead_;
    end_ = 2 * pages_ + (cache_.is_last ? 0 : lead_);
  }

  // Fetches about as many bytes as the reader is about to use.
  void fetch(size_t bytes) {
    for (owed_ += bytes; owed_ > 0;) {
      if (open_ == 0 && !open_group()) return;
      for (int i = open_ - 1; i >= 0; --i) {
        prefetch(group_[i].at, kStep);
        owed_ -= kStep;
        if ((group_[i].at += kStep) >= group_[i].end) group_[i] = group_[--open_];
      }
    }
  }

 private:
  static constexpr size_t kStep = 128;  // bytes from one stretch before the next has its turn

  struct Stretch {
    const uint8_t *at, *end;
  };

  Stretch stretch(int index) const {
    const int part = index / pages_, page = first_page_ + index % pages_;  // keys, values, keys...
    const size_t key_bytes = cache_.key_bytes, value_bytes = cache_.value_bytes;
    const size_t before = (part + 1) / 2 * key_bytes + part / 2 * value_bytes;
    const uint8_t* at = cache_.pages[page] + cache_.offset + kPageSlots * before;
    const int slots = smaller(kPageSlots, end_slot_ - page * kPageSlots);
    return {at, at + slots * (part % 2 ? value_bytes : key_bytes)};
  }

  bool open_group() {
    while (open_ < kMaxStreams && next_ < end_) group_[open_++] = stretch(next_++);
    return open_ > 0;
  }

  const HeadCache& cache_;
  const int first_page_, pages_, end_slot_, lead_;
  int next_ = 0, end_ = 0;  // the stretches that are yet to be opened
  Stretch group_[kMaxStreams];
  int open_ = 0;
  ptrdiff_t owed_ = 0;
};

}  // namespace
}  // namespace specdec
