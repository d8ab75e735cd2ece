// Weights in MLX's layout, repacked into the panels that the kernels read.
#pragma once

#include "backend.h"

namespace specdec {

// A matrix as MLX stores it: (outputs, inputs) floats, or codes with what decodes them.
struct Matrix {
  mx::array weight;
  std::optional<mx::array> scales, biases, table;
  std::string mode;
  int bits;
  int group_size;                 // inputs that share a scale, or channels that share a table
  std::optional<mx::array> bias;  // added to the outputs
  bool byte_activations;
};

const Codec* find_codec(const Isa& isa, const std::string& mode, int bits);  // or null

// From (blocks, 64) floats to their codes, for a format with a native encoder.
mx::array encode(std::shared_ptr<Backend> backend, const std::string& mode, int bits,
                 const mx::array& x);

class Packed {
 public:
  // Stacks the parts' outputs. If `paired`, there are two parts, and each panel takes its first
  // half from one and its second half from the other.
  Packed(Backend& backend, std::vector<Matrix> parts, bool paired);

  const Panels& panels() const { return panels_; }
  int outputs() const { return outputs_; }
  int panel_outputs() const { return paired_ ? width_ / 2 : width_; }
  int panel_count() const { return divide_up(outputs_, panel_outputs()); }
  size_t nbytes() const { return bytes_->size(); }
  const float* bias() const { return data_or_null(bias_); }

 private:
  void pack_channel(const Matrix& part, int row, int channel);

  int width_;  // channels in a panel
  bool paired_;
  int outputs_ = 0;
  Panels panels_;
  std::unique_ptr<Bytes> bytes_;
  std::vector<float> bias_, input_scales_;
};

}  // namespace specdec
