// What the two kinds of AVX-512 share.
#pragma once

#ifdef SPECDEC_EMULATE_AVX512
#include "avx512_emulated.h"
#else
#include <immintrin.h>
#endif

constexpr int kLanes = 16;
constexpr int kTileRows = 8;

#include "vectors.h"

namespace specdec {
namespace {

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Words load_halves(const void* at) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(at))); }
inline Floats load_f16(const void* at) { return _mm512_cvtph_ps(load<__m256i>(at)); }
inline Halves to_f16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Shorts byte_sums(Shorts x) {
  return Shorts(_mm512_maddubs_epi16(__m512i(x), _mm512_set1_epi8(1)));
}
inline Chars load_table(const void* at) { return Chars(_mm512_broadcast_i32x4(load<__m128i>(at))); }
inline Chars look_up(Chars table, Chars index) {
  return Chars(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

#ifdef SPECDEC_EMULATE_AVX512
inline Words load_bytes(const void* at) { return __builtin_convertvector(load<Octets>(at), Words); }
inline Octets low_bytes(Words x) { return __builtin_convertvector(x, Octets); }
inline Shorts high_products(Shorts a, Shorts b) {
  const Words even = (Words(a) & 0xffff) * (Words(b) & 0xffff),
              odd = (Words(a) >> 16) * (Words(b) >> 16);
  return Shorts(even >> 16 | (odd & 0xffff0000));
}
inline void keep_in_registers(Words&, Words&) {}
#else
inline Shorts high_products(Shorts a, Shorts b) {
  return Shorts(_mm512_mulhi_epu16(__m512i(a), __m512i(b)));
}
inline Words load_bytes(const void* at) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(at))); }
inline Octets low_bytes(Words x) { return Octets(_mm512_cvtepi32_epi8(__m512i(x))); }
inline void keep_in_registers(Words& a, Words& b) { asm volatile("" : "+v"(a), "+v"(b)); }
#endif

}  // namespace
}  // namespace specdec
