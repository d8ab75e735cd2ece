// What the tuner needs: the shapes that are loaded, a clock on them, and their schedules.
#pragma once

#include <chrono>

#include "projection.h"

namespace specdec {

inline std::vector<std::string> loaded_shapes(Backend& backend) {
  std::vector<std::string> names;
  for (auto& [name, shape] : backend.shapes) {
    std::erase_if(shape.members, [](const auto& member) { return member.expired(); });
    if (!shape.members.empty()) names.push_back(name);
  }
  return names;
}

inline void set_schedule(Backend& backend, const std::string& shape, int rows, Schedule s) {
  require(s.tile_rows >= 1 && s.streams >= 1 && s.streams <= kMaxStreams && s.lookahead >= 0 &&
              s.lookahead <= 1 << 20,
          "a schedule needs a tile, 1 to 4 streams, and a lookahead of up to 1 MB");
  mx::synchronize();  // no kernel may be reading it
  backend.shapes[shape].schedules[band_of(rows)] = s;
}

// The seconds that `rows` rows take through the shape's projections, one after another as in a
// pass. It stops after `most_bytes` of weights, and the next call goes on from there: weights that
// were just read would come from a cache, and favour schedules that are slow from memory.
inline double time_shape(Backend& backend, const std::string& name, int rows, size_t most_bytes) {
  require(rows >= 1 && rows <= 4096, "cannot time ", rows, " rows");
  mx::synchronize();
  std::chrono::duration<double> seconds{};
  std::vector<float> x, out;
  Shape& shape = backend.shapes[name];
  for (size_t i = 0, bytes = 0; i < shape.members.size() && bytes < most_bytes; ++i) {
    const auto projection = shape.members[shape.timed++ % shape.members.size()].lock();
    if (!projection) continue;
    x.resize(size_t(rows) * projection->inputs(), 1.0f);
    out.resize(size_t(rows) * projection->outputs());
    const auto started = std::chrono::steady_clock::now();
    projection->run(x.data(), rows, nullptr, out.data());
    seconds += std::chrono::steady_clock::now() - started;
    bytes += projection->nbytes();
  }
  return seconds.count();
}

}  // namespace specdec
