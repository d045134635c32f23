// The two matmuls of attention for many queries, in float32 or in int16. Each query has a lane of its own, so
// both broadcast cache entries in the order they are stored.
//
//   Q @ K.T (IsQK):  out[key] = entries[key, :] @ b
//   P @ V:           out[channel] = rescale * out[channel] + entries[:, channel] @ b
//
// The rows of b and of out are kTileQueries wide. In int16, a word holds two adjacent terms of the sum.
#pragma once

#include "attention.h"
#include "dot_int8.h"

namespace lamina::LAMINA_ISA {

constexpr int kQueryVectors = kTileQueries / kLanes;

struct Operand {
  const float* words;
  const float* scales = nullptr;  // in int16: one for each key, channel or query
};

// Rounds floats [rows, width] to int16 [rows / 2, width, 2], with a scale for each column.
LAMINA_INLINE void columns_to_int16(const float* from, Index rows, Index width, float* words, float* scales) {
  for (Index column = 0; column < width; column += kLanes) {
    const Index count = width - column;
    const auto read = [&](Index row)
                          LAMINA_ALWAYS_INLINE { return load(from + row * width + column, count); };
    Vec squares[4] = {splat(1e-36f), splat(1e-36f), splat(1e-36f), splat(1e-36f)};  // never zero or subnormal
    Index row = 0;
    for (; row + 4 <= rows; row += 4)
      unrolled<4>([&](int i) { squares[i] += read(row + i) * read(row + i); });
    for (; row < rows; ++row) squares[0] += read(row) * read(row);
    const Vec scale = sqrt(squares[0] + squares[1] + squares[2] + squares[3]) * (1 / kInt16Norm);
    store(scales + column, scale, count);
    const Vec inverse = 1.0f / scale;
#pragma GCC unroll 4
    for (row = 0; row + 2 <= rows; row += 2) {
      store(words + row / 2 * width + column, to_int16x2(read(row) * inverse, read(row + 1) * inverse),
            count);
    }
    if (row < rows) store(words + row / 2 * width + column, to_int16x2(read(row) * inverse, Vec{}), count);
  }
}

// Rounds floats [rows, width] to int16 of the same shape, with a scale for each row. `width` is whole
// vectors.
inline void rows_to_int16(const float* from, Index rows, Index width, float* words, float* scales) {
  for (Index row = 0; row < rows; ++row) {
    Vec squares = splat(1e-36f);
    for (Index i = row * width; i < (row + 1) * width; i += kLanes)
      squares += load(from + i) * load(from + i);
    scales[row] = __builtin_sqrtf(reduce_sum(squares)) * (1 / kInt16Norm);
  }
  for (Index row = 0; row < rows; ++row) {
    const float inverse = 1 / scales[row];
    for (Index i = row * width; i < (row + 1) * width; i += kLanes)
      store(words + i / 2, to_int16(load(from + i) * inverse));
  }
}

template <bool IsQK, bool IsInt16, int Rows>
LAMINA_INLINE void multiply_tile(Operand entries, Index stride, Operand b, Index inner, const Vec* rescale,
                                 float* out) {
  std::conditional_t<IsInt16, VecU32, Vec> acc[Rows][kQueryVectors] = {};
  const auto for_each_sum = [&](auto body) LAMINA_ALWAYS_INLINE {
    unrolled<Rows * kQueryVectors>([&](int i)
                                       LAMINA_ALWAYS_INLINE { body(i / kQueryVectors, i % kQueryVectors); });
  };
  const auto earlier = [&](int r, int v) LAMINA_ALWAYS_INLINE {
    return IsQK ? Vec{} : rescale[v] * load(out + r * kTileQueries + v * kLanes);
  };
  if constexpr (!IsInt16) for_each_sum([&](int r, int v) { acc[r][v] = earlier(r, v); });
#pragma GCC unroll 8
  for (Index i = 0; i < inner; ++i, entries.words += IsQK ? 1 : stride, b.words += kTileQueries) {
    for_each_sum([&](int r, int v) LAMINA_ALWAYS_INLINE {
      const float* entry = entries.words + (IsQK ? r * stride : r);
      if constexpr (IsInt16) {
        acc[r][v] = madd_int16(acc[r][v], broadcast_word(entry), load<VecU32>(b.words + v * kLanes));
      } else {
        acc[r][v] += *entry * load(b.words + v * kLanes);
      }
    });
  }
  for_each_sum([&](int r, int v) LAMINA_ALWAYS_INLINE {
    Vec result;
    if constexpr (IsInt16) {
      result =
          __builtin_convertvector((VecI32)acc[r][v], Vec) * (entries.scales[r] * load(b.scales + v * kLanes));
      if (!IsQK) result += earlier(r, v);
    } else {
      result = acc[r][v];
    }
    store(out + r * kTileQueries + v * kLanes, result);
  });
}

// The tiles get near-equal numbers of rows: a last one of a few would have too few independent sums to hide a
// multiply-add's latency.
template <bool IsQK, bool IsInt16>
__attribute__((noinline)) void matmul(Operand entries, Index dim, Index keys, Operand b, const Vec* rescale,
                                      float* out) {
  constexpr int kTileRows = kAccumulators / kQueryVectors;
  const Index rows = IsQK ? keys : dim;
  const Index inner = ceil_div(IsQK ? dim : keys, IsInt16 ? 2 : 1);
  const Index stride = IsQK ? inner : dim;
  const Index tiles = ceil_div(rows, kTileRows);
  const Index min_rows = rows / tiles;
  const Index taller_tiles = rows - min_rows * tiles;
  for (Index t = 0; t < tiles; ++t) {
    with_constant<kTileRows>(min_rows + (t < taller_tiles ? 1 : 0), [&](auto count) {
      multiply_tile<IsQK, IsInt16, count>(entries, stride, b, inner, rescale, out);
      entries.words += IsQK ? count * stride : count;
      if (IsInt16) entries.scales += count;
      out += count * kTileQueries;
    });
  }
}

}  // namespace lamina::LAMINA_ISA
