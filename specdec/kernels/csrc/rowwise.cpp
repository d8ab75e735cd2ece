#include "rowwise.h"

namespace specdec {

mx::array rms_norm(std::shared_ptr<Backend> backend, const mx::array& x, const mx::array& gain,
                   float eps) {
  require_matrix("a norm's input", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require(gain.dtype() == mx::float32 && gain.shape() == mx::Shape{n}, "a norm's gain must be ", n,
          " values of float32");
  return launch("RMSNorm", x.shape(), mx::float32, {x, gain}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      backend->isa.rms_norm(in.floats(0) + row * n, in.floats(1), eps, n,
                            static_cast<float*>(out) + row * n);
    });
  });
}

mx::array gate(std::shared_ptr<Backend> backend, Activation activation, const mx::array& gates,
               const mx::array& x) {
  require_matrix("the gated values", x, -1, -1);
  const int rows = x.shape(0), n = x.shape(1);
  require_matrix("the gates", gates, rows, n);
  return launch("Gate", x.shape(), mx::float32, {gates, x}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      backend->isa.gate(activation, in.floats(0) + row * n, in.floats(1) + row * n, n,
                        static_cast<float*>(out) + row * n);
    });
  });
}

}  // namespace specdec
