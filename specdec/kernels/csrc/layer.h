// A whole pre-norm decoder layer as one primitive. Each node of MLX's graph costs microseconds on
// cores that the kernels need, which for a small drafter is a large part of its step.
#pragma once

#include "attention.h"
#include "projection.h"

namespace specdec {

class Layer : public std::enable_shared_from_this<Layer> {
 public:
  using Part = std::shared_ptr<const Projection>;

  Layer(Part qkv, std::shared_ptr<const Attention> attention, Part out, Part gate_up, Part down)
      : qkv_(qkv), out_(out), gate_up_(gate_up), down_(down), attention_(attention) {
    const int hidden = qkv->inputs();
    require(qkv->outputs() == attention->inputs() && attention->outputs() == out->inputs() &&
                out->outputs() == hidden && gate_up->inputs() == hidden &&
                gate_up->outputs() == down->inputs() && down->outputs() == hidden,
            "the sizes of a layer's parts do not fit together");
  }

  // x: (rows, hidden), and so is the result.
  mx::array apply(const mx::array& x, std::shared_ptr<const Layout> layout,
                  const std::vector<KVCache*>& caches) const {
    const int rows = layout->rows;
    require_matrix("a layer's input", x, rows, qkv_->inputs());
    return attention_->launch_around(
        "Layer", x, x.shape(1), std::move(layout), caches,
        [self = shared_from_this(), rows](const float* x, float* y,
                                          const Attention::Attend& attend) {
          self->run(x, rows, y, attend);
        });
  }

 private:
  void run(const float* x, size_t rows, float* y, const Attention::Attend& attend) const {
    float* wide = scratch<struct Wide>(rows * std::max(qkv_->outputs(), gate_up_->outputs()));
    float* attended = scratch<struct Attended>(rows * out_->inputs());
    qkv_->run(x, rows, nullptr, wide);
    attend(wide, attended);
    out_->run(attended, rows, x, y);
    gate_up_->run(y, rows, nullptr, wide);
    down_->run(wide, rows, y, y);
  }

  Part qkv_, out_, gate_up_, down_;
  std::shared_ptr<const Attention> attention_;
};

}  // namespace specdec
