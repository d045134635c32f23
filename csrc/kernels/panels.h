// The layout of packed weights, and how each format widens to float32. src/lamina/backends/cpu/panels.py
// writes this layout.
//
// A panel holds the weights of kPanelOutputs outputs, in the order that a matmul reads them, so that it
// streams from memory sequentially and a vector load gives adjacent columns. An input is an index along K.
//
//   panel:    a K block for every kBlockK inputs
//   K block:  kBlockHeaderBytes, then a strip for every kStripInputs inputs
//   strip:    kStripBytes, with the weights of those inputs for all the panel's columns
//
// widen(strip, input, column) gives kLanes adjacent columns of one input. In a scaled format they must still
// be multiplied by scale(block, column). The grouped formats have a layout of their own, in grouped.h.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_ISA {

// In the 8-bit formats, a strip has one 32-bit word for each column. Its four bytes hold the inputs 0 2 1 3,
// so that 16-bit shifts extract a pair of adjacent inputs at once.
constexpr int byte_in_word(int input) { return input % 2 * 2 + input / 2 % 2; }

struct UnscaledPanel {
  static constexpr bool kScaled = false;
  static constexpr int kBlockHeaderBytes = 0;

  static LAMINA_INLINE Vec scale(const std::byte*, int) { return splat(1); }
};

// A strip is [input][column].
struct Float32Panel : UnscaledPanel {
  static constexpr int kStripInputs = 2;
  static constexpr int kStripBytes = 256;

  static LAMINA_INLINE Vec widen(const std::byte* strip, int input, int column) {
    return load(strip + (input * kPanelOutputs + column) * 4);
  }
};

// A strip is [column][input], so one load widens to both inputs with a shift and a mask, and no shuffle.
struct BFloat16Panel : UnscaledPanel {
  static constexpr int kStripInputs = 2;
  static constexpr int kStripBytes = 128;

  static LAMINA_INLINE Vec widen(const std::byte* strip, int input, int column) {
    return from_bfloat16_pair(load<VecU32>(strip + column * 4), input);
  }
};

// A strip is [input][column].
struct Float16Panel : UnscaledPanel {
  static constexpr int kStripInputs = 2;
  static constexpr int kStripBytes = 128;

  static LAMINA_INLINE Vec widen(const std::byte* strip, int input, int column) {
    return from_float16(load<VecU16>(strip + (input * kPanelOutputs + column) * 2));
  }
};

// A K block's header is a float32 scale for each column.
struct EightBitPanel {
  static constexpr bool kScaled = true;
  static constexpr int kBlockHeaderBytes = 128;
  static constexpr int kStripInputs = 4;
  static constexpr int kStripBytes = 128;
};

struct Int8Panel : EightBitPanel {
  // The code times 2^24. Leaving that factor to the scale saves a shift for every vector.
  static LAMINA_INLINE Vec widen(const std::byte* strip, int input, int column) {
    const VecU32 words = load<VecU32>(strip + column * 4);
    return __builtin_convertvector(byte_to_top(words, byte_in_word(input)), Vec);
  }
  static LAMINA_INLINE Vec scale(const std::byte* block, int column) {
    return code_scale(block, column) * 0x1p-24f;
  }
  static LAMINA_INLINE Vec code_scale(const std::byte* block, int column) { return load(block + column * 4); }

  // The inputs 2 * pair and 2 * pair + 1, as 16-bit integers.
  static LAMINA_INLINE VecU32 int16_pair(const std::byte* strip, int pair, int column) {
    const VecU16x2 codes = load<VecU16x2>(strip + column * 4);
    return (VecU32)((VecI16x2)(pair == 0 ? codes << 8 : codes) >> 8);
  }
};

// Reads subnormal codes as if they were normal, which takes a third less time. Packing shifts each column's
// largest code in a K block up to the top binade, so the error is at most 4e-5 of that code.
struct RoughFp8Panel : EightBitPanel {
  static LAMINA_INLINE Vec widen(const std::byte* strip, int input, int column) {
    const VecU16x2 codes = load<VecU16x2>(strip + column * 4);
    // Moves two codes into the fields of bfloat16, where each is its value divided by kFp8Rescale.
    const VecU32 pair = ((VecU32)((VecI16x2)(input < 2 ? codes << 8 : codes) >> 4) & 0x87f087f0) | 0x38003800;
    return (Vec)(input % 2 == 0 ? pair << 16 : pair & 0xffff0000);
  }
  static LAMINA_INLINE Vec scale(const std::byte* block, int column) {
    return load(block + column * 4) * kFp8Rescale;
  }
};

// Exact. A subnormal code that was read as r is really 2r - 2^-6, which is less than r for subnormals only.
struct Fp8Panel : RoughFp8Panel {
  static LAMINA_INLINE Vec widen(const std::byte* strip, int input, int column) {
    const Vec rough = RoughFp8Panel::widen(strip, input, column);
    const Vec magnitude = abs(rough);
    const Vec exact = min(magnitude, 2 * magnitude - 0x1p-6f / kFp8Rescale);
    return (Vec)((VecU32)exact | ((VecU32)rough & 0x80000000));
  }
};

template <class Panel>
constexpr Index kBlockBytes = Panel::kBlockHeaderBytes + kBlockK / Panel::kStripInputs * Panel::kStripBytes;

// Calls body with the format's panel type.
template <class Body>
LAMINA_INLINE void with_panel(Format format, Body body) {
  switch (format) {
    case Format::bfloat16:
    case Format::bfloat12:  // once a BlockReader has expanded it
      return body(BFloat16Panel{});
    case Format::float16:
      return body(Float16Panel{});
    case Format::int8:
      return body(Int8Panel{});
    case Format::fp8:
      return body(Fp8Panel{});
    case Format::rough_fp8:
      return body(RoughFp8Panel{});
    default:  // float32, or a grouped format once a BlockReader has expanded it
      return body(Float32Panel{});
  }
}

}  // namespace lamina::LAMINA_ISA
