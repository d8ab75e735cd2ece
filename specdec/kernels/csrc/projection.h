// RMSNorm, a matrix product, the gated activation and the residual sum, as one primitive.
#pragma once

#include "pack.h"

namespace specdec {

class Projection : public std::enable_shared_from_this<Projection> {
 public:
  // With a `gain`, rows are normalised first. With a `gate`, the result is
  // gate(parts[0] x) * (parts[1] x); without, the parts' outputs side by side.
  Projection(std::shared_ptr<Backend> backend, std::vector<Matrix> parts,
             const std::optional<mx::array>& gain, float eps, Activation gate);

  // x: (rows, inputs), residual: (rows, outputs)
  mx::array apply(const mx::array& x, const std::optional<mx::array>& residual) const;
  // The weights of the given output channels, as an embedding table would return them.
  mx::array lookup(const mx::array& ids) const;

  // The work of `apply`, at once and unchecked. `out` may be `residual`.
  void run(const float* x, int rows, const float* residual, float* out) const;

  // Adds it to its shape's members, where the tuner finds it.
  void enrol() const;

  Pool& pool() const { return backend_->pool; }
  int inputs() const { return weights_.panels().inputs; }
  int outputs() const { return weights_.outputs(); }
  size_t nbytes() const { return weights_.nbytes(); }

 private:
  class Product;

  std::shared_ptr<Backend> backend_;
  Packed weights_;
  std::vector<float> gain_;
  float eps_;
  Activation gate_;
  Shape& shape_;  // the backend's
};

}  // namespace specdec
