// Builds an instruction set's table from the shared kernels. The including file defines:
//
//   kLanes, kTileRows
//   kWideSums                   whether dot_quads sums in 32 bits
//   kByteWeights                whether it also takes any unsigned 8-bit w
//   fma(a, b, c)                a * b + c
//   load_bytes                  unsigned bytes widened to a lane each
//   load_halves, load_f16       16-bit values widened to a lane each, as bits or as floats
//   to_f16, low_bytes           each lane narrowed
//   byte_sums(x)                of the two unsigned bytes of each 16 bits
//   high_products(a, b)         the upper halves of unsigned 16-bit products
//   load_table                  16 bytes, repeated in each 128 bits
//   look_up(table, index)       by the low 4 bits of each byte, within each 128 bits; index >= 0
//   dot_quads(sum, w, x)        adds four products a lane, of w up to 63 and signed 8-bit x. A sum
//                               may have a form of its own, good for 2 calls, or 8 with w up to 15
//   quad_total(sum)             that sum as 32-bit integers
//   dot_pairs(sum, w, x)        adds two products a lane, of signed 16-bit w and x
//   keep_in_registers(a, b)     stops the compiler from reordering a chain of integer sums, and
//                               from gathering the prefetches between them into a burst
#pragma once

#include "attention.h"
#include "codecs/affine.h"
#include "codecs/bun.h"
#include "codecs/int8.h"
#include "codecs/palette.h"
#include "codecs/trellis.h"
#include "delta.h"
#include "generic.h"
#include "grid_search.h"
#include "matmul.h"
#include "projection.h"

namespace specdec {
namespace {

constexpr Codec kCodecs[] = {
    Affine<2>::kCodec,
    Affine<3>::kCodec,
    Affine<4>::kCodec,
    Affine<5>::kCodec,
    Affine<6>::kCodec,
    Affine<8>::kCodec,
    Int8::kCodec,
    Palette<4>::kCodec,
    Palette<6>::kCodec,
    Trellis<2>::kCodec,
    Trellis<3>::kCodec,
    Trellis<4>::kCodec,
    Bun<2>::kCodec,
    Bun<3>::kCodec,
    Bun<4>::kCodec,
    TransposedBun<2>::kCodec,
    TransposedBun<3>::kCodec,
    TransposedBun<4>::kCodec,
};

constexpr Isa make_isa(const char* name) {
  return {name,
          kLanes,
          kTileRows,
          kByteWeights,
          kCodecs,
          rms_norm,
          gate,
          soft_cap,
          quantize,
          project,
          project_staged,
          unpack,
          search_grids,
          store_kv,
          move_kv,
          attend,
          delta_step,
          all_within,
          argmax,
          exp_shifted,
          elementwise,
          centre,
          scan_step,
          matmul_block_bytes,
          pack_strip,
          multiply_panels,
          multiply_add};
}

}  // namespace
}  // namespace specdec
