// x as the matmuls read it: rounded to their compute type once, for all the threads.
#pragma once

#include "dot_int8.h"
#include "kernel.h"

namespace lamina::LAMINA_ISA {

// One row of x, in the order that the weights have.
struct InputRow {
  const float* data;
  const std::int32_t* order;  // optional: see PackedWeight::input_order
  Index inputs;
};

// input = code * multiplier * the row's scale
template <int Size>
struct Int8Group {
  std::int8_t codes[Size];  // Each four are in the order 0 2 1 3, as int8 weights are.
  Multiplier multiplier;
  float sum;  // of code * multiplier, by which an offset is multiplied
  Centering centering;
};

// It is padded with zeros, and the rows of a few inputs are adjacent, so that a kernel reads short, dense
// pieces of memory.
//
//   float32  [K block, row, kBlockK]
//   int16    the same in half the room, with each K block's scales after its rows
//   amx      the same in split bfloat16
//   int8     each row's scale, and then Int8Group [group, row]
struct PackedInput {
  float* data;
  Index rows;
  ComputeType compute_type;

  // `input` is the first of a K block.
  float* at(Index input, Index row) const {
    return data + input * rows + row * kBlockK / (compute_type == ComputeType::int16 ? 2 : 1);
  }
  float* scale_at(Index input, Index row) const { return data + input * rows + rows * kBlockK / 2 + row; }

  float& row_scale(Index row) const { return data[row]; }
  template <int Size>
  Int8Group<Size>* group_at(Index input, Index row) const {
    return reinterpret_cast<Int8Group<Size>*>(data + rows) + input / Size * rows + row;
  }

  void pack_row(Index row, const InputRow& x, const PackedWeight& weight) const;
};

}  // namespace lamina::LAMINA_ISA
