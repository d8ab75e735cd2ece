#include "backend.h"

#include <cstring>

#include "mlx/primitives.h"
#include "tasks.h"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace specdec {
namespace {

const Isa& find_isa(const std::string& name) {
  for (const Isa* isa : supported_isas()) {
    if (name == isa->name) return *isa;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

int checked_threads(int threads) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024, got ", threads);
  return threads;
}

// Call it only while an exception is being handled.
std::string current_error() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "unknown error";
  }
}

class Kernel : public mx::UnaryPrimitive {
 public:
  Kernel(mx::Stream stream, const char* name, Work work)
      : UnaryPrimitive(stream), name_(name), work_(std::make_shared<Work>(std::move(work))) {}

  const char* name() const override { return name_; }

  void eval_cpu(const std::vector<mx::array>& arrays, mx::array& out) override {
    Inputs inputs;
    for (const auto& array : arrays) inputs.data.push_back(array.data<void>());
    queue_work(stream(), name_, out,
               [work = work_, inputs = std::move(inputs)](void* data) { (*work)(inputs, data); });
  }

  void eval_gpu(const std::vector<mx::array>&, mx::array&) override {
    throw std::runtime_error("specdec's kernels run on the CPU only");
  }

 private:
  const char* name_;
  std::shared_ptr<Work> work_;
};

// Whether x is known to be row-contiguous without evaluating it. If so, it needs no copy node.
bool is_contiguous(const mx::array& x) {
  if (x.has_primitive()) return dynamic_cast<const Kernel*>(&x.primitive()) != nullptr;
  return x.status() != mx::array::Status::unscheduled && x.flags().row_contiguous;
}

}  // namespace

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> isas;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(SPECDEC_EMULATE_AVX512)
  if (avx2) isas.push_back(&avx512_isa());
#else
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) isas.push_back(&avx512_isa());
  if (avx512) isas.push_back(&avx512bw_isa());
#endif
  if (avx2) isas.push_back(&avx2_isa());
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas.push_back(&neon_isa());
#endif
  isas.push_back(&portable_isa());
  return isas;
}

Backend::Backend(const std::string& isa_name, int threads)
    : isa(find_isa(isa_name)), pool(checked_threads(threads)) {}

mx::allocator::Data allocate(size_t size) {
  mx::allocator::Data data = mx::allocator::malloc(size);
  if (size > 0 && !data.buffer().ptr()) throw std::bad_alloc();
  return data;
}

void queue_work(mx::Stream stream, const char* name, mx::array& out,
                std::function<void(void* out)> work) {
  out.set_data(allocate(out.nbytes()));
  // MLX keeps the inputs alive until the task has run; the task keeps its output.
  auto task = [name, work = std::move(work), data = out.data<void>(), size = out.nbytes(),
               alive = out.data_shared_ptr()] {
    try {
      work(data);
    } catch (...) {
      std::memset(data, 0xff, size);  // NaN or -1, since the tasks behind this one still run
      throw std::runtime_error(std::string(name) + ": " + current_error());
    }
  };
  queue_task(stream, std::move(task));
}

mx::array launch(const char* name, mx::Shape shape, mx::Dtype dtype, std::vector<mx::array> inputs,
                 Work work) {
  const mx::Stream stream = mx::default_stream(mx::Device::cpu);
  for (auto& input : inputs) {
    if (!is_contiguous(input)) input = mx::contiguous(input, false, stream);
  }
  return mx::array(std::move(shape), dtype, std::make_shared<Kernel>(stream, name, std::move(work)),
                   std::move(inputs));
}

void require_matrix(const char* what, const mx::array& x, int rows, int columns) {
  auto fits = [&](int axis, int size) {
    return size < 0 ? x.shape(axis) > 0 : x.shape(axis) == size;
  };
  if (x.dtype() == mx::float32 && x.ndim() == 2 && fits(0, rows) && fits(1, columns)) return;
  auto text = [](int size) { return size < 0 ? "any" : std::to_string(size); };
  require(false, what, " must be float32 of shape (", text(rows), ",", text(columns), "), got ",
          x.dtype(), " of shape ", x.shape());
}

void require_vector(const char* what, const mx::array& x, mx::Dtype dtype, int size) {
  require(x.dtype() == dtype && x.shape() == mx::Shape{size}, what, " must be ", size,
          " values of ", dtype, ", got ", x.dtype(), " of shape ", x.shape());
}

std::vector<float> to_floats(const char* what, const std::optional<mx::array>& x, int size) {
  if (!x) return {};
  require(x->shape() == mx::Shape{size} && mx::issubdtype(x->dtype(), mx::floating), what,
          " must be ", size, " floats, got ", x->dtype(), " of shape ", x->shape());
  mx::array floats = mx::contiguous(mx::astype(*x, mx::float32));
  floats.eval();
  return {floats.data<float>(), floats.data<float>() + size};
}

}  // namespace specdec
