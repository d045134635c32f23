// The instructions that multiply bytes. Each `Dot` adds to a column's lane the products of its four weights
// with four inputs, which all the lanes share:
//
//   add<Word>(sum, weights, x)   with the inputs at x + 4 * Word. Word 0 ignores `sum`, and starts a new one.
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

LAMINA_INLINE VecU32 broadcast_word(const void* from) { return VecU32{} + load<std::uint32_t>(from); }

struct Int32Dot {
  static constexpr int kRows = 1;  // that one instruction multiplies

  static LAMINA_INLINE Vec scale(VecU32 sum, const Multiplier& multiplier) {
    return __builtin_convertvector((VecI32)sum, Vec) * multiplier.as_float;
  }
};

#if defined(__AVX2__)

// The weights are unsigned. A lane is two 16-bit sums, so a sum's weights may add up to 258 in each half.
struct MaddubsDot {
  static constexpr int kRows = 1;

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

// Calls body with the fastest that this CPU has.
template <class Body>
LAMINA_INLINE void with_dot(Body body) {
#if defined(__AVX2__)
  if (has_vnni(Isa::LAMINA_ISA)) return body(VnniDot{});
  body(MaddubsDot{});
#else
#if defined(LAMINA_NEON)
  if (has_arm_i8mm()) return body(SmmlaDot{});
  if (has_arm_dot_product()) return body(SdotDot{});
#endif
  body(PlainDot{});
#endif
}

}  // namespace lamina::LAMINA_ISA
