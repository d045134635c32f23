// Products of float32 rows with packed weights. In float32, a row's result does not depend on the other rows.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

constexpr int kFewRows = kLanes == 16 ? 8 : kLanes == 8 ? 2 : 1;
constexpr int kCodeRows = 8;  // that multiply_codes takes in one pass over the weights
constexpr int kMaxBlockRows = 192;
constexpr Index kNearPrefetch = 256, kFarPrefetch = 2048;  // bytes ahead

// Receives the finished sums of one panel: [rows, kPanel].
struct Epilogue {
  virtual void operator()(Index panel, Range rows, const float* sums) const = 0;
};

// Up to kFewRows rows, read where they lie, times a range of panels. Memory bandwidth is the limit.
void multiply_few(const float* x, Index rows, Index x_stride, const Matrix& weight, Range panels,
                  const Epilogue& finish);

// Likewise any number of rows, in integers. A row's result does not depend on the others.
bool multiplies_codes(const Matrix& weight);
void multiply_codes(const float* x, Index rows, Index x_stride, const Matrix& weight, Range panels,
                    float* scratch, const Epilogue& finish);

// Calls visit(panel, step, streams) for up to `most` panels at once, `step` apart: one stream cannot keep
// enough cache misses in flight. Each walks adjacent panels, so that its prefetches run on from one into the
// next.
template <class Visit>
LAMINA_INLINE void in_streams(Range panels, Index most, Visit visit) {
  const Index step = ceil_div(panels.size(), most);
  for (Index panel = panels.begin; panel < panels.begin + step; ++panel) {
    visit(panel, step, ceil_div(panels.end - panel, step));
  }
}

// kChunk inputs of a row, padded with zeros.
struct RowChunk {
  Vec parts[kChunk / kLanes];

  LAMINA_INLINE RowChunk(const float* x, Index inputs) {
    if (inputs < kChunk)
      std::memset(parts, 0, sizeof parts), std::memcpy(parts, x, inputs * sizeof *x);
    else
      for (int v = 0; v < kChunk / kLanes; ++v) parts[v] = load(x + v * kLanes);
  }

  // Neither is ever zero, and a NaN among the inputs makes both NaN.
  LAMINA_INLINE float length() const {
    Vec squares[2] = {};
    for (int v = 0; v < kChunk / kLanes; ++v) squares[v % 2] += parts[v] * parts[v];
    return __builtin_sqrtf(sum(squares[0] + squares[1]) + 1e-36f);
  }
  LAMINA_INLINE float peak() const {
    Vec peaks = splat(1e-30f), nans{};
    for (const Vec& part : parts) peaks = max(abs(part), peaks), nans += part * 0.0f;
    return largest(peaks) + sum(nans);
  }

  LAMINA_INLINE void store_integers(void* to, float scale) const {
    const float gain = 1 / scale;
    for (int v = 0; v < kChunk / kLanes; ++v) {
      store(static_cast<Halves*>(to) + v,
            __builtin_convertvector((Bits)(parts[v] * gain + kRounder), Halves));
    }
  }

  LAMINA_INLINE void store_two_terms(void* to) const {
    for (int v = 0; v < kChunk / kLanes; ++v) {
      const Halves first = to_bfloat16(parts[v]);
      store(static_cast<Halves*>(to) + v, first);
      store(static_cast<Halves*>(to) + kChunk / kLanes + v, to_bfloat16(parts[v] - from_bfloat16(first)));
    }
  }
};

// Rows regrouped as [chunk, row, kChunk] and padded with zeros, so that a tile reads one short, dense block.
// In int16, a chunk's rows are half as many words, and their scales follow them. For AMX, a row is its
// inputs in bfloat16, and then what that left over.
struct ChunkedRows {
  float* data;
  Index rows, inputs;
  Dot dot;

  float* at(Index input, Index row) const {
    return data + input * rows + row * kChunk / (dot == Dot::int16 ? 2 : 1);
  }
  float* scale_at(Index input, Index row) const { return data + input * rows + rows * kChunk / 2 + row; }
  void write(Index row, const float* x) const;
};

// Up to kMaxBlockRows rows times one panel. Arithmetic is the limit, so `next`, the panel that the caller
// will ask for afterwards, is fetched meanwhile.
void multiply_block(const ChunkedRows& x, Range rows, const Matrix& weight, Index panel, Index next,
                    float* scratch, const Epilogue& finish);

// The same on AMX.
bool multiplies_tiles(const Matrix& weight, Index rows);
void multiply_tiles(const ChunkedRows& x, Range rows, const Matrix& weight, Index panel, Index next,
                    float* scratch, const Epilogue& finish);

}  // namespace lamina::LAMINA_LEVEL
