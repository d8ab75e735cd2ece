// Enough of Metal to run a kernel's generated source on a CPU. Each thread is a fiber, which runs
// until it ends, or waits for its SIMD group or its threadgroup.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define device
#define constant

using uint = unsigned;
using ulong = unsigned long;
using float16_t = _Float16;

struct uint3 {
  uint x, y, z;
};

struct bfloat16_t {
  uint16_t bits;
  explicit bfloat16_t(float x) {
    uint32_t word;
    std::memcpy(&word, &x, 4);
    bits = std::isnan(x) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    const uint32_t word = uint32_t(bits) << 16;
    float x;
    std::memcpy(&x, &word, 4);
    return x;
  }
};

namespace metal {
using std::exp, std::fma, std::max, std::min;
}

enum class mem_flags { mem_threadgroup };

namespace emulator {

constexpr uint kLanes = 32, kStackBytes = 32 << 10;
enum Fault { none, divergent_simd_call, divergent_barrier };
enum class State { ready, in_simd_call, at_barrier, ended };

struct Thread {
  uint3 thread_position_in_grid, threadgroup_position_in_grid;
  uint thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
  State state;
  int line;     // of the call that it waits in
  float value;  // what it gives to a SIMD call, and then what it gets
  ucontext_t context;
};

inline Thread* current;
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline bool is_first_of_group;

inline float wait(State state, int line, float value = 0) {
  Thread& self = *current;
  self.state = state, self.line = line, self.value = value;
  swapcontext(&self.context, &scheduler);
  return self.value;
}

// The first thread to run makes a threadgroup's memory NaN, since it starts as garbage.
inline void spoil(void* memory, size_t bytes) {
  if (is_first_of_group) std::memset(memory, 0xff, bytes);
}

inline bool all_are(const Thread* first, const Thread* end, State state) {
  return std::all_of(first, end, [=](const Thread& t) {
    return t.state == state && (state == State::ended || t.line == first->line);
  });
}

// Runs a SIMD group until it ends, or all of it is at a barrier.
inline Fault run_simd_group(Thread* first, Thread* end) {
  while (true) {
    for (current = first; current < end; ++current) {
      if (current->state == State::ready) swapcontext(&scheduler, &current->context);
      is_first_of_group = false;
    }
    auto in_call = [](const Thread& t) { return t.state == State::in_simd_call; };
    if (std::none_of(first, end, in_call)) return none;
    if (!all_are(first, end, State::in_simd_call)) return divergent_simd_call;
    float sum = 0;
    for (Thread* t = first; t < end; ++t) sum += t->value;
    for (Thread* t = first; t < end; ++t) t->value = sum, t->state = State::ready;
  }
}

inline Fault run_group(std::vector<Thread>& threads, bool backwards) {
  Thread *first = threads.data(), *end = first + threads.size();
  const uint groups = threads.size() / kLanes;
  is_first_of_group = true;
  while (true) {
    for (uint i = 0; i < groups; ++i) {
      Thread* own = first + kLanes * (backwards ? groups - 1 - i : i);
      if (const Fault fault = run_simd_group(own, own + kLanes)) return fault;
    }
    if (all_are(first, end, State::ended)) return none;
    if (!all_are(first, end, State::at_barrier)) return divergent_barrier;
    for (Thread& t : threads) t.state = State::ready;
  }
}

// Groups are `width` threads along x, in whole SIMD groups.
inline Fault dispatch(uint3 grid, uint width, bool backwards) {
  std::vector<Thread> threads(width);
  std::vector<char> stacks(size_t(width) * kStackBytes);
  const uint across = grid.x / width;
  for (uint n = 0; n < across * grid.y * grid.z; ++n) {
    const uint3 group{n % across, n / across % grid.y, n / across / grid.y};
    for (uint i = 0; i < width; ++i) {
      Thread& t = threads[i];
      t = {{group.x * width + i, group.y, group.z}, group, i % kLanes, i / kLanes, State::ready};
      getcontext(&t.context);
      t.context.uc_stack = {&stacks[size_t(i) * kStackBytes], 0, kStackBytes};
      t.context.uc_link = &scheduler;
      makecontext(&t.context, [] { kernel(), current->state = State::ended; }, 0);
    }
    if (const Fault fault = run_group(threads, backwards)) return fault;
  }
  return none;
}

}  // namespace emulator

#define simd_sum(x) emulator::wait(emulator::State::in_simd_call, __LINE__, x)
#define threadgroup_barrier(flags) emulator::wait(emulator::State::at_barrier, __LINE__)
