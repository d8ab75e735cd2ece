#include "projection.h"

#include <cstring>

namespace specdec {
namespace {

constexpr size_t kLeastTaskBytes = 16 << 10, kMostTaskBytes = 512 << 10;  // of weights

std::string shape_name(const Packed& weights) {
  const Panels& w = weights.panels();
  std::ostringstream name;
  name << weights.outputs() << "x" << w.inputs << " " << (w.codec ? w.codec->mode : "float")
       << (w.codec ? w.codec->bits : 8 * bytes_of(w.format)) << (w.byte_activations ? "a8" : "");
  return name.str();
}

}  // namespace

// One band of rows through all the weights.
class Projection::Product {
 public:
  Product(const Projection& of, const Schedule& schedule, int rows, const float* residual,
          float* out)
      : of_(of),
        isa_(of.backend_->isa),
        pool_(of.backend_->pool),
        w_(of.weights_.panels()),
        schedule_(schedule),
        tiles_(rows, std::min(schedule.tile_rows, isa_.tile_rows)),
        panels_(of.weights_.panel_count()),
        row_bytes_(activation_bytes(w_)),
        activations_(scratch<struct Activations, uint8_t>(rows * row_bytes_)),
        residual_(residual),
        out_(out) {}

  void run(const float* x) const {
    pool_.run(tiles_.count, [&](int tile) { prepare(x, tile); });
    const bool staged = w_.codec && !w_.byte_activations && (schedule_.staged || !w_.codec->fused);
    staged ? run_staged() : run_by_tile();
  }

 private:
  void prepare(const float* x, int t) const {
    uint8_t* tile = activations_ + tiles_.start(t) * row_bytes_;
    for (int i = 0; i < tiles_.size(t); ++i) {
      const float* row = x + size_t(tiles_.start(t) + i) * w_.inputs;
      if (!of_.gain_.empty()) {
        float* normed = scratch<struct Normed>(w_.inputs);
        isa_.rms_norm(row, of_.gain_.data(), of_.eps_, w_.inputs, normed);
        row = normed;
      }
      if (w_.codec) {
        isa_.quantize(w_, row, i, tiles_.size(t), tile);
      } else {
        std::memcpy(tile + i * row_bytes_, row, row_bytes_);
      }
    }
  }

  Epilogue epilogue(size_t first_row) const {
    const size_t outputs = of_.outputs(), at = first_row * outputs;
    return {of_.weights_.bias(), of_.gate_, residual_ ? residual_ + at : nullptr, out_ + at,
            outputs};
  }

  // Calls work(first, end) for ranges that cover `count` things.
  void share_out(int count, size_t bytes_each, const Pool::RangeTask& work) const {
    auto things_in = [&](size_t bytes) { return std::max<int>(1, bytes / bytes_each); };
    pool_.run_ranges(count, things_in(kLeastTaskBytes), things_in(kMostTaskBytes), work);
  }

  Tile tile(int t) const {
    return {activations_ + tiles_.start(t) * row_bytes_, tiles_.size(t), 0, 0, 0};
  }

  void run_staged() const {
    Tile tiles[kMostBandRows];
    for (int t = 0; t < tiles_.count; ++t) tiles[t] = tile(t);
    const Band band{tiles, tiles_.count, size_t(schedule_.lookahead)};
    share_out(panels_, w_.panel_bytes, [&](int first, int end) {
      for (int panel = first; panel < end; ++panel) {
        isa_.project_staged(w_, panel, band, epilogue(0));
      }
    });
  }

  // The schedule's, or fewer if the threads' shares of a small matrix would be uneven.
  int even_streams() const {
    for (int streams = schedule_.streams; streams > 1; --streams) {
      const int at_once = streams * pool_.threads(), turns = divide_up(panels_, at_once);
      if (turns >= 4 && 16 * turns * at_once <= 17 * panels_) return streams;
    }
    return 1;
  }

  void run_by_tile() const {
    const int streams = even_streams();
    const int gap = divide_up(panels_, streams);
    const int full = panels_ - (streams - 1) * gap;  // the last stream's length
    share_out(gap, streams * w_.panel_bytes, [&](int first, int end) {
      const int middle = std::clamp(full, first, end);
      if (first < middle) run_streams({first, streams, gap, middle - first});
      if (middle < end) run_streams({middle, streams - 1, gap, end - middle});
    });
  }

  void run_streams(const Streams& streams) const {
    if (tiles_.count == 1) {
      Tile lone = tile(0);
      lone.lookahead = schedule_.lookahead / streams.count;
      return isa_.project(w_, streams, lone, epilogue(0));
    }
    // Several tiles share out the fetch of the next panel, so that memory never idles.
    const size_t share = w_.panel_bytes / tiles_.count;
    for (int first = streams.first; first < streams.first + streams.length; ++first) {
      for (int t = 0; t < tiles_.count; ++t) {
        Tile one = tile(t);
        one.share_offset = w_.panel_bytes + t * share;
        one.share_bytes = share;
        isa_.project(w_, {first, streams.count, streams.gap}, one, epilogue(tiles_.start(t)));
      }
    }
  }

  const Projection& of_;
  const Isa& isa_;
  Pool& pool_;
  const Panels& w_;
  const Schedule& schedule_;
  const Split tiles_;
  const int panels_;
  const size_t row_bytes_;
  uint8_t* const activations_;
  const float* const residual_;
  float* const out_;
};

Projection::Projection(std::shared_ptr<Backend> backend, std::vector<Matrix> parts,
                       const std::optional<mx::array>& gain, float eps, Activation gate)
    : backend_(std::move(backend)),
      weights_(*backend_, std::move(parts), gate != Activation::none),
      gain_(to_floats("a norm's gain", gain, weights_.panels().inputs)),
      eps_(eps),
      gate_(gate),
      shape_(backend_->shapes[shape_name(weights_)]) {}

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

void Projection::enrol() const {
  std::erase_if(shape_.members, [](const auto& member) { return member.expired(); });
  shape_.members.push_back(weak_from_this());
}

void Projection::run(const float* x, int rows, const float* residual, float* out) const {
  const Split bands(rows, kMostBandRows);
  for (int band = 0; band < bands.count; ++band) {
    const size_t first = bands.start(band);
    Product(*this, shape_.schedules[band_of(rows)], bands.size(band),
            residual ? residual + first * outputs() : nullptr, out + first * outputs())
        .run(x + first * inputs());
  }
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
      self->backend_->isa.unpack(self->weights_.panels(), id,
                                 static_cast<float*>(out) + size_t(i) * inputs);
    }
  };
  return launch("Lookup", {count, inputs}, mx::float32, {ids}, work);
}

}  // namespace specdec
