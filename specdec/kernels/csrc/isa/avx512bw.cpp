// AVX-512 without VNNI, as on Skylake: AVX2's arithmetic on twice the lanes and registers.
#include "avx512.h"

constexpr bool kWideSums = false, kByteWeights = false;

namespace specdec {
namespace {

// The sum stays in 16 bits, as in avx2.cpp.
inline Words dot_quads(Words sum, Words w, Words x) {
  return Words(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(w), __m512i(x))));
}
inline Ints quad_total(Words sum) {
  return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
}
inline Words dot_pairs(Words sum, Words w, Words x) {
  return sum + Words(_mm512_madd_epi16(__m512i(w), __m512i(x)));
}

}  // namespace
}  // namespace specdec

#include "table.h"

const specdec::Isa& specdec::avx512bw_isa() {
  static constexpr Isa isa = make_isa("avx512bw");
  return isa;
}
