// Checks an instruction set against plain loops in double precision. It needs neither MLX nor
// Python, so it also runs under an emulator. CHECKED names the set, as in -DCHECKED=neon_isa.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "../../specdec/kernels/csrc/isa/isa.h"

using namespace specdec;
using Floats = std::vector<float>;

namespace {

const Isa& isa = CHECKED();
const int kWidth = 2 * isa.lanes;
constexpr int kInputs = 512, kRows = 11;
std::mt19937 generator(0);
int checks = 0, failures = 0;

void expect(bool ok, const std::string& what) {
  ++checks;
  if (!ok) ++failures, std::printf("FAILED: %s\n", what.c_str());
}

Floats normal(size_t count) {
  Floats x(count);
  for (float& value : x) value = std::normal_distribution<float>()(generator);
  return x;
}

const Floats kInputScales = normal(kInputs);

// The largest difference, over the largest expected value.
double distance(const Floats& found, const Floats& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!std::isfinite(found[i])) return INFINITY;
    error = std::max<double>(error, std::abs(found[i] - expected[i]));
    size = std::max<double>(size, std::abs(expected[i]));
  }
  return error / size;
}

Floats product(const Floats& x, const Floats& weights) {
  Floats y(kRows * kWidth);
  for (int i = 0; i < kRows * kWidth; ++i) {
    double sum = 0;
    for (int k = 0; k < kInputs; ++k)
      sum += x[i / kWidth * kInputs + k] * weights[i % kWidth * kInputs + k];
    y[i] = sum;
  }
  return y;
}

// `count` bits from bit `at` on, in a circle of `size` bits.
unsigned bits_at(const uint8_t* stream, int at, int count, int size) {
  unsigned value = 0;
  for (int i = 0; i < count; ++i) value |= (stream[(at + i) % size / 8] >> (at + i) % 8 & 1) << i;
  return value;
}

float trellis_level(const uint8_t* circle, int bits, int t, int size = 64) {
  const uint32_t x = 34038481 * bits_at(circle, (size - 1 - t) * bits, 12, size * bits) + 76625530;
  return int((x & 255) + (x >> 8 & 255) + (x >> 16 & 255) + (x >> 24)) - 510;
}

float weight_of(const Codec& codec, const CodedRow& row, int k) {
  const std::string mode = codec.mode;
  const auto* scales = reinterpret_cast<const float*>(row.scales);
  const int code = bits_at(row.codes, k * codec.bits, codec.bits, kInputs * codec.bits);
  if (mode == "affine")
    return scales[k / 64] * code + reinterpret_cast<const float*>(row.biases)[k / 64];
  if (mode == "int8") return scales[0] * (code - 128);
  if (mode == "palette") return scales[0] * row.table[code];
  auto bun = [&](const uint8_t* codes, int circle, int t) {
    return trellis_level(codes + circle * 32 * codec.bits, codec.bits, t, 256) / 147.80054f;
  };
  if (mode == "bun") return scales[0] * bun(row.codes, k / 256, k % 256);
  if (codec.transposed)
    return kInputScales[k] * bun(row.codes - row.index * kInputs * codec.bits / 8, k, row.index);
  float sum = 0;
  for (int t = 0; t < 64; ++t) {
    const int sign = __builtin_parity(t & k % 64) ^ (0x9e3779b97f4a7c15 >> k % 64 & 1);
    sum += (sign ? -1 : 1) * trellis_level(row.codes + k / 64 * 8 * codec.bits, codec.bits, t) / 8;
  }
  return scales[0] * sum;
}

Floats project(const Panels& w, const Floats& x, int tile_rows, bool staged) {
  Floats y(kRows * kWidth);
  std::vector<uint32_t> space(tile_rows * activation_bytes(w) / 4);
  for (int first = 0; first < kRows; first += tile_rows) {
    const int rows = std::min(tile_rows, kRows - first);
    for (int i = 0; i < rows; ++i) {
      if (w.codec) isa.quantize(w, &x[(first + i) * kInputs], i, rows, space.data());
    }
    const Tile tile{w.codec ? static_cast<const void*>(space.data()) : &x[first * kInputs], rows};
    const Epilogue out{nullptr, Activation::none, nullptr, &y[first * kWidth], size_t(kWidth)};
    staged ? isa.project_staged(w, 0, {&tile, 1, 0}, out) : isa.project(w, {0, 1, 1}, tile, out);
  }
  return y;
}

void check_codec(const Codec& codec) {
  const std::string name = codec.mode + std::to_string(codec.bits);
  Panels w{nullptr, 0, kInputs, Format::f32, &codec, 64};
  std::vector<uint8_t> panel(w.panel_bytes = codec.panel_bytes(w));
  w.data = panel.data(), w.input_scales = kInputScales.data();
  const int row_bytes = kInputs * codec.bits / 8;
  std::vector<uint8_t> codes(256 * row_bytes);  // a transposed codec reads all of 256 rows
  for (uint8_t& byte : codes) byte = generator();
  Floats weights, unpacked(kWidth * kInputs);
  int16_t table[64];
  for (int lane = 0; lane < kWidth; ++lane) {
    for (int16_t& entry : table) entry = lane % 4 ? entry : int(generator() % 2047) - 1023;
    const Floats ranges = normal(2 * kInputs / 64);
    const auto* scales = reinterpret_cast<const uint8_t*>(ranges.data());
    const CodedRow row{&codes[lane * row_bytes], scales, scales + 4 * kInputs / 64, table, lane};
    codec.pack(w, row, lane, panel.data());
    for (int k = 0; k < kInputs; ++k) weights.push_back(weight_of(codec, row, k));
  }
  for (int lane = 0; lane < kWidth; ++lane) isa.unpack(w, lane, &unpacked[lane * kInputs]);
  expect(distance(unpacked, weights) < 1e-5, name + " unpacks");

  const Floats x = normal(kRows * kInputs), alone = project(w, x, 1, true);
  expect(distance(alone, product(x, weights)) < (takes_bytes(w) ? 0.02 : 2e-4),
         name + " multiplies");
  for (int rows = 1; rows <= isa.tile_rows; ++rows) {
    expect(project(w, x, rows, true) == alone, name + " is the same in any staged tile");
    if (codec.fused) expect(project(w, x, rows, false) == alone, name + " is the same fused");
  }
  if (!codec.encode) return;
  Floats path(64);
  for (int t = 0; t < 64; ++t) path[t] = trellis_level(codes.data(), codec.bits, t);
  alignas(64) static uint8_t scratch[kEncoderScratch];
  uint32_t found[8];
  codec.encode(path.data(), 1, scratch, found);
  expect(!std::memcmp(found, codes.data(), 8 * codec.bits), name + " finds a path that is there");
}

void check_dense() {
  const Floats weights = normal(kWidth * kInputs), x = normal(kRows * kInputs);
  Floats panel(weights.size());
  std::vector<uint16_t> cut(weights.size());
  for (size_t i = 0; i < panel.size(); ++i) {
    panel[i] = weights[i % kWidth * kInputs + i / kWidth];
    std::memcpy(&cut[i], reinterpret_cast<const uint8_t*>(&panel[i]) + 2, 2);
  }
  for (const Format format : {Format::f32, Format::bf16}) {
    const void* data = format == Format::f32 ? static_cast<void*>(panel.data()) : cut.data();
    const Panels w{static_cast<const uint8_t*>(data), panel.size() * bytes_of(format), kInputs,
                   format};
    const Floats alone = project(w, x, 1, false);
    expect(distance(alone, product(x, weights)) < (format == Format::f32 ? 1e-5 : 0.02),
           "floats multiply");
    expect(project(w, x, isa.tile_rows, false) == alone, "floats are the same in any tile");
  }
}

void check_attention(Format format, int bits, double tolerance, bool viewed) {
  constexpr int kDim = 96, kSlots = 100, kCount = 9;
  const HeadCache sizes{nullptr,
                        0,
                        kDim,
                        kDim,
                        format,
                        bits,
                        slot_bytes(kDim, format, bits),
                        slot_bytes(kDim, format, bits)};
  std::vector<uint8_t> page(2 * kPageSlots * sizes.key_bytes);
  uint8_t* pages[] = {page.data()};
  HeadCache cache = sizes;
  cache.pages = pages;
  const Floats keys = normal(kSlots * kDim), values = normal(kSlots * kDim);
  Floats queries = normal(kCount * kDim), expected(kCount * kDim);
  for (float& value : queries) value /= 10;
  for (int slot = 0; slot < kSlots; ++slot) {
    isa.store_kv(cache, slot + 3, &keys[slot * kDim], &values[slot * kDim]);
    isa.move_kv(cache, slot + 3, slot);
  }
  // A view hides a long run and some single slots, and the queries' own rows are pending.
  constexpr int kCommitted = kSlots - kCount, kChunk = 20, kChunks = kSlots / kChunk + 1;
  std::vector<uint8_t> visible(kSlots, 1);
  for (int slot = 0; viewed && slot < kCommitted; ++slot) visible[slot] = slot > 40 && slot % 7;
  Floats shares, expected_shares(kCount * kChunks);
  auto attend = [&](int together) {
    Floats out(kCount * kDim), scores(kCount * 160), expanded(kValueRun * kDim);
    Floats group_sums(kCount * cache_groups(kDim));
    shares.assign(kCount * kChunks, 0);
    for (int first = 0; first < kCount; first += together) {
      Queries q{
          together,        &queries[first * kDim], {}, 0, 0, scores.data(), 160, &out[first * kDim],
          expanded.data(), group_sums.data()};
      q.visible = viewed ? visible.data() : nullptr;
      q.chunk = kChunk;
      for (int i = 0; i < together; ++i) {
        q.slots[i] = kCommitted + first + i;
        q.shares[i] = &shares[(first + i) * kChunks];
      }
      isa.attend(cache, {kCommitted, kSlots, nullptr, nullptr}, q);
    }
    return out;
  };
  for (int i = 0; i < kCount; ++i) {
    double total = 0;
    for (int slot = 0; slot <= kCommitted + i; ++slot) {
      if (!visible[slot]) continue;
      double score = 0;
      for (int d = 0; d < kDim; ++d) score += queries[i * kDim + d] * keys[slot * kDim + d];
      for (int d = 0; d < kDim; ++d)
        expected[i * kDim + d] += std::exp(score) * values[slot * kDim + d];
      total += std::exp(score);
      expected_shares[i * kChunks + slot / kChunk] += std::exp(score);
    }
    for (int chunk = 0; chunk < kChunks; ++chunk) expected_shares[i * kChunks + chunk] /= total;
    for (int d = 0; d < kDim; ++d) expected[i * kDim + d] /= total;
  }
  const std::string name = "attention with a tolerance of " + std::to_string(tolerance);
  expect(distance(attend(1), expected) < tolerance, name);
  expect(distance(shares, expected_shares) < tolerance, name + " sums its weights by chunk");
  expect(attend(kCount) == attend(1), name + " is the same for any count of queries");
}

void check_rows() {
  constexpr int kSize = 1001;
  const Floats x = normal(kSize), gain = normal(kSize);
  Floats found(kSize), normed, gated;
  double squares = 0;
  for (float value : x) squares += value * value;
  for (int i = 0; i < kSize; ++i) {
    normed.push_back(x[i] * gain[i] / std::sqrt(squares / kSize));
    gated.push_back(x[i] / (1 + std::exp(-x[i])) * gain[i]);
  }
  isa.rms_norm(x.data(), gain.data(), 0, kSize, found.data());
  expect(distance(found, normed) < 1e-5, "RMSNorm");
  isa.gate(Activation::silu, x.data(), gain.data(), kSize, found.data());
  expect(distance(found, gated) < 1e-5, "SwiGLU");
  expect(isa.argmax(x.data(), kSize) == std::ranges::max_element(x) - x.begin(), "argmax");
  expect(isa.all_within(x.data(), kSize, -9, 9), "a range that holds");
  found = x, found.back() = NAN;
  expect(!isa.all_within(found.data(), kSize, -9, 9), "a NaN is in no range");
}

}  // namespace

int main() {
  for (const Codec& codec : isa.codecs) check_codec(codec);
  check_dense();
  for (bool viewed : {false, true}) {
    check_attention(Format::f32, 0, 1e-5, viewed);
    check_attention(Format::f16, 0, 2e-3, viewed);
    check_attention(Format::f16, 8, 0.02, viewed);
    check_attention(Format::f16, 4, 0.25, viewed);
  }
  check_rows();
  std::printf("%s: %d of %d checks passed\n", isa.name, checks - failures, checks);
  return failures > 0;
}
