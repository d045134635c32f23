// Vectors to and from the 16-, 8- and 4-bit formats, and products of 16-bit integers.
#pragma once

#include "simd.h"

namespace lamina::LAMINA_LEVEL {

LAMINA_INLINE Bits zero_extend(Halves h) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

LAMINA_INLINE Vec from_bfloat16(Halves h) { return (Vec)(zero_extend(h) << 16); }

// To nearest, ties to even.
LAMINA_INLINE Halves to_bfloat16(Vec v) {
  const Bits bits = (Bits)v, rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0, Halves);
}

LAMINA_INLINE Vec from_float16(Halves h) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)h);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#else
  const Bits bits = zero_extend(h);
  const Ints magnitude = (Ints)(bits & 0x7fff);
  const Vec normal =
      (Vec)((magnitude << 13) + (magnitude >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23)));
  const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-24f;
  return (Vec)((Bits)(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

// To nearest, ties to even; what is too large saturates instead of becoming infinite.
LAMINA_INLINE Halves to_float16(Vec v) {
  v = clamp(v, 65504.0f);
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  const Bits magnitude = (Bits)abs(v);
  const Bits normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits subnormal = (Bits)(abs(v) + 0.5f) - (Bits)splat(0.5f);  // Beside 0.5, floats are 2^-24 apart.
  const Bits code = v != v ? Bits{} + 0x7e00 : abs(v) < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector(code | ((Bits)v >> 16 & 0x8000), Halves);
#endif
}

LAMINA_INLINE Vec from_int8(Bytes b) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)b));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)b)));
#else
  return __builtin_convertvector(__builtin_convertvector(b, Ints), Vec);
#endif
}

// Adding this to a magnitude below 2^22 leaves its nearest integer, ties to even, in the low bits.
constexpr float kRounder = 0x1.8p23f;
LAMINA_INLINE Vec round(Vec v) { return (v + kRounder) - kRounder; }

LAMINA_INLINE Bytes to_int8(Vec v) {
  return __builtin_convertvector(__builtin_convertvector(round(clamp(v, 127.0f)), Ints), Bytes);
}

// An e4m3 code, moved into the fields of a float16, is its value divided by kFp8Gain. Finite codes only.
constexpr float kFp8Gain = 256;
LAMINA_INLINE Vec from_fp8(Bytes b) {
#if defined(__AVX512F__)
  const Halves h = (Halves)_mm256_cvtepi8_epi16((__m128i)b);
#elif defined(__AVX2__)
  const Halves h = (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((long long)b));
#else
  const Halves h = __builtin_convertvector(b, Halves);
#endif
  return from_float16(h << 7 & 0xbfff);
}

// To nearest, ties to even; what is too large saturates.
LAMINA_INLINE Bytes to_fp8(Vec v) {
  const Vec size = min(abs(v), splat(448.0f));
  const Bits normal = ((Bits)size - (120u << 23) + 0x7ffff + ((Bits)size >> 20 & 1)) >> 20;
  const Bits subnormal = (Bits)(size + 0x1p14f) - (Bits)splat(0x1p14f);  // There, floats are 2^-9 apart.
  return __builtin_convertvector((size < 0x1p-6f ? subnormal : normal) | ((Bits)v >> 24 & 0x80), Bytes);
}

// One of the two vectors that 2 * kLanes fp8 codes make. Asked for both, the compiler shares the work.
LAMINA_INLINE Vec from_fp8_pair(const void* codes, bool second) {
#if defined(__AVX512F__)
  const __m512i h =
      _mm512_slli_epi16(_mm512_cvtepi8_epi16(load<__m256i>(codes)), 7) & _mm512_set1_epi16(~0x4000);
  return from_float16((Halves)(second ? _mm512_extracti64x4_epi64(h, 1) : _mm512_castsi512_si256(h)));
#elif defined(__AVX2__)
  const __m256i h =
      _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(codes)), 7) & _mm256_set1_epi16(~0x4000);
  return from_float16((Halves)(second ? _mm256_extracti128_si256(h, 1) : _mm256_castsi256_si128(h)));
#else
  return from_fp8(load<Bytes>(static_cast<const char*>(codes) + second * kLanes));
#endif
}

// The e2m1 code in each lane's lowest four bits.
LAMINA_INLINE Vec from_fp4(Bits codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes,
                               Vec{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6});
#elif defined(__AVX2__)
  // The code goes in whole to set the sign; the table has already undone its other three bits.
  const Bits table = (Bits)Vec{0, .5, 1, 1.5, 2, 3, 4, 6} ^ (Bits)lane_indices() << 28;
  return (Vec)((Bits)_mm256_permutevar8x32_ps((Vec)table, (__m256i)codes) ^ codes << 28);
#else
  const Ints size = (Ints)(codes & 7);
  const Ints bits = size < 2 ? -size & 126 << 23 : (size + 252) << 22;
  return (Vec)((Bits)bits | (codes & 8) << 28);
#endif
}

// One byte of each word, times 2^24.
LAMINA_INLINE Ints byte_on_top(Bits words, int byte) {
  if (byte == 0) return (Ints)(words << 24);
  [[maybe_unused]] const Bits order = ((Bits)lane_indices() % 4 * 4 + byte) << 24 | 0x808080;
#if defined(__AVX512F__)
  if (byte < 3) return (Ints)_mm512_shuffle_epi8((__m512i)words, (__m512i)order);
#elif defined(__AVX2__)
  if (byte < 3) return (Ints)_mm256_shuffle_epi8((__m256i)words, (__m256i)order);
#endif
  return (Ints)(words << (24 - 8 * byte) & 0xff000000);
}

// For what only the x86 levels do quickly: the portable forms are there for tests, and unrolled take minutes
// to build.
#if defined(__AVX2__)
#define LAMINA_INLINE_ON_X86 LAMINA_INLINE
#else
#define LAMINA_INLINE_ON_X86 inline __attribute__((noinline))
#endif

// Each byte, from 0 to 15, picks one of the table's 16, which repeat across the vector.
LAMINA_INLINE_ON_X86 Bits look_up(Bits table, Bits indices) {
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#else
  using Octets = std::uint8_t __attribute__((vector_size(4 * kLanes)));
  Octets picked;
  for (int i = 0; i < 4 * kLanes; ++i) picked[i] = ((Octets)table)[((Octets)indices)[i]];
  return (Bits)picked;
#endif
}

// Rounds two vectors of magnitudes below 2^15 into the halves of each word.
LAMINA_INLINE Bits to_pairs(Vec low, Vec high) {
  const Bits lows = (Bits)(low + kRounder), highs = (Bits)(high + kRounder) << 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_blend_epi16((__m256i)lows, (__m256i)highs, 0xaa);
#else
  return (lows & 0xffff) | highs;
#endif
}

// sum + a.low * b.low + a.high * b.high, at up to twice the rate of float32. With AVX-512 it needs the VNNI
// extension, which the caller knows of.
LAMINA_INLINE_ON_X86 Bits add_pairs(Bits sum, Bits a, Bits b) {
#if defined(__AVX512F__)
  // An intrinsic would need the whole level built for VNNI.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  Bits product;  // Left to itself, GCC gathers the products first and runs out of registers.
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
#else
  sum +=
      (Bits)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16)) + (Bits)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
  return sum;
}

LAMINA_INLINE Bits multiply_pairs(Bits a, Bits b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return add_pairs(Bits{}, a, b);
#endif
}

}  // namespace lamina::LAMINA_LEVEL
