// AVX2 with FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr bool kWideSums = false, kByteWeights = false;

#include "vectors.h"

namespace specdec {
namespace {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Words load_bytes(const void* at) { return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(at))); }
inline Words load_halves(const void* at) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(at))); }
inline Floats load_f16(const void* at) { return _mm256_cvtph_ps(load<__m128i>(at)); }
inline Halves to_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Octets low_bytes(Words x) { return __builtin_convertvector(x, Octets); }

inline Chars load_table(const void* at) {
  return Chars(_mm256_broadcastsi128_si256(load<__m128i>(at)));
}
inline Chars look_up(Chars table, Chars index) {
  return Chars(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

// The sum stays in 16 bits: 8 calls * 2 products * 15 * 127 < 2^15, and so is 2 * 2 * 63 * 127.
inline Words dot_quads(Words sum, Words w, Words x) {
  return Words(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
}
inline Ints quad_total(Words sum) {
  return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}
inline Words dot_pairs(Words sum, Words w, Words x) {
  return sum + Words(_mm256_madd_epi16(__m256i(w), __m256i(x)));
}
inline Shorts byte_sums(Shorts x) {
  return Shorts(_mm256_maddubs_epi16(__m256i(x), _mm256_set1_epi8(1)));
}
inline Shorts high_products(Shorts a, Shorts b) {
  return Shorts(_mm256_mulhi_epu16(__m256i(a), __m256i(b)));
}
inline void keep_in_registers(Words& a, Words& b) { asm volatile("" : "+x"(a), "+x"(b)); }

}  // namespace
}  // namespace specdec

#include "table.h"

const specdec::Isa& specdec::avx2_isa() {
  static constexpr Isa isa = make_isa("avx2");
  return isa;
}
