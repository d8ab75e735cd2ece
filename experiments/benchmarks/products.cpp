// The floor for a pass at 4 bits: its matrix products alone, in the kernels' layout. There are no
// norms, attention, outputs or barriers, and every matrix has 2,048 inputs.
#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#ifdef __AVX512VNNI__
constexpr int kLanes = 16, kTileRows = 8, kRun = 16;  // a running sum holds kRun steps
#else
constexpr int kLanes = 8, kTileRows = 6, kRun = 8;
#endif
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));

#ifdef __AVX512VNNI__
inline void dot(Ints& sum, Ints w, Ints x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}
inline Ints total(Ints sum) { return sum; }
#else
inline void dot(Ints& sum, Ints w, Ints x) {
  sum = Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
  asm volatile("" : "+x"(sum));  // or the compiler reorders the sums, and spills them
}
inline Ints total(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }
#endif

// 64 inputs of two vectors of channels. A scale and a bias are the halves of a word.
struct Weights {
  Ints ranges[2], words[8][2];
};
struct Activations {
  int32_t codes[16];
  float scale, sum;
};
constexpr int kBlocks = 32, kMostStreams = 4;

template <int Rows>
inline void add_block(const Weights& w, const Activations* x, size_t ahead, Floats (*sums)[2]) {
  auto fetch = [&](const Ints* pair) {
    for (size_t at = 0; at < 2 * sizeof(Ints); at += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(pair) + ahead + at);
    }
  };
  fetch(w.ranges);
  Ints totals[2 * Rows] = {};
#pragma GCC unroll 2
  for (int first = 0; first < 16; first += kRun) {
    Ints dots[2 * Rows] = {};
#pragma GCC unroll 16
    for (int step = first; step < first + kRun; ++step) {
      const Ints* words = w.words[step / 2];
      if (step % 2 == 0) fetch(words);
      const Ints left = words[0] >> step % 2 * 4 & 0x0f0f0f0f;
      const Ints right = words[1] >> step % 2 * 4 & 0x0f0f0f0f;
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        dot(dots[2 * row], left, x[row].codes[step] - Ints{});
        dot(dots[2 * row + 1], right, x[row].codes[step] - Ints{});
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * Rows; ++i) totals[i] += total(dots[i]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < 2 * Rows; ++i) {
    // The mask keeps random bits finite and normal.
    const Ints range = (w.ranges[i % 2] & 0x007f007f) | 0x3c003c00;
    Floats& sum = sums[i / 2][i % 2];
    sum += Floats(range << 16) * x[i / 2].sum;
    sum += __builtin_convertvector(totals[i], Floats) * (Floats(range) * x[i / 2].scale);
  }
}

template <int Rows>
[[gnu::noinline]] void add_panels(const Weights* w, int streams, size_t gap, size_t ahead,
                                  const Activations* x) {
  Floats sums[kMostStreams][Rows][2];
  for (int i = 0; i < 2 * Rows * streams; ++i) sums[i / 2 / Rows][i / 2 % Rows][i % 2] = Floats{};
  for (int block = 0; block < kBlocks; ++block, x += Rows) {
#pragma GCC unroll 1
    for (int s = 0; s < streams; ++s) {
      asm volatile("" : "+r"(x));  // or the compiler spreads x out ahead of the loop, in memory
      add_block<Rows>(w[s * gap + block], x, ahead, sums[s]);
    }
  }
  asm volatile("" : : "r"(sums) : "memory");  // as if they were used
}

template <int Rows = kTileRows>
void add_tile(int rows, auto... arguments) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return add_tile<Rows - 1>(rows, arguments...);
  }
  add_panels<Rows>(arguments...);
}

// Multiplies `rows` rows by `bytes` of weights, as `streams` stretches side by side.
extern "C" void multiply_all(const char* data, size_t bytes, int rows, int streams, size_t ahead) {
  Activations x[kBlocks * kTileRows];
  uint32_t random = 1;
  for (Activations& block : x) {
    for (int32_t& codes : block.codes) codes = random = 1664525 * random + 1013904223;
    block.scale = block.sum = 1;
  }
  const auto* w = reinterpret_cast<const Weights*>((uintptr_t(data) + 63) & ~uintptr_t(63));
  const size_t gap = (bytes - 64) / sizeof(Weights) / kBlocks / streams * kBlocks;
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  for (const Weights* end = w + gap; w < end; w += kBlocks) {
    for (int tile = 0; tile < tiles; ++tile) {
      add_tile((rows + tile) / tiles, w, streams, gap, ahead, x);
    }
  }
}
