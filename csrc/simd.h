// The vector types, at each ISA's width. Kernels are written against them once, with GCC's vector extensions;
// intrinsics appear only here, in convert.h and in dot_int8.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(LAMINA_WIDE_PORTABLE)
#include <arm_neon.h>
#define LAMINA_NEON
#endif

// With AddressSanitizer's checks in every unrolled copy, a file would take many minutes to build.
#if defined(__SANITIZE_ADDRESS__)
#define LAMINA_ALWAYS_INLINE
#else
#define LAMINA_ALWAYS_INLINE __attribute__((always_inline))
#endif
#define LAMINA_INLINE inline LAMINA_ALWAYS_INLINE

namespace lamina::LAMINA_ISA {

// Floats in a vector, and the number of vector registers.
#if defined(__AVX512F__) || defined(LAMINA_WIDE_PORTABLE)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

// Every Vec type has kLanes lanes. A lane of an x2 type is two 16-bit integers, and of an x4 type four bytes.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using VecI32 = std::int32_t __attribute__((vector_size(4 * kLanes)));
using VecU32 = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using VecI16x2 = std::int16_t __attribute__((vector_size(4 * kLanes)));
using VecU16x2 = std::uint16_t __attribute__((vector_size(4 * kLanes)));
using VecU16 = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using VecI8 = std::int8_t __attribute__((vector_size(kLanes)));
using VecI8x4 = std::int8_t __attribute__((vector_size(4 * kLanes)));
using VecU8x4 = std::uint8_t __attribute__((vector_size(4 * kLanes)));
using Float4 = float __attribute__((vector_size(16)));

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

// a * b + c, for where two kernels must round alike: the compiler would fuse it in some places and not in
// others.
LAMINA_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(LAMINA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Where either is NaN these give b, as x86's instructions do, so each compiles to one.
LAMINA_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
LAMINA_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
LAMINA_INLINE Vec clamp(Vec x, float limit) { return min(splat(limit), max(splat(-limit), x)); }
LAMINA_INLINE Vec abs(Vec x) { return (Vec)((VecU32)x & 0x7fffffff); }

LAMINA_INLINE VecI32 lane_indices() {
  VecI32 indices;
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

template <class Combine>
LAMINA_INLINE Float4 fold_to_float4(Vec v, Combine combine) {
  Float4 quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] = combine(quads[0], quads[i]);
  return quads[0];
}

LAMINA_INLINE float reduce_sum(Vec v) {
  const Float4 q = fold_to_float4(v, [](Float4 a, Float4 b) { return a + b; });
  return (q[0] + q[2]) + (q[1] + q[3]);
}

LAMINA_INLINE float reduce_max(Vec v) {
  const Float4 q = fold_to_float4(v, [](Float4 a, Float4 b) { return a > b ? a : b; });
  const float even = q[0] > q[2] ? q[0] : q[2];
  const float odd = q[1] > q[3] ? q[1] : q[3];
  return even > odd ? even : odd;
}

// The sums of four vectors. They share the shuffles, so this costs little more than one reduce_sum.
LAMINA_INLINE Float4 reduce_sum4(Vec a, Vec b, Vec c, Vec d) {
#if defined(__AVX512F__)
  const auto add_adjacent = [](Vec x, Vec y) -> Vec {
    return _mm512_shuffle_ps(x, y, 0x88) + _mm512_shuffle_ps(x, y, 0xdd);
  };
#elif defined(__AVX2__)
  const auto add_adjacent = [](Vec x, Vec y) -> Vec {
    return _mm256_shuffle_ps(x, y, 0x88) + _mm256_shuffle_ps(x, y, 0xdd);
  };
#else
  const auto add_adjacent = [](Vec x, Vec y) {
    Vec result;
    for (int i = 0; i < kLanes; i += 4) {
      result[i] = x[i] + x[i + 1];
      result[i + 1] = x[i + 2] + x[i + 3];
      result[i + 2] = y[i] + y[i + 1];
      result[i + 3] = y[i + 2] + y[i + 3];
    }
    return result;
  };
#endif
  return fold_to_float4(add_adjacent(add_adjacent(a, b), add_adjacent(c, d)),
                        [](Float4 x, Float4 y) { return x + y; });
}

// Each four lanes go from the order 0 1 2 3 to 0 2 1 3.
LAMINA_INLINE Vec swap_middle_lanes(Vec v) {
#if defined(__AVX512F__)
  return _mm512_permute_ps(v, 0xd8);
#elif defined(__AVX2__)
  return _mm256_permute_ps(v, 0xd8);
#else
  Vec swapped = v;
  for (int i = 0; i < kLanes; i += 4) {
    swapped[i + 1] = v[i + 2];
    swapped[i + 2] = v[i + 1];
  }
  return swapped;
#endif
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

// Calls body(count) with count, from 1 to Max, as a compile-time constant.
template <int Max, class Body>
LAMINA_INLINE void with_constant(std::int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

}  // namespace lamina::LAMINA_ISA
