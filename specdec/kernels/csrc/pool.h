// A fork-join thread pool for jobs of a few microseconds and up.
#pragma once

#include <unistd.h>

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace specdec {

class Pool {
 public:
  // `threads` counts the caller of run(), which works too.
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(i) for every i below count, and returns when all are done. Each thread walks its
  // own stretch in order, which suits the memory prefetcher, and then helps the others. If tasks
  // throw, on whichever thread, so does this, once no thread is in the job any more. A job that
  // a task starts stays on that task's thread.
  template <typename Task>
  void run(int count, const Task& task) {
    run_ranges(count, 1, 1, [&](int first, int) { task(first); });
  }

  // The same, with task(first, end) for ranges of up to `most`. They shrink to `least` towards the
  // end of a stretch, so that threads seldom claim work, and yet finish together.
  using RangeTask = std::function<void(int, int)>;
  void run_ranges(int count, int least, int most, const RangeTask& task);

 private:
  struct alignas(64) Share {
    std::atomic<int> next;
    int end, least, most;
  };

  void work(const RangeTask& task, int self);
  void serve(int self);
  void stop();

  static inline thread_local bool in_task_ = false;
  const pid_t process_ = getpid();  // that has the workers
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex one_job_;
  std::mutex error_lock_;
  std::exception_ptr error_;  // the job's first
  alignas(64) std::atomic<int> epoch_{0};
  std::atomic<const RangeTask*> task_{nullptr};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> busy_{0};
};

}  // namespace specdec
