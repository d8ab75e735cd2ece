// A mixture of experts' projection: each row goes through the matrix that its index names.
#pragma once

#include <algorithm>
#include <map>

#include "projection.h"

namespace specdec {

class Experts : public std::enable_shared_from_this<Experts> {
 public:
  explicit Experts(std::vector<std::shared_ptr<const Projection>> experts)
      : experts_(std::move(experts)) {
    require(!experts_.empty(), "a mixture needs an expert");
    for (const auto& expert : experts_) {
      require(expert->inputs() == inputs() && expert->outputs() == outputs(),
              "all experts must have one shape");
    }
  }

  // x: (rows, inputs), indices: (rows,) int32
  mx::array apply(const mx::array& x, const mx::array& indices) const {
    require_matrix("the experts' input", x, -1, inputs());
    const int rows = x.shape(0);
    require(indices.dtype() == mx::int32 && indices.shape() == mx::Shape{rows},
            "the experts need an int32 index for each row");
    return launch("Experts", {rows, outputs()}, mx::float32, {x, indices},
                  [self = shared_from_this(), rows](const Inputs& in, void* out) {
                    self->run(in.floats(0), static_cast<const int32_t*>(in.data[1]), rows,
                              static_cast<float*>(out));
                  });
  }

 private:
  int inputs() const { return experts_[0]->inputs(); }
  int outputs() const { return experts_[0]->outputs(); }

  // An expert's rows go together, so that its weights are read once.
  void run(const float* x, const int32_t* indices, int rows, float* out) const {
    std::map<size_t, std::vector<size_t>> rows_of;
    for (int row = 0; row < rows; ++row) rows_of[indices[row]].push_back(row);
    for (const auto& [index, own] : rows_of) {
      require(index < experts_.size(), "there is no expert ", int(index));
      float* gathered = scratch<struct Gathered>(own.size() * inputs());
      float* results = scratch<struct Scattered>(own.size() * outputs());
      for (size_t i = 0; i < own.size(); ++i) {
        std::copy_n(x + own[i] * inputs(), inputs(), gathered + i * inputs());
      }
      experts_[index]->run(gathered, own.size(), nullptr, results);
      for (size_t i = 0; i < own.size(); ++i) {
        std::copy_n(results + i * outputs(), outputs(), out + own[i] * outputs());
      }
    }
  }

  std::vector<std::shared_ptr<const Projection>> experts_;
};

}  // namespace specdec
