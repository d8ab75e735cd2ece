// Builds an instruction set's table from the shared kernels. The including file defines:
//
//   kLanes, kTileRows
//   kWideSums                   whether dot_quads sums in 32 bits, and so can take 8-bit w
//   fma(a, b, c)                a * b + c
//   load_halves, load_f16       16-bit values widened to a lane each, as bits or as floats
//   to_f16, low_bytes           each lane narrowed
//   dot_quads(sum, w, x)        adds four products a lane, of 4-bit w and signed 8-bit x; may keep
//                               its sum in a form of its own, for up to 8 calls
//   quad_total(sum)             that sum as 32-bit integers
//   dot_pairs(sum, w, x)        adds two products a lane, of 8-bit w and signed 16-bit x
//   keep_in_registers(a, b)     stops the compiler from reordering a chain of integer sums
#pragma once

#include "attention.h"
#include "delta.h"
#include "matmul.h"
#include "projection.h"

namespace specdec {
namespace {

constexpr Isa make_isa(const char* name) {
  return {name,       kLanes,          kTileRows,   rms_norm,    gate,
          soft_cap,   quantize,        project,     store_kv,    move_kv,
          attend,     delta_step,      argmax,      exp_shifted, matmul_block_bytes,
          pack_strip, multiply_panels, multiply_add};
}

}  // namespace
}  // namespace specdec
