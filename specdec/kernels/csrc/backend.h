// An instruction set with a thread pool, and the one way in which work enters MLX's graph.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "isa/isa.h"
#include "mlx/mlx.h"
#include "pool.h"
#include "schedule.h"

namespace specdec {

namespace mx = mlx::core;

// The instruction sets that this CPU runs, the fastest first.
std::vector<const Isa*> supported_isas();

struct Backend {
  Backend(const std::string& isa_name, int threads);

  const Isa& isa;
  Pool pool;
  std::map<std::string, Shape> shapes;  // by name
};

// The data of a kernel's inputs, each row-contiguous.
struct Inputs {
  std::vector<const void*> data;
  const float* floats(size_t i) const { return static_cast<const float*>(data[i]); }
};

// Returns a lazy array. When MLX evaluates it, `work` fills it in on the CPU stream's thread.
// If `work` throws, the array is all NaN (-1 for integers) and Python gets a RuntimeError.
using Work = std::function<void(const Inputs&, void* out)>;
mx::array launch(const char* name, mx::Shape shape, mx::Dtype dtype, std::vector<mx::array> inputs,
                 Work work);

// For a primitive's `eval_cpu`: allocates `out`, and has the stream's thread fill it in.
void queue_work(mx::Stream stream, const char* name, mx::array& out,
                std::function<void(void* out)> work);

// Raises Python's ValueError unless `ok`.
template <typename... Parts>
void require(bool ok, const Parts&... parts) {
  if (ok) return;
  std::ostringstream message;
  using mx::operator<<;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Checks that x is float32 with the shape (rows, columns); -1 allows any size above 0.
void require_matrix(const char* what, const mx::array& x, int rows, int columns);
void require_vector(const char* what, const mx::array& x, mx::Dtype dtype, int size);

// Evaluates a vector of `size` floating-point values and copies it out. Empty if x is absent.
std::vector<float> to_floats(const char* what, const std::optional<mx::array>& x, int size);

inline const float* data_or_null(const std::vector<float>& v) {
  return v.empty() ? nullptr : v.data();
}

constexpr int divide_up(int n, int d) { return (n + d - 1) / d; }

// `total` things in the fewest runs of at most `most`, as even as can be.
struct Split {
  Split(int total, int most)
      : count(divide_up(total, most)), least(total / count), longer(total % count) {}
  int start(int i) const { return i * least + std::min(i, longer); }
  int size(int i) const { return least + (i < longer); }
  int count, least, longer;  // the first `longer` runs have one more than `least`
};

// Memory from MLX's allocator, so that MLX's counters include it. Throws if there is none.
mx::allocator::Data allocate(size_t size);

// A buffer from `allocate`, aligned to a cache line.
class Bytes {
 public:
  explicit Bytes(size_t size) : size_(size), data_(allocate(size + 64)) {
    start_ = reinterpret_cast<uint8_t*>((uintptr_t(data_.buffer().raw_ptr()) + 63) & ~63);
  }
  uint8_t* data() const { return start_; }
  size_t size() const { return size_; }

 private:
  size_t size_;
  mx::allocator::Data data_;
  uint8_t* start_;
};

// Working memory that a thread keeps between calls; one for each Tag.
template <typename Tag, typename T = float>
T* scratch(size_t count) {
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * 64 < count * sizeof(T)) lines.resize(count * sizeof(T) / 64 + 1);
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace specdec
