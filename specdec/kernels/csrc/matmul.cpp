#include "matmul.h"

#include <algorithm>

namespace specdec {
namespace {

constexpr size_t kResidentBytes = 640 << 10;  // of the right operand, which stay in L2

struct PackedOperand {
  const uint8_t* data;
  size_t panel_bytes;
  int panels;

  const void* panel(int i) const { return data + i * panel_bytes; }
};

template <typename Tag>
PackedOperand pack_operand(Backend& backend, const Operand& x, bool bytes, bool right) {
  const Isa& isa = backend.isa;
  const int width = 2 * isa.lanes, panels = divide_up(x.lines, width);
  const int blocks = matmul_blocks(x.depth);
  const size_t panel_bytes = blocks * isa.matmul_block_bytes(bytes);
  uint8_t* packed = scratch<Tag, uint8_t>(panels * panel_bytes);
  // Tasks follow the operand's order in memory.
  const int lines = x.transposed ? kStripLines : width, strips = divide_up(x.lines, lines);
  backend.pool.run(strips * blocks, [&](int i) {
    const int first = (x.transposed ? i % strips : i / blocks) * lines;
    const int block = x.transposed ? i / strips : i % blocks;
    isa.pack_strip(x, bytes, right, first, std::min(first + lines, panels * width), block, packed);
  });
  return {packed, panel_bytes, panels};
}

void run_matmul(Backend& backend, const Operand& a, const Operand& b, bool bytes,
                const float* added, float* out) {
  const PackedOperand left = pack_operand<struct Left>(backend, a, bytes, false);
  const PackedOperand right = pack_operand<struct Right>(backend, b, bytes, true);
  const int width = 2 * backend.isa.lanes;
  const int resident = std::max<int>(2, kResidentBytes / right.panel_bytes);
  backend.pool.run(divide_up(right.panels, resident) * left.panels, [&](int task) {
    const int i = task % left.panels, first = task / left.panels * resident;
    for (int j = first; j < std::min(first + resident, right.panels); ++j) {
      const size_t at = size_t(i) * width * b.lines + j * width;
      backend.isa.multiply_panels(
          bytes, left.panel(i), right.panel(j),
          {std::min(width, a.lines - i * width), std::min(width, b.lines - j * width), a.depth,
           added ? added + at : nullptr, out + at, size_t(b.lines)});
    }
  });
}

}  // namespace

mx::array matmul(std::shared_ptr<Backend> backend, const mx::array& a, bool a_transposed,
                 const mx::array& b, bool b_transposed, const std::optional<mx::array>& added,
                 bool bytes) {
  require_matrix("a product's left side", a, -1, -1);
  const int rows = a.shape(a_transposed), depth = a.shape(!a_transposed);
  require_matrix("a product's right side", b, b_transposed ? depth : -1, b_transposed ? -1 : depth);
  const int columns = b.shape(b_transposed);
  std::vector<mx::array> inputs = {a, b};
  if (added) {
    require_matrix("what is added to a product", *added, rows, columns);
    inputs.push_back(*added);
  }
  auto work = [=, adds = added.has_value()](const Inputs& in, void* out) {
    run_matmul(*backend, {in.floats(0), rows, depth, a_transposed},
               {in.floats(1), columns, depth, b_transposed}, bytes, adds ? in.floats(2) : nullptr,
               static_cast<float*>(out));
  };
  return launch("Matmul", {rows, columns}, mx::float32, std::move(inputs), work);
}

}  // namespace specdec
