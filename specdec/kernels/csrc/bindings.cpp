// The module specdec.kernels._native. Only specdec.kernels uses it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "affine_encoder.h"
#include "attention.h"
#include "branch_attention.h"
#include "convolution.h"
#include "delta_net.h"
#include "experts.h"
#include "gradients.h"
#include "layer.h"
#include "lowering.h"
#include "matmul.h"
#include "program.h"
#include "rowwise.h"
#include "sample.h"
#include "scan.h"
#include "tuning.h"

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

// Binds a function whose first argument is a backend. Any optional argument may be None.
template <typename... Args>
void bind_function(nb::module_& m, const char* name,
                   mx::array (*function)(std::shared_ptr<Backend>, Args...)) {
  m.def(name, [function](Handle<Backend>& b, Args... args) { return function(b.it, args...); });
}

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
  nb::class_<Handle<Backend>>(m, "Backend").def_prop_ro("tile_rows", [](Handle<Backend>& b) {
    return b.it->isa.tile_rows;
  });
  m.def("backend", &make<Backend, const std::string&, const int&>);
  bind_function(m, "rms_norm", rms_norm);
  bind_function(m, "soft_cap", soft_cap);
  bind_function(m, "gate", gate);
  bind_function(m, "softmax", softmax);
  bind_function(m, "log_softmax", log_softmax);
  bind_function(m, "entropy", entropy);
  bind_function(m, "dot_rows", dot_rows);
  bind_function(m, "overflowed", overflowed);
  bind_function(m, "top_k", top_k);
  bind_function(m, "convolve", convolve);
  m.def("probs", [](Handle<Backend>& b, const mx::array& logits, float temperature, int top_k,
                    float top_p, float min_p) {
    return probs(b.it, logits, {temperature, top_k, top_p, min_p});
  });
  m.def("sample", [](Handle<Backend>& b, const mx::array& logits, std::vector<uint64_t> keys,
                     float temperature, int top_k, float top_p, float min_p) {
    return sample(b.it, logits, std::move(keys), {temperature, top_k, top_p, min_p});
  });
  bind_function(m, "penalise", penalise);
  m.def("race", [](Handle<Backend>& b, const mx::array& logits, std::vector<uint64_t> keys,
                   float temperature, int count) {
    return race(b.it, logits, std::move(keys), temperature, count);
  });
}

void bind_projection(nb::module_& m) {
  using Self = Handle<Projection>;
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<mx::array, Array, Array, Array, std::string, int, int, Array, bool>(),
           "weight"_a, "scales"_a.none(), "biases"_a.none(), "table"_a.none(), "mode"_a, "bits"_a,
           "group_size"_a, "bias"_a.none(), "byte_activations"_a);
  m.def("has_codec", [](Handle<Backend>& b, const std::string& mode, int bits) {
    return find_codec(b.it->isa, mode, bits) != nullptr;
  });
  bind_function(m, "encode", encode);
  bind_function(m, "affine_grids", affine_grids);
  bind_function(m, "searched_grids", searched_grids);
  bind_function(m, "affine_codes", affine_codes);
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
         Activation gate) {
        Self made = make<Projection>(b.it, std::move(parts), gain, eps, gate);
        made.it->enrol();
        return made;
      },
      "backend"_a, "parts"_a, "gain"_a.none(), "eps"_a, "gate"_a);
}

void bind_tuning(nb::module_& m) {
  m.def("loaded_shapes", [](Handle<Backend>& b) { return loaded_shapes(*b.it); });
  m.def("time_shape", [](Handle<Backend>& b, const std::string& shape, int rows,
                         size_t most_bytes) { return time_shape(*b.it, shape, rows, most_bytes); });
  m.def("default_schedule", [](int rows) {
    const Schedule s = default_schedule(rows);
    return std::tuple(s.staged, s.tile_rows, s.streams, s.lookahead);
  });
  m.def("set_schedule", [](Handle<Backend>& b, const std::string& shape, int rows, bool staged,
                           int tile_rows, int streams, int lookahead) {
    set_schedule(*b.it, shape, rows, {staged, tile_rows, streams, lookahead});
  });
}

void bind_attention(nb::module_& m) {
  using Self = Handle<Attention>;
  using Flags = nb::ndarray<const bool, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  nb::class_<Handle<Layout>>(m, "Layout");
  m.def("layout", &make<Layout, const std::vector<Layout::Entry>&>);
  nb::class_<KVCache>(m, "KVCache")
      .def("keep", &KVCache::keep)
      .def("fill", &KVCache::fill)
      .def("fork", &KVCache::fork)
      .def_prop_ro("kv_heads", [](KVCache& cache) { return cache.shape().heads; })
      .def(
          "set_view",
          [](KVCache& cache, const std::optional<Flags>& visible) {
            const bool* first = visible ? visible->data() : nullptr;
            cache.view = visible ? std::make_shared<View>(first, first + visible->size()) : nullptr;
          },
          "visible"_a.none())
      .def("track_attention",
           [](KVCache& cache, int chunk, int tokens) { cache.log.emplace(chunk, tokens); })
      .def("attention",
           [](KVCache& cache, int length) {
             require(cache.log.has_value(), "the cache's attention is not tracked");
             if (cache.last) cache.last->eval();
             return cache.log->mean(cache.shape().heads, length);
           })
      .def_prop_ro("is_trimmable", &KVCache::is_trimmable)
      .def_prop_ro("state", [](KVCache& cache) { return cache.last; })
      .def_prop_ro("nbytes", &KVCache::nbytes);
  nb::class_<Self>(m, "Attention")
      .def("new_cache", [](Self& a) { return a.it->new_cache(); })
      .def("__call__",
           [](Self& a, const mx::array& x, Handle<Layout>& layout,
              const std::vector<KVCache*>& caches) { return a.it->apply(x, layout.it, caches); });
  using Floats = std::vector<float>;
  m.def(
      "attention",
      [](Handle<Backend>& b, int heads, int kv_heads, int dim, float scale, Floats frequencies,
         std::vector<int> axes, float rope_scale, bool interleaved, int window, bool half_cache,
         int cache_bits, Floats query_gain, Floats key_gain, bool norm_values, float eps,
         bool gated, bool shared, bool writes_only, bool bidirectional, float score_cap,
         Floats sinks) {
        return make<Attention>(
            b.it,
            AttentionOptions{heads, kv_heads, dim, scale, frequencies, axes, rope_scale,
                             interleaved, window, half_cache, cache_bits, query_gain, key_gain,
                             norm_values, eps, gated, shared, writes_only, bidirectional,
                             score_cap, sinks});
      },
      "backend"_a, "heads"_a, "kv_heads"_a, "dim"_a, "scale"_a, "frequencies"_a, "axes"_a,
      "rope_scale"_a, "interleaved"_a, "window"_a, "half_cache"_a, "cache_bits"_a, "query_gain"_a,
      "key_gain"_a, "norm_values"_a, "eps"_a, "gated"_a, "shared"_a, "writes_only"_a,
      "bidirectional"_a, "score_cap"_a, "sinks"_a);
}

void bind_delta_net(nb::module_& m) {
  using Self = Handle<DeltaNet>;
  using Floats = std::vector<float>;
  nb::class_<DeltaCache>(m, "DeltaCache")
      .def("keep", &DeltaCache::keep)
      .def("fill", [](DeltaCache&, int) {})  // a state costs the same at any length
      .def("fork", [](DeltaCache& cache, int) { return cache.fork(); })
      .def_prop_ro("is_trimmable", [](DeltaCache&) { return false; })
      .def_prop_ro("state", [](DeltaCache& cache) { return cache.last; })
      .def_prop_ro("nbytes", &DeltaCache::nbytes);
  nb::class_<Self>(m, "DeltaNet")
      .def("new_cache", [](Self& d) { return DeltaCache(d.it); })
      .def("__call__", [](Self& d, const mx::array& x, Handle<Layout>& layout,
                          const std::vector<DeltaCache*>& caches) {
        return d.it->apply(x, *layout.it, caches);
      });
  m.def(
      "delta_net",
      [](Handle<Backend>& b, int key_heads, int value_heads, int key_dim, int value_dim,
         Floats convolution, Floats rates, Floats step_biases, Floats gain, float eps) {
        return make<DeltaNet>(b.it, DeltaOptions{key_heads, value_heads, key_dim, value_dim,
                                                 convolution, rates, step_biases, gain, eps});
      },
      "backend"_a, "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a, "convolution"_a,
      "rates"_a, "step_biases"_a, "gain"_a, "eps"_a);
}

void bind_experts(nb::module_& m) {
  nb::class_<Handle<Experts>>(m, "Experts")
      .def("__call__", [](Handle<Experts>& e, const mx::array& x, const mx::array& indices) {
        return e.it->apply(x, indices);
      });
  m.def("experts", [](const std::vector<Handle<Projection>>& handles) {
    std::vector<std::shared_ptr<const Projection>> experts;
    for (const auto& handle : handles) experts.push_back(handle.it);
    return make<Experts>(std::move(experts));
  });
  nb::class_<Handle<Mixture>>(m, "Mixture")
      .def("__call__", [](Handle<Mixture>& mix, const mx::array& x,
                          const mx::array& residual) { return mix.it->apply(x, residual); })
      .def_prop_ro("nbytes", [](Handle<Mixture>& mix) { return mix.it->nbytes(); });
  using Expert = std::tuple<Handle<Projection>, Handle<Projection>>;
  m.def("mixture", [](Handle<Projection>& router, const std::vector<Expert>& handles, int chosen,
                      bool renormalises, const std::optional<Handle<Projection>>& shared_gate) {
    std::vector<GatedMlp> experts;
    for (const auto& [gate_up, down] : handles) experts.emplace_back(gate_up.it, down.it);
    return make<Mixture>(router.it, std::move(experts), chosen, renormalises,
                         shared_gate ? shared_gate->it : nullptr);
  });
}

void bind_layer(nb::module_& m) {
  using Matmul = Handle<Projection>;
  nb::class_<Handle<Layer>>(m, "Layer")
      .def("__call__",
           [](Handle<Layer>& l, const mx::array& x, Handle<Layout>& layout,
              const std::vector<KVCache*>& caches) {
             return Layer::apply({l.it}, x, layout.it, {caches});
           });
  m.def("run_layers", [](const std::vector<Handle<Layer>>& handles, const mx::array& x,
                         Handle<Layout>& layout, const std::vector<std::vector<KVCache*>>& caches) {
    std::vector<std::shared_ptr<const Layer>> layers;
    for (const auto& handle : handles) layers.push_back(handle.it);
    return Layer::apply(std::move(layers), x, layout.it, caches);
  });
  m.def("layer", [](Matmul& qkv, Handle<Attention>& attention, Matmul& out, Handle<Mixture>& mix) {
    return make<Layer>(qkv.it, attention.it, out.it, mix.it);
  });
  m.def("layer", [](Matmul& qkv, Handle<Attention>& attention, Matmul& out, Matmul& gate_up,
                    Matmul& down) {
    return make<Layer>(qkv.it, attention.it, out.it, make<GatedMlp>(gate_up.it, down.it).it);
  });
}

void bind_generic(nb::module_& m) {
  using Self = Handle<Program>;
  bind_function(m, "depthwise", depthwise);
  bind_function(m, "scan", scan);
  m.def("lower", [](Handle<Backend>& b, const std::vector<mx::array>& x) { lower(b.it, x); });
  nb::enum_<Operation>(m, "Operation")
      .value("add", Operation::add)
      .value("subtract", Operation::subtract)
      .value("multiply", Operation::multiply)
      .value("divide", Operation::divide)
      .value("minimum", Operation::minimum)
      .value("maximum", Operation::maximum)
      .value("sigmoid", Operation::sigmoid)
      .value("tanh", Operation::tanh)
      .value("erf", Operation::erf)
      .value("silu", Operation::silu)
      .value("gelu_approx", Operation::gelu_approx)
      .value("gelu", Operation::gelu);
  nb::class_<Self>(m, "Program")
      .def("constant", [](Self& p, std::vector<float> row) { return p.it->constant(row); })
      .def("gather", [](Self& p, std::vector<Program::Run> runs) { return p.it->gather(runs); })
      .def("elementwise",
           [](Self& p, Operation f, int a, int b) { return p.it->elementwise(f, a, b); })
      .def("norm", [](Self& p, int x, std::vector<float> gain, float eps,
                      bool centred) { return p.it->norm(x, gain, eps, centred); })
      .def("project", [](Self& p, Handle<Projection>& w, int x) { return p.it->project(w.it, x); })
      .def("attend", [](Self& p, Handle<Attention>& a, int x) { return p.it->attend(a.it, x); })
      .def("__call__", [](Self& p, std::vector<mx::array> x) { return p.it->apply(x); })
      .def("__call__", [](Self& p, std::vector<mx::array> x, Handle<Layout>& layout,
                          KVCache& cache) { return p.it->apply(x, layout.it, &cache); });
  m.def("program",
        [](Handle<Backend>& b, std::vector<int> widths) { return make<Program>(b.it, widths); });
}

void bind_training(nb::module_& m) {
  bind_function(m, "matmul", matmul);
  bind_function(m, "rms_norm_gradient", rms_norm_gradient);
  bind_function(m, "silu_gate_gradient", silu_gate_gradient);
  bind_function(m, "rotate", rotate);
  bind_function(m, "cross_entropy", cross_entropy);
  bind_function(m, "overlap", overlap);
  bind_function(m, "branch_attention", branch_attention);
  using A = mx::array;
  nb::class_<BranchInputs>(m, "BranchInputs").def(nb::init<A, A, A, A, A, int, float>());
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("mlx_version") = SPECDEC_MLX_VERSION;
  nb::set_leak_warnings(false);  // a model that lives until exit is no leak
  bind_backend(m);
  bind_projection(m);
  bind_tuning(m);
  bind_attention(m);
  bind_delta_net(m);
  bind_experts(m);
  bind_layer(m);
  bind_generic(m);
  bind_training(m);
}
