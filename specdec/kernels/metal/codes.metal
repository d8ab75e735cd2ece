// What the products of coded weights share. It goes before each one's source.

// The 32 bits from bit `at` on, of the circle of `words` words that starts at `first`.
template <typename Codes>
inline uint bits_at(Codes codes, ulong first, uint words, uint at) {
  const ulong low = codes[first + at / 32], high = codes[first + (at / 32 + 1) % words];
  return uint((high << 32 | low) >> (at % 32));
}

// The trellis code: the sum of the bytes of a hash of the 12-bit state, centred on 0.
inline float trellis_level(uint stream) {
  const uint hash = 34038481u * (stream & 4095u) + 76625530u;
  return float((hash & 255u) + (hash >> 8 & 255u) + (hash >> 16 & 255u) + (hash >> 24)) - 510;
}
