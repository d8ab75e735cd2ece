// AVX-512 with VNNI.
#ifdef SPECDEC_EMULATE_AVX512
#include "avx512_emulated.h"
#else
#include <immintrin.h>
#endif

constexpr int kLanes = 16;
constexpr int kTileRows = 8;
constexpr bool kWideSums = true, kByteWeights = true;

#include "vectors.h"

namespace specdec {
namespace {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Words load_halves(const void* at) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(at))); }
inline Floats load_f16(const void* at) { return _mm512_cvtph_ps(load<__m256i>(at)); }
inline Halves to_f16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Chars look_up(Chars table, Chars index) {
  return Chars(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

#ifdef SPECDEC_EMULATE_AVX512
inline Words load_bytes(const void* at) { return __builtin_convertvector(load<Octets>(at), Words); }
inline Octets low_bytes(Words x) { return __builtin_convertvector(x, Octets); }
inline Words dot_quads(Words sum, Words w, Words x) {
  return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
inline Words dot_pairs(Words sum, Words w, Words x) {
  return Words(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
#else
inline Words load_bytes(const void* at) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(at))); }
inline Octets low_bytes(Words x) { return Octets(_mm512_cvtepi32_epi8(__m512i(x))); }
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
inline Words byte_sum(Words x) { return dot_quads(Words{}, x, 0x01010101 - Words{}); }
inline void keep_in_registers(Words&, Words&) {}

}  // namespace
}  // namespace specdec

#include "table.h"

const specdec::Isa& specdec::avx512_isa() {
  static constexpr Isa isa = make_isa("avx512");
  return isa;
}
