// The matmuls of float32 rows with packed weights; linear.cpp chooses among them. The GEMVs take a few rows,
// and are bound by memory bandwidth. The GEMMs take many, and are bound by arithmetic.
#pragma once

#include "packed_input.h"

namespace lamina::LAMINA_ISA {

// The float32 GEMV keeps all the sums of a panel in registers, so wider vectors allow more rows.
constexpr int max_gemv_rows(int lanes) {
  if (lanes == 16) return 8;
  if (lanes == 8) return 2;
  return 1;
}
constexpr int kMaxGemvRows = max_gemv_rows(kLanes);
constexpr int kMaxInt16GemvRows = kRegisters / 4;  // in one pass over the weights
constexpr int kMaxInt8GemvRows = 12;
constexpr int kMaxGemmRows = 192;
constexpr int kMaxStreams = 4;

// How far ahead the GEMVs prefetch, in bytes.
constexpr Index kNearPrefetch = 256;
constexpr Index kFarPrefetch = 2048;

// For the GEMVs whose streams take turns at the registers. With four, the panels would often be a power of
// two apart, and compete for the same sets of the cache.
constexpr int kMaxTurnStreams = 3;
inline Index turn_streams() { return prefers_one_stream() ? 1 : kMaxTurnStreams; }
inline Index turn_prefetch() { return prefers_one_stream() ? 8192 : 1024; }

// Receives the finished sums of one panel, [rows, kPanelOutputs], while they are still in cache.
struct Epilogue {
  virtual void operator()(Index panel, Range rows, const float* sums) const = 0;
};

// A GEMV reads several panels at once, because on most CPUs one sequential stream cannot keep enough cache
// misses in flight to saturate memory. Each stream walks adjacent panels, so that its prefetches run on from
// one into the next. A task is the index-th of `count` stretches of that walk.
struct GemvTask {
  Range panels;
  Index index, count;

  // Calls visit(panel, step, streams) for up to `max_streams` panels at once, `step` apart.
  template <class Visit>
  LAMINA_INLINE void for_each_stream_set(Index max_streams, Visit visit) const {
    const Index step = ceil_div(panels.size(), max_streams);
    const Range stretch = split_range(step, index, count);
    for (Index panel = panels.begin + stretch.begin; panel < panels.begin + stretch.end; ++panel) {
      visit(panel, step, ceil_div(panels.end - panel, step));
    }
  }
};

// Rows that are read in place, kMaxGemvRows in each pass. In every GEMV, a row's result does not depend on
// the others.
void gemv(const float* x, Index rows, Index x_stride, const PackedWeight& weight, const GemvTask& task,
          const Epilogue& epilogue);

// The same bits from bfloat12 weights, for up to kMaxGemvRows rows.
void gemv_bfloat12(const float* x, Index rows, Index x_stride, const PackedWeight& weight,
                   const GemvTask& task, const Epilogue& epilogue);

// For int8 weights, kMaxInt16GemvRows rows in each pass.
void gemv_int16(const PackedInput& x, const PackedWeight& weight, const GemvTask& task,
                const Epilogue& epilogue);

// For up to kMaxInt8GemvRows rows.
void gemv_int8(const PackedInput& x, const PackedWeight& weight, const GemvTask& task,
               const Epilogue& epilogue);

// Up to kMaxGemmRows rows times one panel. Memory is otherwise idle, so they prefetch into the next panel. In
// float32 and in int8, a row's result does not depend on the others.
using Gemm = void(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, float* scratch,
                  const Epilogue& epilogue);
Gemm gemm, gemm_int8, gemm_amx;

}  // namespace lamina::LAMINA_ISA
