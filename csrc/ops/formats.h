// Storage formats, and the arithmetic that a matmul uses for each.
#pragma once

#include "isa.h"

namespace lamina {

// bfloat12 is bfloat16 compressed without loss (see kernels/bfloat12.h).
// rough_fp8 is never stored. It is a faster, approximate way to read fp8 weights (see kernels/panels.h),
// which matmuls take unless float32 is the preferred compute type.
// From int4 on they are the grouped formats (see kernels/grouped.h), which are named for their codes.
// clang-format off
enum class Format {
  float32, bfloat16, bfloat12, float16, int8, fp8, rough_fp8, int4, int5, int6, grouped_int8, fp4, iq4
};
// clang-format on
enum class ScaleFormat { float32, float16, bfloat16, e4m3, e8m0, int8 };

constexpr bool has_scales(Format format) { return format >= Format::int8; }
constexpr bool is_grouped(Format format) { return format >= Format::int4; }
constexpr bool has_code_table(Format format) { return format == Format::fp4 || format == Format::iq4; }

// The next three are for the formats that can be multiplied in int8.
constexpr bool has_signed_bytes(Format format) {
  return format == Format::int8 || format == Format::grouped_int8 || format == Format::iq4;
}

// How many inputs are summed in integers. They share a scale, in the weights and in x.
constexpr int unit_inputs(Format format) { return format == Format::fp4 || format == Format::int6 ? 16 : 32; }

// What an unsigned byte is counted from. With it, a unit's sums fit in 16 bits.
constexpr int center_of(Format format) {
  if (format == Format::int5) return 16;
  if (format == Format::int6) return 32;
  return format == Format::fp4 ? 12 : 0;
}

// Preferring one also allows those before it.
enum class ComputeType { float32, int16, int8, amx };

constexpr int kPanelOutputs = 32;  // Output columns in a panel of packed weights.
constexpr int kBlockK = 128;       // Inputs in a K block. In int8 and fp8, they share a scale.

// Up to this many rows, rounding floating-point weights to integers costs more than it saves.
constexpr int kMaxFloat32Rows = 12;
constexpr int kMinAmxRows = 16;  // One AMX tile.

// ARM, and AVX-512 without VNNI, have a fast int8 but no fast int16.
inline bool allows_int16(Isa isa, ComputeType preferred) {
  return preferred == ComputeType::int8 ? has_fast_int16(isa) : preferred != ComputeType::float32;
}

// The compute type of a matmul of so many rows with weights in this format.
inline ComputeType matmul_compute_type(Isa isa, Format format, ComputeType preferred, Index rows) {
  if (format == Format::float32 || preferred == ComputeType::float32) return ComputeType::float32;
  if (is_grouped(format) && preferred >= ComputeType::int8) return ComputeType::int8;
  // int8 weights keep to int16 where that is fast: rounding x to 8 bits would double their error.
  if (!allows_int16(isa, preferred)) {
    return format == Format::int8 && isa == Isa::portable ? ComputeType::int8 : ComputeType::float32;
  }
  if (format != Format::int8 && rows <= kMaxFloat32Rows) return ComputeType::float32;
  // AMX needs codes that are exact in bfloat16, and at most one scale for each column of a K block.
  const bool suits_amx = format == Format::bfloat16 || format == Format::bfloat12 || format == Format::int8 ||
                         format == Format::fp8;
  return preferred == ComputeType::amx && suits_amx && rows >= kMinAmxRows ? ComputeType::amx
                                                                           : ComputeType::int16;
}

}  // namespace lamina
