// Vector types of kLanes lanes. The including file defines kLanes.
//
// The headers of this folder are compiled once for each instruction set. They keep everything in
// an unnamed namespace, or the linker could hand one set's code to another.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "isa.h"

namespace specdec {
namespace {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));  // two in each lane
using Octets = uint8_t __attribute__((vector_size(kLanes)));
using Chars = int8_t __attribute__((vector_size(4 * kLanes)));

constexpr int kPanel = 2 * kLanes;

template <typename V>
inline V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
inline void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats splat(float x) { return x - Floats{}; }
inline Words splat_word(const void* from) { return load<uint32_t>(from) - Words{}; }
inline int smaller(int a, int b) { return a < b ? a : b; }
inline int larger(int a, int b) { return a > b ? a : b; }

// Element i is element `from(i)` of a and b side by side. `from` is a lambda that captures nothing.
template <typename V, typename From>
inline V shuffle(V a, V b, From) {
  const auto pick = [&]<int... I>(std::integer_sequence<int, I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, From{}(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){From{}(I)...});
#endif
  };
  return pick(std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

// The first `count` lanes, for the ends of odd sizes.
inline Floats load_some(const float* from, int count, float rest = 0) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value = splat(rest);
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

inline void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

// Fetches so many bytes into L1, or into L2.
template <int Level = 1>
[[gnu::always_inline]] inline void prefetch(const void* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(static_cast<const uint8_t*>(from) + at, 0, 4 - Level);
  }
}

// Calls body.operator()<N>() with N == n, to turn a row count into a constant.
template <int Most, typename Body>
inline void with_constant(int n, Body&& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body.template operator()<Most>();
}

}  // namespace
}  // namespace specdec
