// AMX's eight tile registers, each 16 rows of 64 bytes. The ISAs without AMX get a slow emulation, so that
// the AMX kernel can be tested on any CPU.
#pragma once

#include "isa.h"
#include "simd.h"

namespace lamina::LAMINA_ISA {

constexpr int kAmxRows = 16;
constexpr int kAmxRowBytes = 64;

#if defined(__AVX512F__) && LAMINA_COMPILER_HAS_AMX

// In assembly, because GCC's intrinsics do not tell the compiler which memory they touch.
struct AmxTiles {
  AmxTiles() {
    struct alignas(64) {
      std::uint8_t palette = 1;
      std::uint8_t reserved[15] = {};
      std::uint16_t row_bytes[16] = {};
      std::uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = kAmxRowBytes;
      config.rows[tile] = kAmxRows;
    }
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~AmxTiles() { asm volatile("tilerelease"); }

  template <int T>
  LAMINA_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(T));
  }
  template <int T>
  LAMINA_INLINE void read(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
  }
  template <int T>
  LAMINA_INLINE void write(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(T) : "memory");
  }
  // C[row][column] += A[row][pair] . B[pair][column], from pairs of bfloat16 to float32
  template <int C, int A, int B>
  LAMINA_INLINE void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};

#else

struct AmxTiles {
  template <int T>
  void zero() {
    std::memset(words_[T], 0, sizeof words_[T]);
  }
  template <int T>
  void read(const void* from, Index stride) {
    for (int row = 0; row < kAmxRows; ++row) {
      std::memcpy(words_[T][row], static_cast<const char*>(from) + row * stride, kAmxRowBytes);
    }
  }
  template <int T>
  void write(void* to, Index stride) {
    for (int row = 0; row < kAmxRows; ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride, words_[T][row], kAmxRowBytes);
    }
  }
  template <int C, int A, int B>
  __attribute__((noinline)) void multiply() {
    for (int row = 0; row < kAmxRows; ++row) {
      for (int column = 0; column < kAmxRows; column += kLanes) {
        Vec sum = load(&words_[C][row][column]);
        for (int pair = 0; pair < kAmxRows; ++pair) {
          const VecU32 a = VecU32{} + words_[A][row][pair];
          const VecU32 b = load<VecU32>(&words_[B][pair][column]);
          sum += (Vec)(a << 16) * (Vec)(b << 16) + (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
        }
        store(&words_[C][row][column], sum);
      }
    }
  }

 private:
  std::uint32_t words_[8][kAmxRows][kAmxRowBytes / 4] = {};
};

#endif

}  // namespace lamina::LAMINA_ISA
