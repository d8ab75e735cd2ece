// AVX-512 with VNNI.
#include "avx512.h"

constexpr bool kWideSums = true, kByteWeights = true;

namespace specdec {
namespace {

#ifdef SPECDEC_EMULATE_AVX512
inline Words dot_quads(Words sum, Words w, Words x) {
  return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
inline Words dot_pairs(Words sum, Words w, Words x) {
  return Words(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
#else
// Given the intrinsics, GCC 12 copies the sums between registers, on the ports that multiply.
inline Words dot_quads(Words sum, Words w, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}
inline Words dot_pairs(Words sum, Words w, Words x) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
}
#endif
inline Ints quad_total(Words sum) { return Ints(sum); }

}  // namespace
}  // namespace specdec

#include "table.h"

const specdec::Isa& specdec::avx512_isa() {
  static constexpr Isa isa = make_isa("avx512");
  return isa;
}
