#include "tasks.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <string>
#include <thread>

#include "mlx/backend/cpu/encoder.h"

namespace specdec {
namespace {

namespace mx = mlx::core;

// MLX keeps both counters private, but an explicit instantiation may name a private member.
std::atomic<int>& active_tasks();
int& uncounted_tasks(mx::Stream stream);
template <auto kActive, auto kUncounted>
struct Counters {
  friend std::atomic<int>& active_tasks() { return mx::scheduler::scheduler().*kActive; }
  friend int& uncounted_tasks(mx::Stream stream) {
    return mx::cpu::get_command_encoder(stream).*kUncounted;
  }
};
template struct Counters<&mx::scheduler::Scheduler::n_active_tasks_,
                         &mx::cpu::CommandEncoder::num_ops_>;

// The main thread may never sleep: over its memory limit, MLX spins until the stream is empty.
constexpr auto kPatience = std::chrono::seconds(1);

std::atomic<bool> miscounted{false};

bool main_thread_sleeps() {
  std::string line;
  if (!std::getline(std::ifstream("/proc/self/stat"), line)) return true;  // there is no telling
  return line.compare(line.rfind(')'), 3, ") S") == 0;  // the state follows the program's name
}

// Runs on the stream's thread, before an exception goes to MLX.
void prepare_for_throw(mx::Stream stream) {
  // While the stream is held up here, the main thread soon has to wait, between two operations.
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!main_thread_sleeps() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  // Write off the task that may be lost. A count that is too low only lets MLX queue further ahead.
  mx::scheduler::enqueue(stream, [] { --active_tasks(); });
  miscounted = true;
}

void recount(mx::Stream stream) {
  mx::synchronize(stream);  // throws the error, if nothing has yet
  active_tasks() = 0;
  miscounted = false;
}

}  // namespace

void queue_task(mx::Stream stream, std::function<void()> task) {
  thread_local const bool on_main_thread = gettid() == getpid();
  if (on_main_thread && miscounted) recount(stream);
  // Never be the tenth task. MLX queues one of its own after each operation, and counts that one.
  int& uncounted = uncounted_tasks(stream);
  uncounted = std::min(uncounted + 1, mx::cpu::DISPATCHES_PER_TASK - 1);
  mx::scheduler::enqueue(stream, [stream, task = std::move(task), from_main = on_main_thread] {
    try {
      task();
    } catch (...) {
      if (from_main) prepare_for_throw(stream);
      throw;
    }
  });
}

}  // namespace specdec
