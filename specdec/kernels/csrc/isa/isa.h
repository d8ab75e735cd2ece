// What each instruction set provides, and the plain data it works on. Nothing under isa/ knows
// about MLX or threads: a call does one share of the work on memory that was already checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace specdec {

enum class Format { bf16, f16, f32 };
enum class Activation { none, silu, gelu, sigmoid };

constexpr size_t bytes_of(Format format) { return format == Format::f32 ? 4 : 2; }

// ---- Projections ----

struct Codec;
struct Tile;

// A weight matrix, cut into panels of 2 * lanes output channels. Every lane of a vector belongs
// to one channel, so no sum ever crosses lanes and a row's order of summing is fixed.
// A dense panel is [input][channel]. A coded one is laid out by its codec.
struct Panels {
  const uint8_t* data;
  size_t panel_bytes;
  int inputs;
  Format format;                 // of dense weights, or of coded ones' scales
  const Codec* codec = nullptr;  // null if dense
  int group_size = 0;
  bool byte_activations = false;        // 8-bit weights meet 8-bit activations, not 16-bit ones
  const float* input_scales = nullptr;  // of a transposed codec
};

// One output channel, as a checkpoint stores it.
struct CodedRow {
  const uint8_t *codes, *scales, *biases;
  const int16_t* table;
  int index = 0;  // in its matrix
};

// Limits on a decoded code, so that integer sums cannot overflow. With 16-bit activations, 64
// products must fit int32. With 8-bit ones, two pairs of products must fit int16.
constexpr int kLargestCode = 1023, kLargestByteCode = 63;
constexpr size_t kEncoderScratch = 5 << 20;

// A weight format. Each is a file in codecs/, and is listed in table.h.
struct Codec {
  const char* mode;
  int bits;
  int largest;              // magnitude of a decoded code
  bool grouped = false;     // has a scale and a bias for each group, not a scale for each channel
  bool fused = false;       // fused.h reads it too
  int circle = 0;           // of a trellis: the weights whose codes overlap
  bool transposed = false;  // a circle runs along the channels, and each input has a scale
  int table_size = 0;
  size_t (*panel_bytes)(const Panels&);
  void (*pack)(const Panels&, const CodedRow&, int lane, uint8_t* zeroed_panel);
  void (*decode)(const Panels&, const uint8_t* panel, int first_block, int count, void* decoded);
  // Adds a tile of up to `few_rows` to the panel's sums, with the bits that staging would give.
  void (*multiply)(const Panels&, const uint8_t* panel, const Tile&, void* sums) = nullptr;
  int few_rows = 0;
  // A linear map of the 64 activations from `first` on, to meet the codes; and its transpose.
  using Turn = void (*)(const Panels&, int first, const float* from, float* to);
  Turn turn = nullptr, turn_back = nullptr;
  // From blocks of 64 floats to their codes, where that is too slow for Python.
  void (*encode)(const float* x, int blocks, void* scratch, uint32_t* out) = nullptr;
};

// Activations meet coded weights as integers, in blocks that each have a scale and a sum.
constexpr int block_size(const Panels& w) { return w.group_size == 32 ? 32 : 64; }
constexpr bool takes_bytes(const Panels& w) {
  return w.byte_activations || w.codec->largest <= kLargestByteCode;
}
constexpr size_t activation_bytes(const Panels& w) {
  if (!w.codec) return w.inputs * sizeof(float);
  return w.inputs * (takes_bytes(w) ? 1 : 2) + w.inputs / block_size(w) * 2 * sizeof(float);
}

// A tile is a run of rows that share one read of the weights. Its activations are stored as
// [block][row] for coded weights and as [row][input] floats for dense ones.
struct Tile {
  const void* activations;
  int rows;
  size_t lookahead;  // bytes of each panel to fetch ahead, into L1
  // This tile's share in fetching the next panel into L2, counted from the start of this one.
  size_t share_offset, share_bytes;
};

// All the tiles that go through the weights together. So many rows' activations stay in L2.
constexpr int kMostBandRows = 40;
struct Band {
  const Tile* tiles;
  int count;
  size_t lookahead;  // bytes of weights to fetch ahead
};

// Panels that are read side by side. A core draws more bandwidth from several streams than one.
constexpr int kMaxStreams = 4;
struct Streams {
  int first, count, gap;  // in panels
  int length = 1;         // of each stream
};

// What happens to the sums on their way to the output. Any pointer but `out` may be null.
struct Epilogue {
  const float* bias;  // [panel][channel]
  Activation gate;    // if set, a panel's first half gates its second half
  const float* residual;
  float* out;
  size_t outputs;  // in a row of out and of residual; the last panel may be padded
};

// ---- Calibrated weights ----

constexpr int kLargestGroup = 64;
// A cut moves one end of a grid inwards, in steps of the min-max grid. Every pair is tried.
constexpr float kGridCuts[] = {-0.45f, -0.2f, 0.05f, 0.3f, 0.55f, 0.8f, 1.1f, 1.45f};
constexpr int kGridRefits = 2;

// The same group of inputs, of as many output channels as there are lanes.
struct WeightedGroups {
  const float* weights;     // [size][lanes]
  const float* importance;  // [size], summing to 1
  int size, bits;
  int dropped_bits;  // of a float's fraction, when a scale or a bias is stored
};

// ---- Attention ----

// One KV head of one sequence. A page holds kPageSlots tokens for every head:
//   [head]{ keys[panel of 2 * lanes slots][dim][slot], values[slot][padded_dim] }
constexpr int kPageSlots = 128;
struct HeadCache {
  uint8_t* const* pages;
  size_t offset;  // of this head in a page
  int dim;
  int padded_dim;
  Format format;                  // f16 or f32, unless there are `bits`
  int bits;                       // 8, 4, or 0 for floats
  size_t key_bytes, value_bytes;  // of one slot
  bool is_last = true;            // of a page's heads
};

constexpr int kCacheGroup = 64;  // dimensions that share a scale and a bias
constexpr int cache_groups(int dim) { return (dim + kCacheGroup - 1) / kCacheGroup; }
constexpr size_t slot_bytes(int dim, Format format, int bits) {
  return bits ? 4 * cache_groups(dim) + (dim * bits + 7) / 8 : dim * bytes_of(format);
}

// Which slots a row sees. The first `committed` slots are the sequence so far; each later slot
// is a pending row, with a parent among the pending rows or -1.
struct Ancestry {
  int committed;
  int straight;  // slots below this form a chain, so there slot == position
  const int* parents;
  const int* positions;
};

constexpr int kMaxQueries = 16, kValueRun = 32;
struct Queries {
  int count;
  const float* vectors;  // [count][padded_dim], rotated and scaled
  int slots[kMaxQueries];
  int window;     // 0 sees the whole past
  int horizon;    // in a chain, the slots below this are seen even by earlier ones
  float* scores;  // scratch: [count][score_stride]
  size_t score_stride;
  float* out;                        // [count][padded_dim]
  float* expanded;                   // scratch for a coded cache: [kValueRun][padded_dim]
  float* group_sums;                 // and [count][cache group]
  const uint8_t* visible = nullptr;  // a view: 1 for each committed slot that is seen, or else 0
  bool is_warm = false;              // the head was just read for other queries
  // If `chunk` is set, each query's weights are summed over so many positions at a time.
  int chunk = 0;
  float* shares[kMaxQueries] = {};       // [chunk], zeroed
  float score_cap = 0;                   // if set, a score becomes cap * tanh(score / cap)
  const float* sinks[kMaxQueries] = {};  // if set, the score of one more key, which has no value
};

// ---- The gated delta rule ----

// A head's state is cut into panels of value dimensions: [panel][key dimension][value dimension].
constexpr int kDeltaVectors = 4;  // in a panel's width
struct DeltaStep {
  int key_dim, value_dim;
  const float *query, *key, *value;
  float decay, beta;
  float* out;
};

// ---- The generic path ----

// These have MLX's names. From `sigmoid` on, they ignore their right operand.
enum class Operation {
  add,
  subtract,
  multiply,
  divide,
  minimum,
  maximum,
  sigmoid,
  tanh,
  erf,
  silu,
  gelu_approx,
  gelu
};

// One token through one head's state S, which is [value dimension][key dimension]:
// S <- S * decay;  S <- S + u key^T;  out = S query.
// u is `value`, or with `beta` the delta rule's beta * (value - S key).
struct ScanStep {
  int key_dim, value_dim;
  const float *query, *key, *value;
  const float* decay;  // [key dimension]
  const float* beta;   // may be null
  float* out;
};

// ---- Training's products ----

constexpr int kMatmulBlock = 128;  // along the summed axis
constexpr int kStripLines = 512;   // the most lines that one call packs
constexpr int matmul_blocks(int depth) { return (depth + kMatmulBlock - 1) / kMatmulBlock; }

// [line][depth] floats, or [depth][line] if transposed. A line is a row or a column of the product.
struct Operand {
  const float* data;
  int lines, depth;
  bool transposed;
};

// The part of a product that one panel of each operand makes.
struct PanelProduct {
  int rows, columns, depth;
  const float* added;  // may be null
  float* out;
  size_t stride;  // between rows of both
};

// out[row][column] += x[row][k] * w[k][column], unpacked, for columns in whole panels.
struct SmallProduct {
  int rows, columns, depth;
  const float* x;
  int x_stride, x_step;  // between rows, and between values of k
  const float* w;
  int w_stride, w_panel_stride;  // between values of k, and between panels of columns
  float* out;
  int out_stride;
};

struct Isa {
  const char* name;
  int lanes;
  int tile_rows;      // the most rows whose sums fit in registers
  bool byte_weights;  // whether 8-bit weights can meet 8-bit activations
  std::span<const Codec> codecs;

  void (*rms_norm)(const float* x, const float* gain, float eps, int n, float* out);
  void (*gate)(Activation, const float* gate, const float* x, int n, float* out);
  void (*soft_cap)(const float* x, float cap, int n, float* out);
  // Writes `x` as row `row` of a tile of `rows` rows.
  void (*quantize)(const Panels&, const float* x, int row, int rows, void* tile);
  void (*project)(const Panels&, const Streams&, const Tile&, const Epilogue&);
  void (*project_staged)(const Panels&, int panel, const Band&, const Epilogue&);
  void (*unpack)(const Panels&, int channel, float* out);
  void (*search_grids)(const WeightedGroups&, float* scales, float* biases);
  void (*store_kv)(const HeadCache&, int slot, const float* key, const float* value);
  void (*move_kv)(const HeadCache&, int from, int to);
  void (*attend)(const HeadCache&, const Ancestry&, const Queries&);
  // `from` and `to` may be the same state.
  void (*delta_step)(const DeltaStep&, const float* from, float* to);
  bool (*all_within)(const float* x, int n, float low, float high);
  int (*argmax)(const float* x, int n);
  // out = exp((x - top) * scale); returns the sum.
  float (*exp_shifted)(const float* x, float top, float scale, int n, float* out);
  void (*elementwise)(Operation, const float* left, const float* right, int n, float* out);
  void (*centre)(const float* x, int n, float* out);  // subtracts the mean
  void (*scan_step)(const ScanStep&, const float* from, float* to);

  // `bytes` asks for 8-bit operands, and `right` says which of the two this is.
  size_t (*matmul_block_bytes)(bool bytes);
  void (*pack_strip)(const Operand&, bool bytes, bool right, int first_line, int end_line,
                     int block, void* packed);
  void (*multiply_panels)(bool bytes, const void* left, const void* right, const PanelProduct&);
  void (*multiply_add)(const SmallProduct&);
};

const Isa& portable_isa();
const Isa& avx2_isa();
const Isa& avx512bw_isa();
const Isa& avx512_isa();
const Isa& neon_isa();

}  // namespace specdec
