// A list of our kernels that runs as one node of MLX's graph, at any row count.
#pragma once

#include "attention.h"
#include "projection.h"

namespace specdec {

// A register is (rows, width) floats. The inputs are the first registers. Each step adds another
// and returns its number, and the last is the result.
class Program : public std::enable_shared_from_this<Program> {
 public:
  using Run = std::array<int, 3>;  // a register, a first column and a count

  Program(std::shared_ptr<Backend> backend, const std::vector<int>& input_widths);

  // The same in every row. It is stored once.
  int constant(std::vector<float> row);
  // The runs of columns, side by side.
  int gather(std::vector<Run> runs);
  int elementwise(Operation operation, int left, int right);
  // RMSNorm, or if `centred` LayerNorm with no bias, on each run of gain.size() columns.
  int norm(int x, std::vector<float> gain, float eps, bool centred);
  int project(std::shared_ptr<const Projection> projection, int x);
  // A program has one such step at most.
  int attend(std::shared_ptr<const Attention> attention, int x);

  // Each input is (..., width), and the result has the same leading axes.
  mx::array apply(std::vector<mx::array> inputs, std::shared_ptr<const Layout> layout = nullptr,
                  KVCache* cache = nullptr) const;

 private:
  struct Frame;
  using Step = std::function<void(const Frame&, float* out)>;
  struct Register {
    int width;
    int last_reader = 0;
    Step step = nullptr;               // null for an input or a constant
    std::vector<float> constant = {};  // empty for any other
  };

  int width(int x) const;
  int add(int width, const std::vector<int>& operands, Step step);
  void run(const Inputs& in, int rows, const Attention::Attend& attend, float* out) const;

  std::shared_ptr<Backend> backend_;
  std::vector<Register> registers_;
  int inputs_;
  std::shared_ptr<const Attention> attention_;
};

}  // namespace specdec
