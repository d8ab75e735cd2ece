// AVX-512 on an AVX2 CPU, for tests: SIMDe, and three conversions that older versions of it lack.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstring>

namespace {

// Applies a 256-bit conversion to each half of x.
template <typename To, typename Half, typename From, typename Convert>
To by_halves(From x, Convert convert) {
  Half halves[2];
  std::memcpy(halves, &x, sizeof x);
  const decltype(convert(halves[0])) converted[] = {convert(halves[0]), convert(halves[1])};
  To result;
  std::memcpy(&result, converted, sizeof result);
  return result;
}

}  // namespace

#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepu16_epi32(x) \
  by_halves<__m512i, __m128i>(x, [](auto half) { return _mm256_cvtepu16_epi32(half); })
#define _mm512_cvtph_ps(x) \
  by_halves<__m512, __m128i>(x, [](auto half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtps_ph(x, rounding) \
  by_halves<__m256i, __m256>(x, [](__m256 half) { return _mm256_cvtps_ph(half, rounding); })
