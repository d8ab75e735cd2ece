// Any CPU: 128-bit vectors in the compiler's own terms, which become SSE2 or NEON.
constexpr int kLanes = 4;
constexpr int kTileRows = 4;
constexpr bool kWideSums = false, kByteWeights = false;

#include "vectors.h"

namespace specdec {
namespace {

using Signed = int16_t __attribute__((vector_size(4 * kLanes)));

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Words load_bytes(const void* at) { return __builtin_convertvector(load<Octets>(at), Words); }
inline Words load_halves(const void* at) {
  return __builtin_convertvector(load<Halves>(at), Words);
}

// float16's bits, moved to float32's places, read 2^112 too small; denormals included.
// The highest exponent, which infinity has too, gives NaN.
inline Floats load_f16(const void* at) {
  constexpr uint32_t kExponent = 0x0f800000;
  const Words moved = Words(Ints(load_halves(at) << 16) >> 3) & 0x8fffe000;
  return Floats(Ints(Floats(moved) * 0x1p112f) | ((moved & kExponent) == kExponent));
}
inline Halves to_f16(Floats x) {
  const Words sign = Words(x) >> 16 & 0x8000, size = Words(x * 0x1p-112f) & 0x7fffffff;
  const Words rounded = (size + 0xfff + (size >> 13 & 1)) >> 13;  // ties to even
  return __builtin_convertvector(sign | (rounded & 0x7fff), Halves);
}
inline Octets low_bytes(Words x) { return __builtin_convertvector(x, Octets); }

inline Shorts byte_sums(Shorts x) { return (x & 0xff) + (x >> 8); }
inline Shorts high_products(Shorts a, Shorts b) {
  for (int i = 0; i < 2 * kLanes; ++i) a[i] = uint32_t(a[i]) * b[i] >> 16;
  return a;
}
inline Chars load_table(const void* at) { return load<Chars>(at); }
[[gnu::noinline]] Chars look_up(Chars table, Chars index) {
  Chars found;
  for (int i = 0; i < 16; ++i) found[i] = table[index[i] & 15];
  return found;
}

inline Ints low_shorts(Words x) { return Ints(x << 16) >> 16; }
inline Ints high_shorts(Words x) { return Ints(x) >> 16; }

// The sum stays in 16 bits: 8 calls * 2 products * 15 * 127 < 2^15, and so is 2 * 2 * 63 * 127.
inline Words dot_quads(Words sum, Words w, Words x) {
  const Signed even = (Signed(w) & 0xff) * (Signed(Shorts(x) << 8) >> 8);
  const Signed odd = (Signed(w) >> 8) * (Signed(x) >> 8);
  return Words(Signed(sum) + even + odd);
}
inline Ints quad_total(Words sum) { return low_shorts(sum) + high_shorts(sum); }
inline Words dot_pairs(Words sum, Words w, Words x) {
  return sum + Words(low_shorts(w) * low_shorts(x) + high_shorts(w) * high_shorts(x));
}
inline void keep_in_registers(Words&, Words&) {}

}  // namespace
}  // namespace specdec

#include "table.h"

const specdec::Isa& specdec::portable_isa() {
  static constexpr Isa isa = make_isa("portable");
  return isa;
}
