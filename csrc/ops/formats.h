// Storage formats, and the arithmetic that a matmul uses for each.
#pragma once

#include "worker.h"

namespace lamina {

// rough_fp8 is never stored. It is a faster, approximate way to read fp8 weights (see kernels/panels.h),
// which matmuls take unless float32 is the preferred compute type.
enum class Format { float32, bfloat16, float16, int8, fp8, rough_fp8, nvfp4 };

enum class ComputeType { float32, int16, amx };

constexpr int kPanelOutputs = 32;  // Output columns in a panel of packed weights.
constexpr int kBlockK = 128;       // Inputs in a K block. In int8 and fp8, they share a scale.
constexpr int kNvfp4Block = 16;    // Inputs that share a scale in nvfp4.

// Up to this many rows, rounding floating-point weights to integers costs more than it saves.
constexpr int kMaxFloat32Rows = 12;
constexpr int kMinAmxRows = 16;  // One AMX tile.

// The compute type of a matmul of so many rows with weights in this format.
constexpr ComputeType matmul_compute_type(Format format, ComputeType preferred, Index rows) {
  if (format == Format::float32) return ComputeType::float32;
  const bool has_integer_codes = format == Format::int8 || format == Format::nvfp4;
  if (!has_integer_codes && rows <= kMaxFloat32Rows) return ComputeType::float32;
  if (preferred != ComputeType::amx) return preferred;
  // AMX needs codes that are exact in bfloat16, and at most one scale for each column of a K block.
  const bool suits_amx = format == Format::bfloat16 || format == Format::int8 || format == Format::fp8;
  return suits_amx && rows >= kMinAmxRows ? ComputeType::amx : ComputeType::int16;
}

}  // namespace lamina
