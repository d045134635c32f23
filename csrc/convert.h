// Vectors to and from the 16- and 8-bit formats, and multiplication of 16-bit integers.
#pragma once

#include "simd.h"

namespace lamina::LAMINA_ISA {

LAMINA_INLINE VecU32 zero_extend(VecU16 h) {
#if defined(__AVX512F__)
  return (VecU32)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (VecU32)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, VecU32);
#endif
}

LAMINA_INLINE Vec from_bfloat16(VecU16 h) { return (Vec)(zero_extend(h) << 16); }

// The first or the second of each lane's two bfloat16.
LAMINA_INLINE Vec from_bfloat16_pair(VecU32 pairs, bool second) {
  if (!second) return (Vec)(pairs << 16);
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The mask is read from memory, because a GEMM's tile has no register to spare for it.
  static constexpr VecU32 kMask = VecU32{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kMask));
  return (Vec)pairs;
#else
  return (Vec)(pairs & 0xffff0000);
#endif
}

// To nearest, ties to even. NaN stays NaN, where rounding its bits could make it infinite.
LAMINA_INLINE VecU16 to_bfloat16(Vec v) {
  const VecU32 bits = (VecU32)v;
  const VecU32 rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : VecU32{} + 0x7fc0, VecU16);
}

LAMINA_INLINE Vec from_float16(VecU16 h) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)h);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#else
  const VecU32 bits = zero_extend(h);
  const VecI32 magnitude = (VecI32)(bits & 0x7fff);
  // The exponent's bias goes from 15 to 127. Infinity and NaN must reach the largest exponent.
  const VecI32 rebias = magnitude >= 0x7c00 ? VecI32{} + (224 << 23) : VecI32{} + (112 << 23);
  const Vec normal = (Vec)((magnitude << 13) + rebias);
  const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-24f;
  return (Vec)((VecU32)(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

// To nearest, ties to even; what is too large saturates instead of becoming infinite.
LAMINA_INLINE VecU16 to_float16(Vec v) {
  v = clamp(v, 65504.0f);
#if defined(__AVX512F__)
  return (VecU16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return (VecU16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  const VecU32 magnitude = (VecU32)abs(v);
  const VecU32 normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Just above 0.5, floats are 2^-24 apart, as float16's subnormals are: the addition does the rounding.
  const VecU32 subnormal = (VecU32)(abs(v) + 0.5f) - (VecU32)splat(0.5f);
  const VecU32 finite = abs(v) < 0x1p-14f ? subnormal : normal;
  const VecU32 code = v != v ? VecU32{} + 0x7e00 : finite;
  return __builtin_convertvector(code | ((VecU32)v >> 16 & 0x8000), VecU16);
#endif
}

LAMINA_INLINE VecI32 sign_extend(VecI8 b) {
#if defined(__AVX512F__)
  return (VecI32)_mm512_cvtepi8_epi32((__m128i)b);
#elif defined(__AVX2__)
  return (VecI32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)b));
#else
  return __builtin_convertvector(b, VecI32);
#endif
}

LAMINA_INLINE Vec from_int8(VecI8 b) { return __builtin_convertvector(sign_extend(b), Vec); }

// Adding this to a magnitude below 2^22 leaves its nearest integer, ties to even, in the low bits.
constexpr float kRoundingMagic = 0x1.8p23f;
LAMINA_INLINE Vec round(Vec v) { return (v + kRoundingMagic) - kRoundingMagic; }

// Of integers that fit.
LAMINA_INLINE VecI8 narrow_to_int8(VecI32 v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  return (VecI8)_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves));
#else
  return __builtin_convertvector(v, VecI8);
#endif
}

LAMINA_INLINE VecI8 to_int8(Vec v) {
  return narrow_to_int8(__builtin_convertvector(round(clamp(v, 127.0f)), VecI32));
}

// Reads e4m3 codes with the float16 conversion, which the hardware has. The exponent biases differ, so the
// result is the value divided by kFp8Rescale; callers fold that into a scale. Finite codes only.
constexpr float kFp8Rescale = 256;
LAMINA_INLINE Vec from_fp8(VecI8 b) {
#if defined(__AVX512F__)
  const VecU16 h = (VecU16)_mm256_cvtepi8_epi16((__m128i)b);
#elif defined(__AVX2__)
  const VecU16 h = (VecU16)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((long long)b));
#else
  const VecU16 h = __builtin_convertvector(b, VecU16);
#endif
  return from_float16(h << 7 & 0xbfff);
}

// To nearest, ties to even; what is too large saturates.
LAMINA_INLINE VecI8 to_fp8(Vec v) {
  const Vec magnitude = min(abs(v), splat(448.0f));
  const VecU32 normal = ((VecU32)magnitude - (120u << 23) + 0x7ffff + ((VecU32)magnitude >> 20 & 1)) >> 20;
  // Just above 2^14, floats are 2^-9 apart, as e4m3's subnormals are: the addition does the rounding.
  const VecU32 subnormal = (VecU32)(magnitude + 0x1p14f) - (VecU32)splat(0x1p14f);
  const VecU32 code = magnitude < 0x1p-6f ? subnormal : normal;
  return __builtin_convertvector(code | ((VecU32)v >> 24 & 0x80), VecI8);
}

// Moves one byte of each lane to the top and clears the rest, in one instruction on x86. That gives the
// signed byte times 2^24.
LAMINA_INLINE VecI32 byte_to_top(VecU32 words, int byte) {
  if (byte == 0) return (VecI32)(words << 24);
  [[maybe_unused]] const VecU32 order = ((VecU32)lane_indices() % 4 * 4 + byte) << 24 | 0x808080;
#if defined(__AVX512F__)
  if (byte < 3) return (VecI32)_mm512_shuffle_epi8((__m512i)words, (__m512i)order);
#elif defined(__AVX2__)
  if (byte < 3) return (VecI32)_mm256_shuffle_epi8((__m256i)words, (__m256i)order);
#endif
  return (VecI32)(words << (24 - 8 * byte) & 0xff000000);
}

// For operations that only some CPUs do quickly. Their portable forms exist for the tests, and would take
// minutes to build if they were inlined.
#if defined(__AVX2__)
#define LAMINA_INLINE_ON_X86 LAMINA_INLINE
#else
#define LAMINA_INLINE_ON_X86 inline __attribute__((noinline))
#endif

// Sixteen bytes, repeated through a vector.
LAMINA_INLINE VecU32 load_byte_table(const void* bytes) {
#if defined(__AVX512F__)
  return (VecU32)_mm512_broadcast_i32x4(load<__m128i>(bytes));
#elif defined(__AVX2__)
  return (VecU32)_mm256_broadcastsi128_si256(load<__m128i>(bytes));
#else
  VecU32 table;
  for (int i = 0; i < kLanes / 4; ++i) std::memcpy(reinterpret_cast<char*>(&table) + 16 * i, bytes, 16);
  return table;
#endif
}

// Each byte of `indices`, from 0 to 15, selects a byte of the table.
#if defined(LAMINA_NEON)
LAMINA_INLINE VecU32 shuffle_bytes(VecU32 table, VecU32 indices) {
  return (VecU32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}
#else
LAMINA_INLINE_ON_X86 VecU32 shuffle_bytes(VecU32 table, VecU32 indices) {
#if defined(__AVX512F__)
  return (VecU32)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(__AVX2__)
  return (VecU32)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#else
  VecU8x4 picked;
  for (int i = 0; i < 4 * kLanes; ++i) picked[i] = ((VecU8x4)table)[((VecU8x4)indices)[i]];
  return (VecU32)picked;
#endif
}
#endif

// Joins low and high bytes into 16-bit integers. Of every 16 bytes, it takes the first 8 or the second.
LAMINA_INLINE VecU32 interleave_bytes(VecU32 low, VecU32 high, bool second) {
#if defined(__AVX512F__)
  return (VecU32)(second ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                         : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
#elif defined(__AVX2__)
  return (VecU32)(second ? _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)
                         : _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
#elif defined(LAMINA_NEON)
  return (VecU32)(second ? vzip2q_u8((uint8x16_t)low, (uint8x16_t)high)
                         : vzip1q_u8((uint8x16_t)low, (uint8x16_t)high));
#else
  VecU16x2 joined;
  for (int i = 0; i < 2 * kLanes; ++i) {
    const int byte = i / 8 * 16 + second * 8 + i % 8;
    joined[i] = ((VecU8x4)low)[byte] | ((VecU8x4)high)[byte] << 8;
  }
  return (VecU32)joined;
#endif
}

// The L2 norm to which a few hundred numbers are scaled in int16. By the Cauchy-Schwarz inequality, the
// product of two such vectors fits in 32 bits.
constexpr float kInt16Norm = 32700;

// Rounds magnitudes below 2^15.
LAMINA_INLINE VecU16 to_int16(Vec v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i words = _mm256_cvtps_epi32(v);
  return (VecU16)_mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
#else
  return __builtin_convertvector((VecU32)(v + kRoundingMagic), VecU16);
#endif
}

// Rounds two vectors of magnitudes below 2^15 into the low and high int16 of each lane.
LAMINA_INLINE VecU32 to_int16x2(Vec low, Vec high) {
  const VecU32 lows = (VecU32)(low + kRoundingMagic);
  const VecU32 highs = (VecU32)(high + kRoundingMagic) << 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (VecU32)_mm256_blend_epi16((__m256i)lows, (__m256i)highs, 0xaa);
#else
  return (lows & 0xffff) | highs;
#endif
}

// sum + a.low * b.low + a.high * b.high in int32, at up to twice the rate of float32. With AVX-512 it needs
// VNNI, which has_fast_int16 has checked.
LAMINA_INLINE_ON_X86 VecU32 madd_int16(VecU32 sum, VecU32 a, VecU32 b) {
#if defined(__AVX512F__)
  // The intrinsic would need every AVX-512 kernel to be built for VNNI.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  // With intrinsics, GCC schedules all the multiplications before the additions, and spills registers.
  VecU32 temporary;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(temporary) : "x"(a), "x"(b));
#else
  const VecI32 low = ((VecI32)(a << 16) >> 16) * ((VecI32)(b << 16) >> 16);
  const VecI32 high = ((VecI32)a >> 16) * ((VecI32)b >> 16);
  sum += (VecU32)low + (VecU32)high;
#endif
  return sum;
}

}  // namespace lamina::LAMINA_ISA
