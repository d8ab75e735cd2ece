#include "pack.h"

#include <sys/mman.h>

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

float read_float(Format format, const uint8_t* at) {
  if (format == Format::bf16) return *reinterpret_cast<const mx::bfloat16_t*>(at);
  if (format == Format::f16) return *reinterpret_cast<const mx::float16_t*>(at);
  return *reinterpret_cast<const float*>(at);
}

void copy_float(Format format, uint8_t* to, const uint8_t* from) {
  format == Format::f32 ? std::memcpy(to, from, 4) : std::memcpy(to, from, 2);
}

// Checks a matrix, and describes its panels of `width` channels.
Panels describe(const Matrix& m, int width) {
  require(m.weight.ndim() == 2 && m.weight.size() > 0, "a weight must be a matrix, got the shape ",
          m.weight.shape());
  const int rows = m.weight.shape(0), columns = m.weight.shape(1);
  if (!m.scales) {
    const Format format = float_format(m.weight);
    return {nullptr, width * bytes_of(format) * columns, columns, format, format, 0};
  }
  require(m.bits == 4 || m.bits == 8, "quantised weights must have 4 or 8 bits, got ", m.bits);
  require(m.group_size == 32 || m.group_size == 64 || m.group_size == 128,
          "the group size must be 32, 64 or 128, got ", m.group_size);
  const int inputs = columns * (32 / m.bits), groups = inputs / m.group_size;
  require(m.weight.dtype() == mx::uint32 && inputs % m.group_size == 0,
          "quantised weights must be uint32 and hold whole groups");
  require(m.biases && m.scales->shape() == mx::Shape{rows, groups} &&
              m.biases->shape() == m.scales->shape() && m.biases->dtype() == m.scales->dtype(),
          "scales and biases must share a type and have the shape ", mx::Shape{rows, groups});
  const Format format = m.bits == 4 ? Format::q4 : Format::q8, scales = float_format(*m.scales);
  const size_t channel_bytes = 4 * columns + 2 * groups * bytes_of(scales);
  return {nullptr, width * channel_bytes, inputs, format, scales, m.group_size};
}

// MLX keeps a word's codes in input order. We put the first half of them in the even places and
// the second half in the odd ones, so that one mask yields consecutive inputs.
uint32_t interleave(uint32_t word, int bits) {
  word = (word & 0xff0000ff) | (word & 0x0000ff00) << 8 | (word & 0x00ff0000) >> 8;
  if (bits == 8) return word;
  return (word & 0xf00ff00f) | (word & 0x00f000f0) << 4 | (word & 0x0f000f00) >> 4;
}

// Fewer TLB misses make a pass a few percent faster. It is only a hint, and may be ignored.
void ask_for_huge_pages(const Bytes& bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (uintptr_t(bytes.data()) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (uintptr_t(bytes.data()) + bytes.size()) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

int bits_of(const Panels& p) { return p.format == Format::q4 ? 4 : 8; }

// Where one channel's share of a quantised group lies, from the start of its panel.
struct GroupOffsets {
  GroupOffsets(const Panels& p, int width, int group, int lane) {
    const size_t start = group * (p.panel_bytes / (p.inputs / p.group_size));
    scale = start + lane * bytes_of(p.scale_format);
    bias = scale + width * bytes_of(p.scale_format);
    words = start + 2 * width * bytes_of(p.scale_format) + 4 * lane;
  }
  size_t scale, bias, words;
};

}  // namespace

Packed::Packed(Backend& backend, std::vector<Matrix> parts, bool paired)
    : width_(2 * backend.isa.lanes), paired_(paired) {
  require(!parts.empty(), "a projection needs a matrix");
  panels_ = describe(parts[0], width_);
  panels_.byte_activations = parts[0].byte_activations;
  std::vector<mx::array> arrays;
  for (Matrix& part : parts) {
    const Panels p = describe(part, width_);
    require(p.inputs == panels_.inputs && p.format == panels_.format &&
                p.scale_format == panels_.scale_format && p.group_size == panels_.group_size,
            "the parts of a projection must share their inputs and their format");
    arrays.push_back(part.weight = mx::contiguous(part.weight));
    if (part.scales) {
      arrays.push_back(*(part.scales = mx::contiguous(*part.scales)));
      arrays.push_back(*(part.biases = mx::contiguous(*part.biases)));
    }
    outputs_ += part.weight.shape(0);
  }
  if (paired) {
    require(parts.size() == 2 && parts[0].weight.shape() == parts[1].weight.shape(),
            "a gated projection needs two matrices of one shape");
    outputs_ /= 2;
  }
  mx::eval(arrays);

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
  const size_t size = bytes_of(p.scale_format);
  uint8_t* panel = bytes_->data() + channel / width * p.panel_bytes;
  if (!p.group_size) {
    const uint8_t* from = part.weight.data<uint8_t>() + size * row * p.inputs;
    for (size_t k = 0; k < size_t(p.inputs); ++k) {
      copy_float(p.format, panel + (k * width + lane) * size, from + k * size);
    }
    return;
  }
  const int bits = bits_of(p), groups = p.inputs / p.group_size, words = p.group_size * bits / 32;
  for (int group = 0; group < groups; ++group) {
    const GroupOffsets at(p, width, group, lane);
    const size_t index = size_t(row) * groups + group;
    copy_float(p.scale_format, panel + at.scale, part.scales->data<uint8_t>() + index * size);
    copy_float(p.scale_format, panel + at.bias, part.biases->data<uint8_t>() + index * size);
    const uint32_t* from = part.weight.data<uint32_t>() + index * words;
    auto* to = reinterpret_cast<uint32_t*>(panel + at.words);
    for (int i = 0; i < words; ++i) to[i * width] = interleave(from[i], bits);
  }
}

void Packed::unpack(int channel, float* out) const {
  const Panels& p = panels_;
  const int lane = channel % width_;
  const uint8_t* panel = p.data + channel / width_ * p.panel_bytes;
  if (!p.group_size) {
    for (size_t k = 0; k < size_t(p.inputs); ++k) {
      out[k] = read_float(p.format, panel + (k * width_ + lane) * bytes_of(p.format));
    }
    return;
  }
  const int bits = bits_of(p), half = 16 / bits;  // codes in half a word
  for (int group = 0; group < p.inputs / p.group_size; ++group) {
    const GroupOffsets at(p, width_, group, lane);
    const float scale = read_float(p.scale_format, panel + at.scale);
    const float bias = read_float(p.scale_format, panel + at.bias);
    const auto* word = reinterpret_cast<const uint32_t*>(panel + at.words);
    for (int done = 0; done < p.group_size; done += 2 * half, word += width_) {
      for (int shift : {0, bits}) {
        for (int i = 0; i < half; ++i) {
          *out++ = scale * (*word >> (2 * bits * i + shift) & ((1 << bits) - 1)) + bias;
        }
      }
    }
  }
}

}  // namespace specdec
