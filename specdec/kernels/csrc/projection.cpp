#include "projection.h"

#include <climits>
#include <cstring>

namespace specdec {
namespace {

// How to schedule a product, by its row count. No entry changes what a row's sums are.
struct Schedule {
  int most_rows;
  int band_rows;     // rows that go through all the weights together; sized to stay in L2
  int streams;       // panels that a thread reads side by side
  size_t lookahead;  // bytes that a lone tile prefetches ahead, over all its streams
};
constexpr Schedule kSchedules[] = {
    {1, 1, 4, 3072},         // one row: bound by memory
    {3, 3, 2, 4096},         // a few rows: still bound by memory
    {32, 32, 1, 3072},       // more: the weights are still read only once
    {INT_MAX, 40, 1, 3072},  // prefill: bound by arithmetic
};
constexpr size_t kTaskBytes = 32 << 10;  // of weights

const Schedule& schedule_for(int rows) {
  const Schedule* schedule = kSchedules;
  while (rows > schedule->most_rows) ++schedule;
  return *schedule;
}

// `total` rows in the fewest runs of at most `most`, as even as can be.
struct Split {
  Split(int total, int most) : total(total), count(divide_up(total, most)) {}
  int start(int i) const { return int64_t(total) * i / count; }
  int size(int i) const { return start(i + 1) - start(i); }
  int total, count;
};

size_t activation_bytes(const Panels& w) {
  if (!w.group_size) return w.inputs * sizeof(float);
  return w.inputs / block_size(w) * block_bytes(w.format == Format::q4 ? 4 : 8, block_size(w));
}

}  // namespace

Projection::Projection(std::shared_ptr<Backend> backend, std::vector<Matrix> parts,
                       const std::optional<mx::array>& gain, float eps, Activation gate)
    : backend_(std::move(backend)),
      weights_(*backend_, std::move(parts), gate != Activation::none),
      gain_(to_floats("a norm's gain", gain, weights_.panels().inputs)),
      eps_(eps),
      gate_(gate) {}

mx::array Projection::apply(const mx::array& x, const std::optional<mx::array>& residual) const {
  require_matrix("a projection's input", x, -1, inputs());
  const int rows = x.shape(0);
  std::vector<mx::array> arrays = {x};
  if (residual) {
    require_matrix("the residual", *residual, rows, outputs());
    arrays.push_back(*residual);
  }
  auto work = [self = shared_from_this(), rows](const Inputs& in, void* out) {
    const float* residual = in.data.size() > 1 ? in.floats(1) : nullptr;
    self->run(in.floats(0), rows, residual, static_cast<float*>(out));
  };
  return launch("Projection", {rows, outputs()}, mx::float32, std::move(arrays), work);
}

void Projection::run(const float* x, int rows, const float* residual, float* out) const {
  const Split bands(rows, schedule_for(rows).band_rows);
  for (int band = 0; band < bands.count; ++band) {
    const size_t first = bands.start(band);
    run_band(x + first * inputs(), bands.size(band),
             residual ? residual + first * outputs() : nullptr, out + first * outputs());
  }
}

void Projection::run_band(const float* x, int rows, const float* residual, float* out) const {
  const Isa& isa = backend_->isa;
  const Panels& w = weights_.panels();
  const Schedule& schedule = schedule_for(rows);
  const Split tiles(rows, isa.tile_rows);
  const size_t row_bytes = activation_bytes(w);
  uint8_t* activations = scratch<struct Activations, uint8_t>(rows * row_bytes);

  backend_->pool.run(tiles.count, [&](int t) {
    uint8_t* tile = activations + tiles.start(t) * row_bytes;
    for (int i = 0; i < tiles.size(t); ++i) {
      const float* row = x + size_t(tiles.start(t) + i) * w.inputs;
      if (!gain_.empty()) {
        float* normed = scratch<struct Normed>(w.inputs);
        isa.rms_norm(row, gain_.data(), eps_, w.inputs, normed);
        row = normed;
      }
      if (w.group_size) {
        isa.quantize(w, row, i, tiles.size(t), tile);
      } else {
        std::memcpy(tile + i * row_bytes, row, row_bytes);
      }
    }
  });

  const int panels = weights_.panel_count(), step = weights_.panel_outputs();
  const size_t outputs = weights_.outputs(), share = w.panel_bytes / tiles.count;
  int streams = schedule.streams;
  while (streams > 1 && panels < 8 * streams * backend_->pool.threads())
    streams /= 2;  // too few tasks
  // Several tiles share out the fetch of the next panel, so that memory never idles.
  const size_t ahead = tiles.count == 1 ? schedule.lookahead / streams : w.panel_bytes;

  const int gap = divide_up(panels, streams);
  const Split tasks(gap, std::max<int>(1, kTaskBytes / (streams * w.panel_bytes)));
  backend_->pool.run(tasks.count, [&](int task) {
    for (int first = tasks.start(task), end = tasks.start(task + 1); first < end; ++first) {
      const Streams own{first, divide_up(panels - first, gap), gap};
      for (int t = 0; t < tiles.count; ++t) {
        const size_t row = tiles.start(t);
        Epilogue epilogues[kMaxStreams];
        for (int s = 0, panel = first; s < own.count; ++s, panel += gap) {
          const size_t at = row * outputs + panel * step;
          const int channels = std::min<int>(step, outputs - panel * step);
          epilogues[s] = {weights_.bias(panel),
                          gate_,
                          residual ? residual + at : nullptr,
                          out + at,
                          outputs,
                          channels};
        }
        const Tile tile{activations + row * row_bytes, tiles.size(t), ahead + t * share, share};
        isa.project(w, own, tile, epilogues);
      }
    }
  });
}

mx::array Projection::lookup(const mx::array& ids) const {
  require(gate_ == Activation::none, "a gated projection is no embedding table");
  require(ids.dtype() == mx::int32 && ids.ndim() == 1, "ids must be a vector of int32, got ",
          ids.dtype(), " of shape ", ids.shape());
  const int count = ids.size(), inputs = weights_.panels().inputs;
  auto work = [self = shared_from_this(), count, inputs](const Inputs& in, void* out) {
    const int size = self->weights_.outputs();
    for (int i = 0; i < count; ++i) {
      const int id = static_cast<const int32_t*>(in.data[0])[i];
      require(id >= 0 && id < size, "token id ", id, " is outside the vocabulary of ", size);
      self->weights_.unpack(id, static_cast<float*>(out) + size_t(i) * inputs);
    }
  };
  return launch("Lookup", {count, inputs}, mx::float32, {ids}, work);
}

}  // namespace specdec
