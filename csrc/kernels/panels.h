// How packed weights are laid out and widened to float32; matrix.py and quantised.py in src/lamina/ops write
// them.
//
// A panel holds kPanel output columns: kPanelHeader bytes, then a chunk for every kChunk inputs. A chunk is
// kHeader bytes, then groups, each kDepth inputs deep and kBytes long. widen(group, input, column) gives
// kLanes adjacent columns of one input. In a scaled format, those still lack the factor that
// scale(panel, chunk, input, column) gives for each block of kBlock inputs.
//
// int8 and nvfp4 can also give inputs 2i and 2i + 1 as 16-bit integers: pair(group, i, column). Those lack
// pair_scale(chunk, input, column) for each block, and pair_gain(panel, column).
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

// Where an input lies in a column's word of `depth` codes: the even ones in its low half, the odd in its
// high.
constexpr int place_in_word(int input, int depth) { return input / 2 + input % 2 * depth / 2; }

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

struct Int8Panel {  // [column][place], behind a float32 scale for each column
  static constexpr bool kScaled = true;
  static constexpr int kPanelHeader = 0, kHeader = 128, kBlock = kChunk, kDepth = 4, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return __builtin_convertvector(byte_on_top(load<Bits>(group + column * 4), place_in_word(input, kDepth)),
                                   Vec);
  }
  static LAMINA_INLINE Vec scale(const std::byte*, const std::byte* chunk, int, int column) {
    return load(chunk + column * 4) * 0x1p-24f;
  }
  static LAMINA_INLINE Bits pair(const std::byte* group, int pair, int column) {
    const UnsignedPairs codes = load<UnsignedPairs>(group + column * 4);
    return (Bits)((Pairs)(pair == 0 ? codes << 8 : codes) >> 8);
  }
  static LAMINA_INLINE Vec pair_scale(const std::byte* chunk, int, int column) {
    return load(chunk + column * 4);
  }
  static LAMINA_INLINE Vec pair_gain(const std::byte*, int) { return splat(1); }
};

// Laid out like int8. It reads subnormal codes as if they had a leading one, in a third less time. A chunk's
// largest code is always in the top binade, so that is off by 4e-5 of it at most.
struct RoughFp8Panel {
  static constexpr bool kScaled = true;
  static constexpr int kPanelHeader = 0, kHeader = 128, kBlock = kChunk, kDepth = 4, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    const UnsignedPairs codes = load<UnsignedPairs>(group + column * 4);
    const Bits pair = ((Bits)((Pairs)(input < 2 ? codes << 8 : codes) >> 4) & 0x87f087f0) | 0x38003800;
    return (Vec)(input % 2 == 0 ? pair << 16 : pair & 0xffff0000);  // They were bfloat16.
  }
  static LAMINA_INLINE Vec scale(const std::byte*, const std::byte* chunk, int, int column) {
    return load(chunk + column * 4) * kFp8Gain;
  }
};

struct Fp8Panel : RoughFp8Panel {
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    const Vec rough = RoughFp8Panel::widen(group, input, column), size = abs(rough);
    return (Vec)((Bits)min(size, 2 * size - 0x1p-6f / kFp8Gain) | ((Bits)rough & 0x80000000));
  }
};

// [column][place] in nibbles, behind e4m3 scales as [block][column]. The panel starts with a float32 for each
// column: the scale of the tensor that it came from.
struct Nvfp4Panel {
  static constexpr bool kScaled = true;
  static constexpr int kPanelHeader = 128, kHeader = 256, kBlock = kNvfp4Block, kDepth = 8, kBytes = 128;
  static LAMINA_INLINE Vec widen(const std::byte* group, int input, int column) {
    return from_fp4(load<Bits>(group + column * 4) >> 4 * place_in_word(input, kDepth));
  }
  static LAMINA_INLINE Vec scale(const std::byte* panel, const std::byte* chunk, int input, int column) {
    const Vec own = from_fp8(load<Bytes>(chunk + input / kBlock * kPanel + column));
    return own * (load(panel + column * 4) * kFp8Gain);
  }
  static LAMINA_INLINE Bits pair(const std::byte* group, int pair, int column) {  // times 512
    constexpr std::uint32_t kDoubled[4] = {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc};
    Bits table;
    unrolled<kLanes>([&](int lane) LAMINA_INLINED { table[lane] = kDoubled[lane % 4]; });
    const Bits bytes = look_up(table, load<Bits>(group + column * 4) >> pair % 2 * 4 & 0x0f0f0f0f);
    return pair < 2 ? (Bits)((UnsignedPairs)bytes << 8) : bytes & 0xff00ff00;
  }
  static LAMINA_INLINE Vec pair_scale(const std::byte* chunk, int input, int column) {
    const int first = column & -(2 * kLanes);
    return from_fp8_pair(chunk + input / kBlock * kPanel + first, column != first);
  }
  static LAMINA_INLINE Vec pair_gain(const std::byte* panel, int column) {
    return load(panel + column * 4) * (kFp8Gain / 512);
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
    case Format::rough_fp8:
      return body(RoughFp8Panel{});
    case Format::nvfp4:
      return body(Nvfp4Panel{});
  }
}

}  // namespace lamina::LAMINA_LEVEL
