// Products of float32 rows with packed weights. In float32, a row's result does not depend on the other rows.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

constexpr int kFewRows = kLanes == 16 ? 8 : kLanes == 8 ? 2 : 1;
constexpr int kMaxBlockRows = 192;

// Receives the finished sums of one panel: [rows, kPanel].
struct Epilogue {
  virtual void operator()(Index panel, Range rows, const float* sums) const = 0;
};

// Up to kFewRows rows, read where they lie, times a range of panels. Memory bandwidth is the limit.
void multiply_few(const float* x, Index rows, Index x_stride, const Matrix& weight, Range panels,
                  const Epilogue& finish);

// Rows regrouped as [chunk, row, kChunk] and padded with zeros, so that a tile reads one short, dense block.
// In int16, a chunk's rows are half as many words, and their scales follow them.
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

}  // namespace lamina::LAMINA_LEVEL
