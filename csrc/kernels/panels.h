// How packed weights are laid out and widened to float32; src/lamina/ops/matrix.py writes them.
//
// A panel holds kPanel output columns as a sequence of groups, each kDepth inputs deep and kBytes long.
// widen(group, input, column) gives kLanes adjacent columns of one input.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

struct Float32Panel {  // [input][column]
  static constexpr int kDepth = 2, kBytes = 256;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return load(group + (input * kPanel + column) * 4);
  }
};

struct BFloat16Panel {  // [column][input]: a 32-bit word widens to two inputs with a shift and a mask
  static constexpr int kDepth = 2, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    const Bits words = load<Bits>(group + column * 4);
    return (Vec)(input == 0 ? words << 16 : words & 0xffff0000);
  }
};

struct Float16Panel {  // [input][column]
  static constexpr int kDepth = 2, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return from_float16(load<Halves>(group + (input * kPanel + column) * 2));
  }
};

template <class Body>
LAMINA_INLINE void with_panel(Format format, Body body) {
  switch (format) {
    case Format::float32:
      return body(Float32Panel{});
    case Format::bfloat16:
      return body(BFloat16Panel{});
    case Format::float16:
      return body(Float16Panel{});
    default:
      return;
  }
}

}  // namespace lamina::LAMINA_LEVEL
