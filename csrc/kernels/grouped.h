// The grouped formats: codes of 4 to 8 bits, with a scale for every 16 or more inputs. How the scales are
// stored is known only at run time, and how the codes are at compile time, so one kernel serves each kind of
// code. src/lamina/backends/cpu/grouped_panels.py writes this layout.
//
//   panel:    any global scales, float32 [column]; then a K block for every kBlockK inputs
//   K block:  a header; then a unit for every kInputs inputs, up to a multiple of 32
//   header:   scales [group][column]; any mins, alike; any zero points, bytes [group][column] or, in 4 bits,
//             [group / 2][column]; for int8 scales, float16 super scales [column], and the mins' own
//   unit:     kLines lines, each with one 32-bit word for each column
//
// bytes(unit, word, column) gives four inputs for each of kLanes columns, in the order 0 2 1 3, and
// weight = (byte - kCenter) * scale + offset.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_ISA {

constexpr int kLineBytes = 4 * kPanelOutputs;

template <Format kFormat, int Lines>
struct CodesBase {
  static constexpr int kInputs = unit_inputs(kFormat);
  static constexpr int kWords = kInputs / 4;
  static constexpr int kBytes = Lines * kLineBytes;
  static constexpr bool kSigned = has_signed_bytes(kFormat);
  static constexpr int kCenter = center_of(kFormat);
  static constexpr bool kHasOffsets = !has_code_table(kFormat);

  static LAMINA_INLINE VecU32 line(const std::byte* unit, int index, int column) {
    return load<VecU32>(unit + index * kLineBytes + column * 4);
  }
  // A line holds two words: one in its low nibbles, and the next in its high ones.
  static LAMINA_INLINE VecU32 nibbles(const std::byte* unit, int word, int column) {
    return line(unit, word / 2, column) >> 4 * (word % 2) & 0x0f0f0f0f;
  }
};

struct Int4Codes : CodesBase<Format::int4, 4> {
  static LAMINA_INLINE VecU32 bytes(const std::byte* unit, int word, int column) {
    return nibbles(unit, word, column);
  }
};

// The last line holds the bits above the nibbles: in each of its bytes, those of word 0 first.
template <Format kFormat, int HighBits>
struct SplitCodes : CodesBase<kFormat, unit_inputs(kFormat) / 8 + 1> {
  static LAMINA_INLINE VecU32 bytes(const std::byte* unit, int word, int column) {
    constexpr std::uint32_t kMask = 0x10101010 * ((1 << HighBits) - 1);
    const VecU32 high = SplitCodes::line(unit, SplitCodes::kWords / 2, column);
    const int shift = 4 - word * HighBits;
    return SplitCodes::nibbles(unit, word, column) | ((shift < 0 ? high >> -shift : high << shift) & kMask);
  }
};
using Int5Codes = SplitCodes<Format::int5, 1>;
using Int6Codes = SplitCodes<Format::int6, 2>;

struct Int8Codes : CodesBase<Format::grouped_int8, 8> {
  static LAMINA_INLINE VecU32 bytes(const std::byte* unit, int word, int column) {
    return line(unit, word, column);
  }
};

// Twice an e2m1 value is an integer, and adding 12 makes it unsigned.
struct Fp4Codes : CodesBase<Format::fp4, 2> {
  static LAMINA_INLINE VecU32 bytes(const std::byte* unit, int word, int column) {
    static constexpr std::uint8_t kValues[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return shuffle_bytes(load_byte_table(kValues), nibbles(unit, word, column));
  }
};

struct Iq4Codes : CodesBase<Format::iq4, 4> {
  static LAMINA_INLINE VecU32 bytes(const std::byte* unit, int word, int column) {
    static constexpr std::int8_t kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                1,    13,   25,  38,  53,  69,  89,  113};
    return shuffle_bytes(load_byte_table(kValues), nibbles(unit, word, column));
  }
};

// Calls body with the format's type of codes.
template <class Body>
LAMINA_INLINE void with_codes(Format format, Body body) {
  switch (format) {
    case Format::int4:
      return body(Int4Codes{});
    case Format::int5:
      return body(Int5Codes{});
    case Format::int6:
      return body(Int6Codes{});
    case Format::fp4:
      return body(Fp4Codes{});
    case Format::iq4:
      return body(Iq4Codes{});
    default:  // int8 is laid out as a grouped_int8 with one float32 scale for each K block.
      return body(Int8Codes{});
  }
}

inline const std::byte* first_block(const PackedWeight& weight, const std::byte* panel) {
  return panel + (weight.scaling.has_global_scale ? kLineBytes : 0);
}

// A K block's header in float32.
struct BlockScales {
  static constexpr int kMaxGroups = 8;
  Vec scales[kMaxGroups][kPanelVectors], offsets[kMaxGroups][kPanelVectors];

  void read(const PackedWeight& weight, const std::byte* panel, const std::byte* block);
};

// Writes a K block's weights as float32 [input][column], for `inputs` rounded up to whole units.
void expand_grouped_block(const PackedWeight& weight, const std::byte* panel, const std::byte* block,
                          Index inputs, float* to);

}  // namespace lamina::LAMINA_ISA
