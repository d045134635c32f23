// One vector type for every level. Kernels are written against it once; intrinsics are only here and in
// codes.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__SANITIZE_ADDRESS__)  // With its checks in every unrolled copy, a file takes many minutes to
                                   // build.
#define LAMINA_INLINED
#else
#define LAMINA_INLINED __attribute__((always_inline))
#endif
#define LAMINA_INLINE inline LAMINA_INLINED

namespace lamina::LAMINA_LEVEL {

#if defined(__AVX512F__) || defined(LAMINA_WIDE_PORTABLE)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = std::int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedPairs = std::uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
using Quad = float __attribute__((vector_size(16)));

template <class V = Vec>
LAMINA_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
LAMINA_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// The first `count` lanes, or all of them; the rest are zero, and their memory is not touched.
template <class V = Vec>
LAMINA_INLINE V load(const void* from, std::int64_t count) {
  if (count >= kLanes) return load<V>(from);
  V v{};
  std::memcpy(&v, from, count * (sizeof v / kLanes));
  return v;
}

template <class V>
LAMINA_INLINE void store(void* to, V v, std::int64_t count) {
  if (count >= kLanes) return store(to, v);
  const V copy = v;  // Taking v's own address would keep it out of a register on the usual path.
  std::memcpy(to, &copy, count * (sizeof v / kLanes));
}

LAMINA_INLINE Vec splat(float x) { return x - Vec{}; }

// Where either is NaN, these give b.
LAMINA_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
LAMINA_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
LAMINA_INLINE Vec clamp(Vec x, float limit) { return min(splat(limit), max(splat(-limit), x)); }
LAMINA_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

LAMINA_INLINE Ints lane_indices() {
  Ints indices;
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

template <class Combine>
LAMINA_INLINE Quad fold_to_quad(Vec v, Combine combine) {
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] = combine(quads[0], quads[i]);
  return quads[0];
}

LAMINA_INLINE float sum(Vec v) {
  const Quad q = fold_to_quad(v, [](Quad a, Quad b) { return a + b; });
  return (q[0] + q[2]) + (q[1] + q[3]);
}

LAMINA_INLINE float largest(Vec v) {
  const Quad q = fold_to_quad(v, [](Quad a, Quad b) { return a > b ? a : b; });
  const float even = q[0] > q[2] ? q[0] : q[2], odd = q[1] > q[3] ? q[1] : q[3];
  return even > odd ? even : odd;
}

// {sum(a), sum(b), sum(c), sum(d)}, for little more than the price of one.
LAMINA_INLINE Quad sums(Vec a, Vec b, Vec c, Vec d) {
#if defined(__AVX512F__)
  const auto pairs = [](Vec x, Vec y) -> Vec {
    return _mm512_shuffle_ps(x, y, 0x88) + _mm512_shuffle_ps(x, y, 0xdd);
  };
#elif defined(__AVX2__)
  const auto pairs = [](Vec x, Vec y) -> Vec {
    return _mm256_shuffle_ps(x, y, 0x88) + _mm256_shuffle_ps(x, y, 0xdd);
  };
#else
  const auto pairs = [](Vec x, Vec y) {
    Vec result;
    for (int i = 0; i < kLanes; i += 4) {
      result[i] = x[i] + x[i + 1], result[i + 1] = x[i + 2] + x[i + 3];
      result[i + 2] = y[i] + y[i + 1], result[i + 3] = y[i + 2] + y[i + 3];
    }
    return result;
  };
#endif
  return fold_to_quad(pairs(pairs(a, b), pairs(c, d)), [](Quad x, Quad y) { return x + y; });
}

LAMINA_INLINE Vec sqrt(Vec v) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = __builtin_sqrtf(v[lane]);
  return v;
#endif
}

// Calls body(0), body(1)... with each index a compile-time constant, so that arrays of vectors stay in
// registers.
template <int Count, int First = 0, class Body>
LAMINA_INLINE void unrolled(Body body) {
  if constexpr (First < Count) {
    body(std::integral_constant<int, First>{});
    unrolled<Count, First + 1>(body);
  }
}

// Calls body(count) with count, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
LAMINA_INLINE void with_constant(std::int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace lamina::LAMINA_LEVEL
