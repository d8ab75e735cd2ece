// Whole pre-norm decoder layers as one primitive. Each node of MLX's graph costs tens of
// microseconds on cores that the kernels need, which is much of a small drafter's step.
#pragma once

#include "attention.h"
#include "feed_forward.h"

namespace specdec {

class Layer {
 public:
  Layer(Part qkv, std::shared_ptr<const Attention> attention, Part out,
        std::shared_ptr<const FeedForward> feed_forward)
      : qkv_(qkv), out_(out), attention_(attention), feed_forward_(feed_forward) {
    require(qkv->outputs() == attention->inputs() && attention->outputs() == out->inputs() &&
                out->outputs() == qkv->inputs() && feed_forward->hidden() == qkv->inputs(),
            "the sizes of a layer's parts do not fit together");
  }

  // x through each layer in turn. x: (rows, hidden), and so is the result. caches: [layer][span]
  static mx::array apply(std::vector<std::shared_ptr<const Layer>> layers, const mx::array& x,
                         std::shared_ptr<const Layout> layout,
                         const std::vector<std::vector<KVCache*>>& caches) {
    require(!layers.empty() && layers.size() == caches.size(), "each layer needs its caches");
    const int rows = layout->rows;
    std::vector<Attention::Attend> attends;
    std::vector<KVCache*> written;
    for (size_t i = 0; i < layers.size(); ++i) {
      require_matrix("a layer's input", x, rows, layers[i]->qkv_->inputs());
      attends.push_back(layers[i]->attention_->open(layout, caches[i]));
      written.insert(written.end(), caches[i].begin(), caches[i].end());
    }
    auto work = [layers = std::move(layers), attends = std::move(attends), rows](const Inputs& in,
                                                                                 void* out) {
      auto* y = static_cast<float*>(out);
      for (size_t i = 0; i < layers.size(); ++i) {
        layers[i]->run(i ? y : in.floats(0), rows, y, attends[i]);
      }
    };
    return launch_on_caches("Layers", x, x.shape(1), written, std::move(work));
  }

 private:
  // `y` may be `x`.
  void run(const float* x, size_t rows, float* y, const Attention::Attend& attend) const {
    float* wide = scratch<struct Wide>(rows * qkv_->outputs());
    float* attended = scratch<struct Attended>(rows * out_->inputs());
    qkv_->run(x, rows, nullptr, wide);
    attend(wide, attended);
    out_->run(attended, rows, x, y);
    feed_forward_->run(y, rows, y, y);
  }

  Part qkv_, out_;
  std::shared_ptr<const Attention> attention_;
  std::shared_ptr<const FeedForward> feed_forward_;
};

}  // namespace specdec
