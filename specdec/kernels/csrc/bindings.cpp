// The module specdec.kernels._native. native.py is its only user.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "layer.h"
#include "rowwise.h"
#include "sample.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace specdec;

namespace {

// Kernels release their objects on MLX's stream thread, which must not need Python's lock. So C++
// owns them, and Python holds only a handle.
template <typename T>
struct Handle {
  std::shared_ptr<T> it;
};

template <typename T, typename... Args>
Handle<T> make(Args&&... args) {
  return {std::make_shared<T>(std::forward<Args>(args)...)};
}

using Array = std::optional<mx::array>;

void bind_backend(nb::module_& m) {
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa* isa : supported_isas()) names.push_back(isa->name);
    return names;
  });
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("sigmoid", Activation::sigmoid);
  nb::class_<Handle<Backend>>(m, "Backend");
  m.def("backend", &make<Backend, const std::string&, const int&>);
  m.def("rms_norm", [](Handle<Backend>& b, const mx::array& x, const mx::array& gain, float eps) {
    return rms_norm(b.it, x, gain, eps);
  });
  m.def("gate", [](Handle<Backend>& b, Activation activation, const mx::array& gates,
                   const mx::array& x) { return gate(b.it, activation, gates, x); });
  m.def("sample", [](Handle<Backend>& b, const mx::array& logits, std::vector<uint64_t> keys,
                     float temperature, int top_k, float top_p, float min_p) {
    return sample(b.it, logits, std::move(keys), {temperature, top_k, top_p, min_p});
  });
}

void bind_projection(nb::module_& m) {
  using Self = Handle<Projection>;
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<mx::array, Array, Array, int, int, Array>(), "weight"_a, "scales"_a.none(),
           "biases"_a.none(), "bits"_a, "group_size"_a, "bias"_a.none());
  nb::class_<Self>(m, "Projection")
      .def(
          "__call__",
          [](Self& p, const mx::array& x, const Array& residual) {
            return p.it->apply(x, residual);
          },
          "x"_a, "residual"_a = nb::none())
      .def("lookup", [](Self& p, const mx::array& ids) { return p.it->lookup(ids); })
      .def_prop_ro("nbytes", [](Self& p) { return p.it->nbytes(); });
  m.def(
      "projection",
      [](Handle<Backend>& b, std::vector<Matrix> parts, const Array& gain, float eps,
         Activation gate) { return make<Projection>(b.it, std::move(parts), gain, eps, gate); },
      "backend"_a, "parts"_a, "gain"_a.none(), "eps"_a, "gate"_a);
}

void bind_attention(nb::module_& m) {
  using Self = Handle<Attention>;
  nb::class_<Handle<Layout>>(m, "Layout");
  m.def("layout", &make<Layout, const std::vector<std::tuple<int, std::vector<int>, int>>&>);
  nb::class_<KVCache>(m, "KVCache")
      .def("keep", &KVCache::keep)
      .def("fill", &KVCache::fill)
      .def_prop_ro("state", [](KVCache& cache) { return cache.last; })
      .def_prop_ro("nbytes", &KVCache::nbytes);
  nb::class_<Self>(m, "Attention")
      .def("new_cache", [](Self& a) { return a.it->new_cache(); })
      .def("__call__",
           [](Self& a, const mx::array& x, Handle<Layout>& layout,
              const std::vector<KVCache*>& caches) { return a.it->apply(x, layout.it, caches); });
  nb::class_<AttentionOptions>(m, "AttentionOptions")
      .def(nb::init<>())
      .def_rw("heads", &AttentionOptions::heads)
      .def_rw("kv_heads", &AttentionOptions::kv_heads)
      .def_rw("dim", &AttentionOptions::dim)
      .def_rw("scale", &AttentionOptions::scale)
      .def_rw("frequencies", &AttentionOptions::frequencies)
      .def_rw("rope_scale", &AttentionOptions::rope_scale)
      .def_rw("interleaved", &AttentionOptions::interleaved)
      .def_rw("window", &AttentionOptions::window)
      .def_rw("half_cache", &AttentionOptions::half_cache);
  m.def("attention", [](Handle<Backend>& b, const AttentionOptions& options) {
    return make<Attention>(b.it, options);
  });
}

void bind_layer(nb::module_& m) {
  using Part = Handle<Projection>&;
  nb::class_<Handle<Layer>>(m, "Layer")
      .def("__call__",
           [](Handle<Layer>& l, const mx::array& x, Handle<Layout>& layout,
              const std::vector<KVCache*>& caches) { return l.it->apply(x, layout.it, caches); });
  m.def("layer", [](Part qkv, Handle<Attention>& attention, Part out, Part gate_up, Part down) {
    return make<Layer>(qkv.it, attention.it, out.it, gate_up.it, down.it);
  });
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("mlx_version") = SPECDEC_MLX_VERSION;
  nb::set_leak_warnings(false);  // a model that lives until exit is no leak
  bind_backend(m);
  bind_projection(m);
  bind_attention(m);
  bind_layer(m);
}
