// The instructions that multiply bytes. Each `Dot` adds to a column's lane the products of its four weights
// with four inputs, which all the lanes share:
//
//   add<Word>(sum, weights, x)   with the inputs at x + 4 * Word. Word 0 ignores `sum`, and starts a new one.
//   center(sum, centering)       the sum as if a constant had been taken from every weight
//   scale(sum, multiplier)       the sum times the multiplier, in float32
//
// Those that the ISA does not guarantee are in assembly, so that no other kernel is built for them.
#pragma once

#include "convert.h"
#include "isa.h"

namespace lamina::LAMINA_ISA {

// An integer from 1 to 32767, in the two forms that the instructions want.
struct Multiplier {
  std::int16_t twice[2];
  float as_float;
};

// Minus that constant times the sum of the inputs: for each half of a lane, modulo 2^16, and for all of it.
struct Centering {
  std::uint16_t halves[2];
  std::int32_t whole;
};

constexpr int kSignedShift = 128;  // It makes a signed byte unsigned.

LAMINA_INLINE VecU32 broadcast_word(const void* from) { return VecU32{} + load<std::uint32_t>(from); }

struct Int32Dot {
  static constexpr int kRows = 1;                // that one instruction multiplies
  static constexpr bool kShiftsWeights = false;  // It adds kSignedShift to them, so its sums need centering.

  static LAMINA_INLINE VecU32 center(VecU32 sum, const Centering& centering) {
    return sum + broadcast_word(&centering.whole);
  }
  static LAMINA_INLINE Vec scale(VecU32 sum, const Multiplier& multiplier) {
    return __builtin_convertvector((VecI32)sum, Vec) * multiplier.as_float;
  }
};

#if defined(__AVX2__)

// The weights are unsigned, and below 128. A lane is two 16-bit sums. They may wrap around on the way, but
// once centered, the magnitudes of their weights may add up to only 258 in each half.
struct MaddubsDot {
  static constexpr int kRows = 1;
  static constexpr bool kShiftsWeights = false;

  static LAMINA_INLINE VecU32 center(VecU32 sum, const Centering& centering) {
    return (VecU32)((VecU16x2)sum + (VecU16x2)broadcast_word(centering.halves));
  }

  template <int Word>
  static LAMINA_INLINE VecU32 add(VecU32 sum, VecU32 weights, const std::int8_t* x) {
    const VecU32 inputs = broadcast_word(x + 4 * Word);
    // With intrinsics, GCC schedules all the multiplications before the additions, and spills registers.
    if constexpr (Word == 0) {
      asm volatile("vpmaddubsw %1, %2, %0" : "=v"(sum) : "v"(inputs), "v"(weights));
    } else {
      VecU32 temporary;
      asm volatile("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0"
                   : "+v"(sum), "=&v"(temporary)
                   : "v"(inputs), "v"(weights));
    }
    return sum;
  }

  // The instruction that widens the sums also multiplies them.
  static LAMINA_INLINE Vec scale(VecU32 sum, const Multiplier& multiplier) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_madd_epi16((__m512i)sum, (__m512i)broadcast_word(multiplier.twice)));
#else
    return _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sum, (__m256i)broadcast_word(multiplier.twice)));
#endif
  }
};

// The weights are unsigned.
struct VnniDot : Int32Dot {
  template <int Word>
  static LAMINA_INLINE VecU32 add(VecU32 sum, VecU32 weights, const std::int8_t* x) {
    if (Word == 0) sum = VecU32{};
    [[maybe_unused]] const VecU32 inputs = broadcast_word(x + 4 * Word);
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#elif LAMINA_COMPILER_HAS_AMX
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
    return sum;
  }
};

// Moves each weight's sign to its input. Products this large must be widened at once.
struct SignedMaddubsDot : Int32Dot {
  template <int Word>
  static LAMINA_INLINE VecU32 add(VecU32 sum, VecU32 weights, const std::int8_t* x) {
    const VecU32 inputs = broadcast_word(x + 4 * Word);
#if defined(__AVX512F__)
    const VecI8x4 signed_inputs = (VecI8x4)weights < 0 ? -(VecI8x4)inputs : (VecI8x4)inputs;
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)weights), (__m512i)signed_inputs);
    VecU32 products = (VecU32)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#else
    const __m256i signed_inputs = _mm256_sign_epi8((__m256i)inputs, (__m256i)weights);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), signed_inputs);
    VecU32 products = (VecU32)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
    if (Word > 0) products += sum;
    asm volatile("" : "+v"(products));  // Keeps the additions in order, as above.
    return products;
  }
};

struct SignedVnniDot : VnniDot {
  static constexpr bool kShiftsWeights = true;

  template <int Word>
  static LAMINA_INLINE VecU32 add(VecU32 sum, VecU32 weights, const std::int8_t* x) {
    return VnniDot::add<Word>(sum, weights ^ 0x01010101u * kSignedShift, x);
  }
};

#else

// For the tests: without an instruction for it, float32 is faster.
struct PlainDot : Int32Dot {
  template <int Word>
  static LAMINA_INLINE VecU32 add(VecU32 sum, VecU32 weights, const std::int8_t* x) {
    return add_products(Word == 0 ? VecU32{} : sum, weights, x + 4 * Word);
  }

  static __attribute__((noinline)) VecU32 add_products(VecU32 sum, VecU32 weights, const std::int8_t* x) {
    for (int i = 0; i < 4; ++i) sum += (VecU32)(((VecI32)(weights << (24 - 8 * i)) >> 24) * int(x[i]));
    return sum;
  }
};

#endif
#if defined(LAMINA_NEON)

struct SdotDot : Int32Dot {
  template <int Word>
  static LAMINA_INLINE VecU32 add(VecU32 sum, VecU32 weights, const std::int8_t* x) {
    if (Word == 0) sum = VecU32{};
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.4b[%3]"
        : "+w"(sum)
        : "w"(weights), "w"(load<VecU32>(x + Word / 4 * 16)), "i"(Word % 4));
    return sum;
  }
};

// SMMLA multiplies 2 rows by 2 columns over 8 inputs, which is twice SDOT's work.
struct SmmlaDot : SdotDot {
  static constexpr int kRows = 2;

  template <int Words>
  static LAMINA_INLINE void two_rows(const VecU32 (&weights)[Words], const std::int8_t* first_x,
                                     const std::int8_t* second_x, VecU32& first_sum, VecU32& second_sum) {
    // Of columns 0 and 1, and of 2 and 3. The low half of each is the first row's.
    VecU32 left{}, right{};
    unrolled<Words / 2>([&](int i) LAMINA_ALWAYS_INLINE {
      const VecU32 x = (VecU32)vcombine_s8(vld1_s8(first_x + 8 * i), vld1_s8(second_x + 8 * i));
      const uint32x4_t early = (uint32x4_t)weights[2 * i];
      const uint32x4_t late = (uint32x4_t)weights[2 * i + 1];
      left = smmla(left, x, (VecU32)vzip1q_u32(early, late));
      right = smmla(right, x, (VecU32)vzip2q_u32(early, late));
    });
    first_sum = (VecU32)vzip1q_u64((uint64x2_t)left, (uint64x2_t)right);
    second_sum = (VecU32)vzip2q_u64((uint64x2_t)left, (uint64x2_t)right);
  }

  static LAMINA_INLINE VecU32 smmla(VecU32 sums, VecU32 rows, VecU32 columns) {
    asm(".arch armv8.2-a+dotprod+i8mm\n smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
    return sums;
  }
};

#endif

// Calls body with the fastest that this CPU has. Only x86 cares whether the weights are signed.
template <bool Signed = false, class Body>
LAMINA_INLINE void with_dot(Body body) {
#if defined(__AVX2__)
  if (has_vnni(Isa::LAMINA_ISA)) return body(std::conditional_t<Signed, SignedVnniDot, VnniDot>{});
  body(std::conditional_t<Signed, SignedMaddubsDot, MaddubsDot>{});
#else
#if defined(LAMINA_NEON)
  if (has_arm_i8mm()) return body(SmmlaDot{});
  if (has_arm_dot_product()) return body(SdotDot{});
#endif
  body(PlainDot{});
#endif
}

}  // namespace lamina::LAMINA_ISA
