#include "pack.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace specdec {
namespace {

Format float_format(const mx::array& x) {
  if (x.dtype() == mx::bfloat16) return Format::bf16;
  if (x.dtype() == mx::float16) return Format::f16;
  require(x.dtype() == mx::float32, "weights must be bfloat16, float16 or float32, got ",
          x.dtype());
  return Format::f32;
}

const Codec& require_codec(const Isa& isa, const std::string& mode, int bits) {
  const Codec* codec = find_codec(isa, mode, bits);
  require(codec, "there is no kernel for ", bits, "-bit ", mode, " weights");
  return *codec;
}

void check_table(const Matrix& m, const Codec& codec) {
  require(m.group_size > 0 && m.group_size % 4 == 0, "a table is for a multiple of 4 channels");
  const mx::Shape shape{divide_up(m.weight.shape(0), m.group_size), codec.table_size};
  require(m.table && m.table->dtype() == mx::int16 && m.table->shape() == shape,
          "the tables must be int16 and have the shape ", shape);
  const int16_t* entries = m.table->data<int16_t>();
  require(std::all_of(entries, entries + m.table->size(),
                      [&](int entry) { return std::abs(entry) <= codec.largest; }),
          "a table's entries must be within ", codec.largest, " of 0");
}

// Checks an evaluated matrix, and describes its panels.
Panels describe(const Matrix& m, const Isa& isa) {
  require(m.weight.ndim() == 2 && m.weight.size() > 0, "a weight must be a matrix, got the shape ",
          m.weight.shape());
  const int rows = m.weight.shape(0), columns = m.weight.shape(1);
  if (!m.scales) {
    const Format format = float_format(m.weight);
    return {nullptr, 2 * isa.lanes * bytes_of(format) * columns, columns, format};
  }
  const Codec& codec = require_codec(isa, m.mode, m.bits);
  const int inputs = int64_t(columns) * 32 / m.bits, group_size = codec.grouped ? m.group_size : 64;
  require(group_size == 32 || group_size == 64 || group_size == 128,
          "the group size must be 32, 64 or 128, got ", group_size);
  require(m.weight.dtype() == mx::uint32 && columns % (group_size * m.bits / 32) == 0,
          "quantised weights must be uint32 and hold whole groups");
  require(!codec.circle || (codec.transposed ? rows : inputs) % codec.circle == 0,
          "trellis weights must hold whole circles of ", codec.circle);
  const mx::Shape shape{codec.transposed ? inputs : rows, codec.grouped ? inputs / group_size : 1};
  const bool has_biases =
      m.biases && m.biases->shape() == shape && m.biases->dtype() == m.scales->dtype();
  require(m.scales->shape() == shape && has_biases == codec.grouped,
          "scales and biases must share a type and have the shape ", shape);
  if (codec.table_size) check_table(m, codec);
  Panels panels{nullptr, 0, inputs, float_format(*m.scales), &codec, group_size};
  panels.byte_activations = m.byte_activations && isa.byte_weights && codec.fused && m.bits == 8;
  panels.panel_bytes = codec.panel_bytes(panels);
  return panels;
}

void evaluate(std::vector<Matrix>& parts) {
  std::vector<mx::array> arrays;
  for (Matrix& part : parts) {
    arrays.push_back(part.weight = mx::contiguous(part.weight));
    for (auto* array : {&part.scales, &part.biases, &part.table}) {
      if (*array) arrays.push_back(*(*array = mx::contiguous(**array)));
    }
  }
  mx::eval(arrays);
}

// Fewer TLB misses make a pass a few percent faster. It is only a hint, and may be ignored.
void ask_for_huge_pages(const Bytes& bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (uintptr_t(bytes.data()) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (uintptr_t(bytes.data()) + bytes.size()) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

const uint8_t* row_of(const std::optional<mx::array>& x, size_t row) {
  return x ? x->data<uint8_t>() + row * x->shape(-1) * x->itemsize() : nullptr;
}

}  // namespace

Packed::Packed(Backend& backend, std::vector<Matrix> parts, bool paired)
    : width_(2 * backend.isa.lanes), paired_(paired) {
  require(!parts.empty(), "a projection needs a matrix");
  evaluate(parts);
  panels_ = describe(parts[0], backend.isa);
  for (const Matrix& part : parts) {
    const Panels p = describe(part, backend.isa);
    require(p.inputs == panels_.inputs && p.format == panels_.format && p.codec == panels_.codec &&
                p.group_size == panels_.group_size,
            "the parts of a projection must share their inputs and their format");
    require(!part.table || outputs_ % 4 == 0, "a part with tables must start at a multiple of 4");
    outputs_ += part.weight.shape(0);
  }
  if (panels_.codec && panels_.codec->transposed) {
    require(parts.size() == 1,
            "a transposed matrix has scales for its inputs, so it cannot be stacked");
    input_scales_ = to_floats("scales", mx::flatten(*parts[0].scales), panels_.inputs);
    panels_.input_scales = input_scales_.data();
  }
  if (paired) {
    require(parts.size() == 2 && parts[0].weight.shape() == parts[1].weight.shape(),
            "a gated projection needs two matrices of one shape");
    outputs_ /= 2;
  }

  struct Source {
    const Matrix* part = nullptr;  // stays null in the last panel's padding
    int row = 0;
  };
  std::vector<Source> sources(panel_count() * width_);
  for (int i = 0, stacked = 0, half = width_ / 2; i < int(parts.size()); ++i) {
    const int rows = parts[i].weight.shape(0);
    const std::vector<float> bias = to_floats("a bias", parts[i].bias, rows);
    if (!bias.empty()) bias_.resize(sources.size());
    for (int row = 0; row < rows; ++row, ++stacked) {
      const int channel = paired ? row / half * width_ + i * half + row % half : stacked;
      sources[channel] = {&parts[i], row};
      if (!bias.empty()) bias_[channel] = bias[row];
    }
  }

  bytes_ = std::make_unique<Bytes>(panel_count() * panels_.panel_bytes);
  panels_.data = bytes_->data();
  ask_for_huge_pages(*bytes_);
  backend.pool.run(panel_count(), [&](int panel) {
    std::memset(bytes_->data() + panel * panels_.panel_bytes, 0, panels_.panel_bytes);
    for (int channel = panel * width_; channel < (panel + 1) * width_; ++channel) {
      if (auto [part, row] = sources[channel]; part) pack_channel(*part, row, channel);
    }
  });
}

void Packed::pack_channel(const Matrix& part, int row, int channel) {
  const Panels p = panels_;
  const int width = width_, lane = channel % width;
  uint8_t* panel = bytes_->data() + channel / width * p.panel_bytes;
  const uint8_t* from =
      part.weight.data<uint8_t>() + part.weight.nbytes() / part.weight.shape(0) * row;
  if (p.codec) {
    const uint8_t* table =
        p.codec->table_size ? row_of(part.table, row / part.group_size) : nullptr;
    const uint8_t* scales = p.codec->transposed ? nullptr : row_of(part.scales, row);
    const CodedRow coded{from, scales, row_of(part.biases, row),
                         reinterpret_cast<const int16_t*>(table), row};
    return p.codec->pack(p, coded, lane, panel);
  }
  for (size_t k = 0, size = bytes_of(p.format); k < size_t(p.inputs); ++k) {
    uint8_t* to = panel + (k * width + lane) * size;
    size == 4 ? std::memcpy(to, from + 4 * k, 4) : std::memcpy(to, from + 2 * k, 2);
  }
}

const Codec* find_codec(const Isa& isa, const std::string& mode, int bits) {
  for (const Codec& codec : isa.codecs) {
    if (codec.mode == mode && codec.bits == bits) return &codec;
  }
  return nullptr;
}

mx::array encode(std::shared_ptr<Backend> backend, const std::string& mode, int bits,
                 const mx::array& x) {
  const Codec* codec = &require_codec(backend->isa, mode, bits);
  require(codec->encode, mode, " weights have no native encoder");
  require_matrix("the blocks to encode", x, -1, 64);
  constexpr int kShare = 256;  // blocks
  const int blocks = x.shape(0), words = 2 * bits;
  return launch("Encode", {blocks, words}, mx::uint32, {x}, [=](const Inputs& in, void* out) {
    backend->pool.run(divide_up(blocks, kShare), [&](size_t share) {
      const size_t first = share * kShare;
      codec->encode(in.floats(0) + 64 * first, std::min<int>(kShare, blocks - first),
                    scratch<struct Encoder, uint8_t>(kEncoderScratch),
                    static_cast<uint32_t*>(out) + first * words);
    });
  });
}

}  // namespace specdec
