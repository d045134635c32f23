// bfloat16 weights in 12 bits, without loss. A bfloat16's high byte is its sign and seven bits of exponent,
// and nearly all of a panel's weights have one of 16 high bytes. So a weight is stored as its low byte and a
// 4-bit index into a table of those. The few exceptions are listed apart, and put back before any product.
//
//   panel:  a Bfloat12Header, then a strip for every 4 inputs
//   strip:  128 low bytes, [column / 4][input / 2][column % 4][input % 2], and then 64 bytes of indices. The
//           low nibbles belong to the first 64 low bytes, and the high nibbles to the others.
//
// An exception is the weight's index in the uncompressed panel times 256, plus its high byte. A panel's
// exceptions are in the order of their strips, and end with kNoMoreExceptions.
#pragma once

#include "panels.h"

namespace lamina::LAMINA_ISA {

constexpr std::uint32_t kNoMoreExceptions = 0xffffffff;

struct Bfloat12Header {
  std::uint8_t high_bytes[16];
  std::int64_t first_exception;
  std::byte padding[40];
};

// Walks through one panel's strips.
struct Bfloat12Reader {
  static constexpr int kStripInputs = 4;
  static constexpr int kStripWeights = kStripInputs * kPanelOutputs;
  static constexpr int kStripBytes = kStripWeights * 3 / 2;

  VecU32 table;
  const std::byte* strip;
  const std::uint32_t* exception;  // the next

  Bfloat12Reader() = default;
  LAMINA_INLINE Bfloat12Reader(const PackedWeight& weight, Index panel) {
    const auto* header = reinterpret_cast<const Bfloat12Header*>(weight.panels + panel * weight.panel_bytes);
    table = load_byte_table(header->high_bytes);
    strip = reinterpret_cast<const std::byte*>(header + 1);
    exception = weight.exceptions + header->first_exception;
    prefetch(exception, kCacheLine);
  }

  // The first input of the next strip that has an exception.
  LAMINA_INLINE Index next_exception_input() const {
    return (*exception >> 8) / kStripWeights * kStripInputs;
  }

  // The inputs 2 * pair and 2 * pair + 1 of the strip, as BFloat16Panel has them. Exceptions come out wrong.
  LAMINA_INLINE VecU32 decode(int pair, int column) const {
    const VecU32 indices =
        load<VecU32>(strip + kStripWeights + column % 16 * 4) >> column / 16 * 4 & 0x0f0f0f0f;
    return interleave_bytes(load<VecU32>(strip + column * 4), shuffle_bytes(table, indices), pair);
  }

  // Writes the next inputs, from `first` on, in BFloat16Panel's layout and with their exceptions. It calls
  // on_strip() once for each strip.
  template <class OnStrip>
  LAMINA_INLINE void expand(Index first, Index inputs, std::byte* to, OnStrip on_strip) {
    Bfloat12Reader local = *this;  // A copy can stay in registers.
    for (Index input = 0; input < inputs; input += kStripInputs, local.strip += kStripBytes) {
      on_strip();
      VecU32 words[2 * kPanelVectors];
      unrolled<2 * kPanelVectors>(
          [&](int i) { words[i] = local.decode(i / kPanelVectors, i % kPanelVectors * kLanes); });
      unrolled<2 * kPanelVectors>(
          [&](int i) { store(to + input * kPanelOutputs * 2 + i * sizeof(Vec), words[i]); });
    }
    strip = local.strip;
    for (; next_exception_input() < first + inputs; ++exception) {
      to[((*exception >> 8) - first * kPanelOutputs) * 2 + 1] = std::byte(*exception);
    }
  }
};

}  // namespace lamina::LAMINA_ISA
