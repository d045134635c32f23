// How packed weights are laid out and widened to float32; matrix.py and quantised.py in src/lamina/ops write
// them.
//
// A panel holds kPanel output columns: kPanelHeader bytes, then a chunk for every kChunk inputs. A chunk is
// kHeader bytes, then groups, each kDepth inputs deep and kBytes long. widen(group, input, column) gives
// kLanes adjacent columns of one input. In a scaled format, those still lack the factor that
// scale(panel, chunk, input, column) gives for each block of kBlock inputs.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

struct UnscaledPanel {
  static constexpr bool kScaled = false;
  static constexpr int kPanelHeader = 0, kHeader = 0, kBlock = kChunk;
  static LAMINA_INLINE Vec scale(const std::byte*, const std::byte*, int, int) { return splat(1); }
};

struct Float32Panel : UnscaledPanel {  // [input][column]
  static constexpr int kDepth = 2, kBytes = 256;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return load(group + (input * kPanel + column) * 4);
  }
};

// [column][input]: a 32-bit word widens to two inputs with a shift and a mask
struct BFloat16Panel : UnscaledPanel {
  static constexpr int kDepth = 2, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    const Bits words = load<Bits>(group + column * 4);
    return (Vec)(input == 0 ? words << 16 : words & 0xffff0000);
  }
};

struct Float16Panel : UnscaledPanel {  // [input][column]
  static constexpr int kDepth = 2, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return from_float16(load<Halves>(group + (input * kPanel + column) * 2));
  }
};

struct Int8Panel {  // [column][input], behind a float32 scale for each column
  static constexpr bool kScaled = true;
  static constexpr int kPanelHeader = 0, kHeader = 128, kBlock = kChunk, kDepth = 4, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return __builtin_convertvector(byte_on_top(load<Bits>(group + column * 4), input), Vec);
  }
  static LAMINA_INLINE Vec scale(const std::byte*, const std::byte* chunk, int, int column) {
    return load(chunk + column * 4) * 0x1p-24f;
  }
};

struct Fp8Panel {  // [input][column], behind a float32 scale for each column
  static constexpr bool kScaled = true;
  static constexpr int kPanelHeader = 0, kHeader = 128, kBlock = kChunk, kDepth = 4, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    const int pair = column & -(2 * kLanes);
    return from_fp8_pair(group + input * kPanel + pair, column != pair);
  }
  static LAMINA_INLINE Vec scale(const std::byte*, const std::byte* chunk, int, int column) {
    return load(chunk + column * 4) * kFp8Gain;
  }
};

// [column][input] in nibbles, behind e4m3 scales as [block][column]. The panel starts with a float32 for each
// column: the scale of the tensor that it came from.
struct Nvfp4Panel {
  static constexpr bool kScaled = true;
  static constexpr int kPanelHeader = 128, kHeader = 256, kBlock = kNvfp4Block, kDepth = 8, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return from_fp4(load<Bits>(group + column * 4) >> 4 * input);
  }
  static LAMINA_INLINE Vec scale(const std::byte* panel, const std::byte* chunk, int input, int column) {
    const Vec own = from_fp8(load<Bytes>(chunk + input / kBlock * kPanel + column));
    return own * (load(panel + column * 4) * kFp8Gain);
  }
};

template <class Panel>
constexpr Index kChunkBytes = Panel::kHeader + kChunk / Panel::kDepth * Panel::kBytes;

template <class Body>
LAMINA_INLINE void with_panel(Format format, Body body) {
  switch (format) {
    case Format::float32:
      return body(Float32Panel{});
    case Format::bfloat16:
      return body(BFloat16Panel{});
    case Format::float16:
      return body(Float16Panel{});
    case Format::int8:
      return body(Int8Panel{});
    case Format::fp8:
      return body(Fp8Panel{});
    case Format::nvfp4:
      return body(Nvfp4Panel{});
  }
}

}  // namespace lamina::LAMINA_LEVEL
