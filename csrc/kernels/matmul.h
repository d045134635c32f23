// The matmuls of float32 rows with packed weights; linear.cpp chooses among them. The GEMVs take a few rows,
// and are bound by memory bandwidth. The GEMMs take many, and are bound by arithmetic.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_ISA {

// The float32 GEMV keeps all the sums of a panel in registers, so wider vectors allow more rows.
constexpr int max_gemv_rows(int lanes) {
  if (lanes == 16) return 8;
  if (lanes == 8) return 2;
  return 1;
}
constexpr int kMaxGemvRows = max_gemv_rows(kLanes);
constexpr int kMaxInt16GemvRows = 8;  // in one pass over the weights
constexpr int kMaxGemmRows = 192;

// How far ahead the GEMVs prefetch, in bytes.
constexpr Index kNearPrefetch = 256;
constexpr Index kFarPrefetch = 2048;

// Receives the finished sums of one panel, [rows, kPanelOutputs], while they are still in cache.
struct Epilogue {
  virtual void operator()(Index panel, Range rows, const float* sums) const = 0;
};

// Rows that are read in place, kMaxGemvRows in each pass, times a range of panels. A row's result does not
// depend on the others.
void gemv(const float* x, Index rows, Index x_stride, const PackedWeight& weight, Range panels,
          const Epilogue& epilogue);

// The same in 16-bit integers.
bool supports_gemv_int16(const PackedWeight& weight);
void gemv_int16(const float* x, Index rows, Index x_stride, const PackedWeight& weight, Range panels,
                float* scratch, const Epilogue& epilogue);

// Calls visit(panel, step, streams) for up to `max_streams` panels at once, `step` apart, because one
// sequential stream cannot keep enough cache misses in flight to saturate memory. Each stream walks adjacent
// panels, so that its prefetches run on from one into the next.
template <class Visit>
LAMINA_INLINE void for_each_stream_set(Range panels, Index max_streams, Visit visit) {
  const Index step = ceil_div(panels.size(), max_streams);
  for (Index panel = panels.begin; panel < panels.begin + step; ++panel) {
    visit(panel, step, ceil_div(panels.end - panel, step));
  }
}

// One K block of one row of x, padded with zeros.
struct InputBlock {
  static constexpr int kVectors = kBlockK / kLanes;
  Vec vectors[kVectors];

  LAMINA_INLINE InputBlock(const float* x, Index inputs) {
    if (inputs < kBlockK) {
      std::memset(vectors, 0, sizeof vectors);
      std::memcpy(vectors, x, inputs * sizeof *x);
    } else {
      for (int v = 0; v < kVectors; ++v) vectors[v] = load(x + v * kLanes);
    }
  }

  // These two become scales, so neither is ever zero, and a NaN among the inputs makes both NaN.
  LAMINA_INLINE float l2_norm() const {
    Vec squares[2] = {};
    for (int v = 0; v < kVectors; ++v) squares[v % 2] += vectors[v] * vectors[v];
    return __builtin_sqrtf(reduce_sum(squares[0] + squares[1]) + 1e-36f);
  }
  LAMINA_INLINE float amax() const {
    Vec maxima = splat(1e-30f);
    Vec nan_or_zero{};
    for (const Vec& x : vectors) {
      maxima = max(abs(x), maxima);
      nan_or_zero += x * 0.0f;
    }
    return reduce_max(maxima) + reduce_sum(nan_or_zero);
  }

  LAMINA_INLINE void store_int16(void* to, float scale) const {
    const float inverse_scale = 1 / scale;
    for (int v = 0; v < kVectors; ++v) {
      const VecU32 rounded = (VecU32)(vectors[v] * inverse_scale + kRoundingMagic);
      store(static_cast<VecU16*>(to) + v, __builtin_convertvector(rounded, VecU16));
    }
  }

  // The inputs in bfloat16, followed by their rounding errors in bfloat16.
  LAMINA_INLINE void store_split_bfloat16(void* to) const {
    for (int v = 0; v < kVectors; ++v) {
      const VecU16 high = to_bfloat16(vectors[v]);
      store(static_cast<VecU16*>(to) + v, high);
      store(static_cast<VecU16*>(to) + kVectors + v, to_bfloat16(vectors[v] - from_bfloat16(high)));
    }
  }
};

// x repacked as [K block, row, kBlockK] and padded with zeros, so that a GEMM tile reads one short, dense
// piece of memory. In int16, a K block's rows take half the room, and their scales follow them. For AMX, a
// row is in split bfloat16. `input` is always the first of a K block.
struct PackedInput {
  float* data;
  Index rows, inputs;
  ComputeType compute_type;

  float* at(Index input, Index row) const {
    return data + input * rows + row * kBlockK / (compute_type == ComputeType::int16 ? 2 : 1);
  }
  float* scale_at(Index input, Index row) const { return data + input * rows + rows * kBlockK / 2 + row; }
  void pack_row(Index row, const float* x) const;
};

// Up to kMaxGemmRows rows times one panel. Memory is otherwise idle, so it prefetches `next_panel`, the one
// that the caller will ask for afterwards. In float32, a row's result does not depend on the others.
void gemm(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, Index next_panel,
          float* scratch, const Epilogue& epilogue);

// The same on AMX.
void gemm_amx(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, Index next_panel,
              float* scratch, const Epilogue& epilogue);

}  // namespace lamina::LAMINA_ISA
