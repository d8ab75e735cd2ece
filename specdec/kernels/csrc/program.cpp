#include "program.h"

#include <algorithm>

#include "rowwise.h"

namespace specdec {

// One evaluation's registers.
struct Program::Frame {
  const Isa& isa;
  Pool& pool;
  int rows;
  const Attention::Attend& attend;
  std::vector<const float*> data = {};
  std::vector<size_t> strides = {};  // between rows: 0 for a constant

  const float* row(int x, int i) const { return data[x] + i * strides[x]; }
};

Program::Program(std::shared_ptr<Backend> backend, const std::vector<int>& input_widths)
    : backend_(std::move(backend)), inputs_(input_widths.size()) {
  require(inputs_ > 0, "a program needs an input");
  for (int width : input_widths) add(width, {}, nullptr);
}

int Program::width(int x) const {
  require(x >= 0 && x < std::ssize(registers_), "there is no register ", x);
  return registers_[x].width;
}

int Program::add(int width, const std::vector<int>& operands, Step step) {
  require(width > 0, "a register cannot be empty");
  for (int x : operands) registers_[x].last_reader = registers_.size();
  registers_.push_back({width, 0, std::move(step)});
  return registers_.size() - 1;
}

int Program::constant(std::vector<float> row) {
  const int x = add(row.size(), {}, nullptr);
  registers_[x].constant = std::move(row);
  return x;
}

int Program::gather(std::vector<Run> runs) {
  int n = 0;
  std::vector<int> operands;
  for (const auto [x, first, count] : runs) {
    require(first >= 0 && count > 0 && count <= width(x) - first, "a run leaves its register");
    operands.push_back(x);
    n += count;
  }
  return add(n, operands, [n, runs](const Frame& f, float* out) {
    each_row(f.pool, f.rows, n, [&](size_t row) {
      float* y = out + row * n;
      for (const auto [x, first, count] : runs) y = std::copy_n(f.row(x, row) + first, count, y);
    });
  });
}

int Program::elementwise(Operation operation, int left, int right) {
  const int n = width(left);
  require(width(right) == n, "the operands must have one width");
  return add(n, {left, right}, [=](const Frame& f, float* out) {
    each_row(f.pool, f.rows, n, [&](size_t row) {
      f.isa.elementwise(operation, f.row(left, row), f.row(right, row), n, out + row * n);
    });
  });
}

int Program::norm(int x, std::vector<float> gain, float eps, bool centred) {
  const int n = width(x), size = gain.size();
  require(size > 0 && n % size == 0, "a norm's gain must divide its input");
  return add(n, {x}, [=](const Frame& f, float* out) {
    each_row(f.pool, f.rows, n, [&](size_t row) {
      for (int first = 0; first < n; first += size) {
        const float* from = f.row(x, row) + first;
        float* y = out + row * n + first;
        if (centred) f.isa.centre(from, size, y);
        f.isa.rms_norm(centred ? y : from, gain.data(), eps, size, y);
      }
    });
  });
}

int Program::project(std::shared_ptr<const Projection> projection, int x) {
  require(width(x) == projection->inputs() && registers_[x].constant.empty(),
          "the register does not fit the projection");
  return add(projection->outputs(), {x},
             [=](const Frame& f, float* out) { projection->run(f.data[x], f.rows, nullptr, out); });
}

int Program::attend(std::shared_ptr<const Attention> attention, int x) {
  require(!attention_, "a program attends only once");
  require(width(x) == attention->inputs() && registers_[x].constant.empty(),
          "the register does not fit the attention");
  attention_ = attention;
  return add(attention->outputs(), {x},
             [x](const Frame& f, float* out) { f.attend(f.data[x], out); });
}

mx::array Program::apply(std::vector<mx::array> inputs, std::shared_ptr<const Layout> layout,
                         KVCache* cache) const {
  require(registers_.back().step != nullptr, "a program must end with a step");
  require(std::ssize(inputs) == inputs_ && inputs[0].ndim() > 0 && inputs[0].size() > 0,
          "the program takes ", inputs_, " arrays of rows");
  mx::Shape shape = inputs[0].shape();
  for (int i = 0; i < inputs_; ++i) {
    shape.back() = width(i);
    require(inputs[i].dtype() == mx::float32 && inputs[i].shape() == shape, "input ", i,
            " must be float32 of shape ", shape);
  }
  shape.back() = registers_.back().width;
  const int rows = inputs[0].size() / width(0);

  Attention::Attend attend;
  if (attention_) {
    require(cache && layout->rows == rows, "attention needs a cache, and a layout of its rows");
    attend = attention_->open(layout, {cache});
    if (cache->last) inputs.push_back(*cache->last);
  }
  auto work = [self = shared_from_this(), rows, attend = std::move(attend)](const Inputs& in,
                                                                            void* out) {
    self->run(in, rows, attend, static_cast<float*>(out));
  };
  mx::array out = launch("Program", shape, mx::float32, std::move(inputs), std::move(work));
  if (attention_) cache->last = out;
  return out;
}

void Program::run(const Inputs& in, int rows, const Attention::Attend& attend, float* out) const {
  // A register takes the first buffer that no later step reads, so that few are in the cache.
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<std::vector<Line>> buffers;
  std::vector<int> last_readers;  // of each buffer in use
  auto take_buffer = [&](int x) {
    const size_t i = std::ranges::find_if(last_readers, [=](int last) { return last < x; }) -
                     last_readers.begin();
    last_readers.resize(std::max(last_readers.size(), i + 1));
    last_readers[i] = registers_[x].last_reader;
    buffers.resize(std::max(buffers.size(), i + 1));
    buffers[i].resize(std::max(buffers[i].size(), size_t(rows) * registers_[x].width / 16 + 1));
    return reinterpret_cast<float*>(buffers[i].data());
  };

  Frame frame{backend_->isa, backend_->pool, rows, attend};
  for (int x = 0, count = registers_.size(); x < count; ++x) {
    const Register& own = registers_[x];
    const float* data = x < inputs_ ? in.floats(x) : own.constant.data();
    if (own.step) {
      float* y = x == count - 1 ? out : take_buffer(x);
      own.step(frame, y);
      data = y;
    }
    frame.data.push_back(data);
    frame.strides.push_back(own.constant.empty() ? own.width : 0);
  }
}

}  // namespace specdec
