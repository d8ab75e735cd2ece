#include "pool.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

namespace specdec {
namespace {

// Long enough to bridge the gap between two kernels of a pass. After it, a worker sleeps.
constexpr auto kSpinTime = std::chrono::microseconds(200);

// One beat of a busy wait. A long one yields now and then, because Python's thread may need this
// core. Most waits are too short to be worth that system call.
void relax(int beat) {
  if (beat > 256 && beat % 64 == 63) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int self = 1; self < threads; ++self) workers_.emplace_back([this, self] { serve(self); });
  } catch (...) {
    stop();  // destroying a thread that still runs would end the process
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  // A fork copies no thread, so the child's handles can be neither joined nor destroyed.
  if (getpid() != process_) return void(new std::vector(std::move(workers_)));
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::run_ranges(int count, int least, int most, const RangeTask& task) {
  if (count <= least || workers_.empty() || in_task_) {
    for (int first = 0; first < count; first += most) task(first, std::min(first + most, count));
    return;
  }
  std::lock_guard lock(one_job_);
  for (int i = 0; i < threads(); ++i) {
    shares_[i].next.store(int64_t(count) * i / threads(), std::memory_order_relaxed);
    shares_[i].end = int64_t(count) * (i + 1) / threads();
    shares_[i].least = least;
    shares_[i].most = most;
  }
  task_ = &task;
  ++epoch_;
  epoch_.notify_all();
  work(task, 0);
  // Only workers that joined are waited for: one that wakes late finds no task.
  task_ = nullptr;
  for (int beat = 0; busy_ > 0; ++beat) relax(beat);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Pool::work(const RangeTask& task, int self) {
  in_task_ = true;
  try {
    for (int offset = 0; offset < threads(); ++offset) {
      Share& share = shares_[(self + offset) % threads()];
      for (int left; (left = share.end - share.next.load(std::memory_order_relaxed)) > 0;) {
        const int size = std::clamp(left / 2, share.least, share.most);
        const int first = share.next.fetch_add(size, std::memory_order_relaxed);
        if (first < share.end) task(first, std::min(first + size, share.end));
      }
    }
  } catch (...) {
    std::lock_guard lock(error_lock_);
    if (!error_) error_ = std::current_exception();
  }
  in_task_ = false;
}

void Pool::serve(int self) {
  for (int seen = 0; !stopping_;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int beat = 0; epoch_ == seen; ++beat) {
      relax(beat);
      if (beat % 64 == 63 && std::chrono::steady_clock::now() > deadline) epoch_.wait(seen);
    }
    seen = epoch_;
    ++busy_;
    if (const auto* task = task_.load()) work(*task, self);
    --busy_;
  }
}

}  // namespace specdec
