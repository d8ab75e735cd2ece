#include "lowering.h"

#include <numeric>
#include <string_view>
#include <unordered_set>

#include "mlx/primitives.h"
#include "rowwise.h"

namespace specdec {
namespace {

// An input as it lies in memory. It may be transposed, sliced or broadcast.
struct Strided {
  const void* data;
  mx::Shape shape;
  mx::Strides strides;

  int size(int axis) const { return shape.end()[axis]; }  // axes count from the end
  int64_t stride(int axis) const { return strides.end()[axis]; }

  // The start of the index-th block of the last `axes` axes.
  template <typename T = float>
  const T* block(size_t index, int axes) const {
    const T* start = static_cast<const T*>(data);
    for (int axis = shape.size() - axes - 1; axis >= 0 && index; index /= shape[axis--]) {
      start += int64_t(index % shape[axis]) * strides[axis];
    }
    return start;
  }

  // A row of the last axis, copied to Tag's scratch memory if it has gaps.
  template <typename Tag, typename T = float>
  const T* row(size_t index) const {
    const T* start = block<T>(index, 1);
    const int64_t n = size(-1), step = stride(-1);
    if (step == 1) return start;
    T* copy = scratch<Tag, T>(n);
    if (step == 0) return std::fill_n(copy, n, *start) - n;
    for (int i = 0; i < n; ++i) copy[i] = start[i * step];
    return copy;
  }
};

using Operands = std::vector<Strided>;
// `rows` counts the result's vectors along its last axis.
using Routine = std::function<void(Backend&, const Operands&, int rows, float* out)>;

Routine lowered_elementwise(Operation operation) {
  return [operation](Backend& backend, const Operands& in, int rows, float* out) {
    const int n = in[0].size(-1);
    each_row(backend.pool, rows, n, [&](size_t row) {
      const float* left = in[0].row<struct Left>(row);
      const float* right = in.size() > 1 ? in[1].row<struct Right>(row) : left;
      backend.isa.elementwise(operation, left, right, n, out + row * n);
    });
  };
}

void lowered_select(Backend& backend, const Operands& in, int rows, float* out) {
  const int n = in[0].size(-1);
  each_row(backend.pool, rows, n, [&](size_t row) {
    const uint8_t* condition = in[0].row<struct Condition, uint8_t>(row);
    const float *left = in[1].row<struct Left>(row), *right = in[2].row<struct Right>(row);
    float* y = out + row * n;
#pragma omp simd
    for (int i = 0; i < n; ++i) {
      const float a = left[i], b = right[i];
      y[i] = condition[i] ? a : b;
    }
  });
}

// The weights are added one by one, so that masked keys, wherever they are, change no bit.
void lowered_softmax(Backend& backend, const Operands& in, int rows, float* out) {
  const int n = in[0].size(-1);
  each_row(backend.pool, rows, n, [&](size_t row) {
    const float* x = in[0].row<struct Left>(row);
    float* y = out + row * n;
    backend.isa.exp_shifted(x, x[backend.isa.argmax(x, n)], 1, n, y);
    const float inverse = 1 / std::accumulate(y, y + n, 0.0);
    for (int i = 0; i < n; ++i) y[i] *= inverse;
  });
}

// (..., m, depth) times (..., depth, n). Every sum goes along the depth in rising order.
void lowered_matmul(Backend& backend, const Operands& in, int rows, float* out) {
  const Strided &a = in[0], &b = in[1];
  const int m = a.size(-2), depth = a.size(-1), n = b.size(-1), panel = 2 * backend.isa.lanes;
  // Query heads that share their keys go together, so that those are copied once.
  const int group = b.shape.size() > 2 && b.stride(-3) == 0 ? b.size(-3) : 1;
  const int panels = divide_up(n, panel);
  const int64_t down = b.stride(-2), across = b.stride(-1);
  each_row(backend.pool, rows / m / group * panels, depth * panel, [&](size_t task) {
    const size_t first = task / panels * group;
    const int column = task % panels * panel, count = std::min(panel, n - column);
    const float* w = b.block(first, 2) + column * across;
    int w_stride = down;
    if (across != 1 || count < panel || down < 0) {
      float* packed = scratch<struct PackedPanel>(size_t(depth) * panel);
      if (count < panel) std::fill_n(packed, size_t(depth) * panel, 0.0f);
      for (int j = 0; j < count; ++j) {
        for (int k = 0; k < depth; ++k) packed[k * panel + j] = w[k * down + j * across];
      }
      w = packed, w_stride = panel;
    }
    float* sums = scratch<struct PanelSums>(size_t(m) * panel);
    for (size_t i = first; i < first + group; ++i) {
      std::fill_n(sums, size_t(m) * panel, 0.0f);
      backend.isa.multiply_add({m, panel, depth, a.block(i, 2), int(a.stride(-2)),
                                int(a.stride(-1)), w, w_stride, 0, sums, panel});
      for (size_t row = 0; row < size_t(m); ++row) {
        std::copy_n(sums + row * panel, count, out + (i * m + row) * n + column);
      }
    }
  });
}

// By the names of MLX's primitives.
const std::map<std::string_view, Routine> kRoutines = {
    {"Add", lowered_elementwise(Operation::add)},
    {"Subtract", lowered_elementwise(Operation::subtract)},
    {"Multiply", lowered_elementwise(Operation::multiply)},
    {"Divide", lowered_elementwise(Operation::divide)},
    {"Minimum", lowered_elementwise(Operation::minimum)},
    {"Maximum", lowered_elementwise(Operation::maximum)},
    {"Sigmoid", lowered_elementwise(Operation::sigmoid)},
    {"Tanh", lowered_elementwise(Operation::tanh)},
    {"Erf", lowered_elementwise(Operation::erf)},
    {"Select", lowered_select},
    {"Softmax", lowered_softmax},
    {"Matmul", lowered_matmul},
};

class Lowered : public mx::UnaryPrimitive {
 public:
  Lowered(mx::Stream stream, std::shared_ptr<Backend> backend, const Routine& routine)
      : UnaryPrimitive(stream), backend_(std::move(backend)), routine_(routine) {}

  const char* name() const override { return "Lowered"; }

  void eval_cpu(const std::vector<mx::array>& arrays, mx::array& out) override {
    Operands in;
    for (const auto& x : arrays) in.push_back({x.data<void>(), x.shape(), x.strides()});
    queue_work(stream(), name(), out,
               [backend = backend_, &routine = routine_, in = std::move(in),
                rows = int(out.size() / out.shape(-1))](void* data) {
                 routine(*backend, in, rows, static_cast<float*>(data));
               });
  }

  void eval_gpu(const std::vector<mx::array>&, mx::array&) override {
    throw std::runtime_error("specdec's kernels run on the CPU only");
  }

 private:
  std::shared_ptr<Backend> backend_;
  const Routine& routine_;
};

}  // namespace

void lower(std::shared_ptr<Backend> backend, std::vector<mx::array> outputs) {
  std::unordered_set<std::uintptr_t> seen;
  while (!outputs.empty()) {
    const mx::array x = std::move(outputs.back());
    outputs.pop_back();
    const bool is_lazy = x.has_primitive() && x.status() == mx::array::Status::unscheduled;
    if (!is_lazy || !seen.insert(x.id()).second) continue;
    outputs.insert(outputs.end(), x.inputs().begin(), x.inputs().end());

    const auto found = kRoutines.find(x.primitive().name());
    const mx::Stream stream = x.primitive().stream();
    if (found != kRoutines.end() && stream.device == mx::Device::cpu && x.dtype() == mx::float32 &&
        x.ndim() > 0 && x.size() > 0 && x.inputs()[0].size() > 0) {
      x.primitive_ptr() = std::make_shared<Lowered>(stream, backend, found->second);
    }
  }
}

}  // namespace specdec
