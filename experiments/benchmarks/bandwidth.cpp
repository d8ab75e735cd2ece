// Reads memory as fast as it can be read, as the floor for a pass over the weights.
#include <cstddef>
#include <cstdint>

// Walks `streams` stretches of the buffer side by side, prefetching `ahead` bytes if above 0.
extern "C" uint64_t read_all(const char* data, size_t bytes, size_t streams, size_t ahead) {
  const size_t stretch = bytes / streams / 64 * 64;
  uint64_t sum = 0;
  for (size_t at = 0; at < stretch; at += 64) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const char* line = data + stream * stretch + at;
      if (ahead) __builtin_prefetch(line + ahead);
      sum ^= *reinterpret_cast<const uint64_t*>(line);  // one word brings in the whole line
    }
  }
  return sum;
}
