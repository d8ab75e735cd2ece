// Arm's NEON with the dot product instructions of Armv8.2.
#include <arm_neon.h>

constexpr int kLanes = 4;
constexpr int kTileRows = 8;
constexpr bool kWideSums = true;
constexpr bool kByteWeights = false;  // both sides of a dot product are signed

#include "vectors.h"

namespace specdec {
namespace {

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Words load_bytes(const void* at) {
  return vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(vdup_n_u32(load<uint32_t>(at))))));
}
inline Words load_halves(const void* at) { return vmovl_u16(load<uint16x4_t>(at)); }
inline Floats load_f16(const void* at) { return vcvt_f32_f16(load<float16x4_t>(at)); }
inline Halves to_f16(Floats x) { return Halves(vcvt_f16_f32(x)); }
inline Octets low_bytes(Words x) { return __builtin_convertvector(x, Octets); }
inline Shorts byte_sums(Shorts x) { return vpaddlq_u8(uint8x16_t(x)); }
inline Shorts high_products(Shorts a, Shorts b) {
  return vuzp2q_u16(Shorts(vmull_u16(vget_low_u16(a), vget_low_u16(b))),
                    Shorts(vmull_high_u16(a, b)));
}
inline Chars load_table(const void* at) { return load<Chars>(at); }
inline Chars look_up(Chars table, Chars index) { return vqtbl1q_s8(table, uint8x16_t(index & 15)); }

inline Words dot_quads(Words sum, Words w, Words x) {
  return Words(vdotq_s32(Ints(sum), int8x16_t(w), int8x16_t(x)));
}
inline Ints quad_total(Words sum) { return Ints(sum); }
// Every lane of x holds the same pair. The split of w is the same for all the rows of a tile.
inline Words dot_pairs(Words sum, Words w, Words x) {
  const Ints low = vmlal_laneq_s16(Ints(sum), vmovn_s32(Ints(w)), int16x8_t(x), 0);
  return Words(vmlal_laneq_s16(low, vshrn_n_s32(Ints(w), 16), int16x8_t(x), 1));
}
inline void keep_in_registers(Words& a, Words& b) { asm volatile("" : "+w"(a), "+w"(b)); }

}  // namespace
}  // namespace specdec

#include "table.h"

const specdec::Isa& specdec::neon_isa() {
  static constexpr Isa isa = make_isa("neon");
  return isa;
}
