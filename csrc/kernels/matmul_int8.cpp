// The matmul of any number of rows in int8. The weights' codes are multiplied as they are, a unit at a time,
// and a tile is the integer sums that fit in registers.
#include "grouped.h"
#include "matmul.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kTileRows = 6;  // in a GEMM

// How many vectors of columns a tile has. Sharing each broadcast of x between two of them is enough.
constexpr int vectors_for(int rows) {
  if (rows == 1) return std::min(4, kPanelVectors);
  return 2 * rows <= kAccumulators ? 2 : 1;
}

// The weights of one unit, read from the panel.
template <class UnitCodes>
struct StoredUnit {
  using Codes = UnitCodes;

  const std::byte* lines;
  const Vec *scales, *offsets;

  LAMINA_INLINE VecU32 bytes(int word, int v) const { return Codes::bytes(lines, word, v * kLanes); }
};

// The same with its bytes already unpacked, for when several tiles read it.
template <class UnitCodes>
struct UnpackedUnit {
  using Codes = UnitCodes;

  VecU32 words[Codes::kWords][kPanelVectors];
  const Vec *scales, *offsets;

  LAMINA_INLINE explicit UnpackedUnit(const StoredUnit<Codes>& unit)
      : scales(unit.scales), offsets(unit.offsets) {
    unrolled<kPanelVectors>([&](int v) LAMINA_ALWAYS_INLINE {
      unrolled<Codes::kWords>([&](int word) LAMINA_ALWAYS_INLINE { words[word][v] = unit.bytes(word, v); });
    });
  }
  LAMINA_INLINE VecU32 bytes(int word, int v) const { return words[word][v]; }
};

// Adds one unit to the tile of sums[Rows][kPanelOutputs] that starts at vector `first`.
template <class Dot, int Rows, int Vectors, class Input, class Unit>
LAMINA_INLINE void add_tile(const Input* x, const Unit& unit, int first, float* sums) {
  using Codes = typename Unit::Codes;
  constexpr int kPairedRows = Dot::kRows == 2 ? Rows / 2 * 2 : 0;
  VecU32 acc[Rows][Vectors] = {};
  if constexpr (kPairedRows > 0) {
    unrolled<Vectors>([&](int v) LAMINA_ALWAYS_INLINE {
      VecU32 weights[Codes::kWords];
      unrolled<Codes::kWords>([&](int word)
                                  LAMINA_ALWAYS_INLINE { weights[word] = unit.bytes(word, first + v); });
      unrolled<kPairedRows / 2>([&](int pair) LAMINA_ALWAYS_INLINE {
        const int r = 2 * pair;
        Dot::two_rows(weights, x[r].codes, x[r + 1].codes, acc[r][v], acc[r + 1][v]);
      });
    });
  }
  unrolled<Codes::kWords>([&](auto word) LAMINA_ALWAYS_INLINE {
    VecU32 weights[Vectors];
    unrolled<Vectors>([&](int v) LAMINA_ALWAYS_INLINE { weights[v] = unit.bytes(word, first + v); });
    unrolled<Rows * Vectors, kPairedRows * Vectors>([&](int i) LAMINA_ALWAYS_INLINE {
      const int r = i / Vectors;
      const int v = i % Vectors;
      acc[r][v] = Dot::template add<decltype(word)::value>(acc[r][v], weights[v], x[r].codes);
    });
  });
  unrolled<Vectors>([&](int v) LAMINA_ALWAYS_INLINE {
    const Vec scale = unit.scales[first + v];
    const Vec offset = unit.offsets[first + v];
    unrolled<Rows>([&](int r) LAMINA_ALWAYS_INLINE {
      float* place = sums + r * kPanelOutputs + (first + v) * kLanes;
      if (Codes::kCenter || Dot::kShiftsWeights) acc[r][v] = Dot::center(acc[r][v], x[r].centering);
      Vec total = load(place);
      if (Codes::kHasOffsets) total = multiply_add(offset, splat(x[r].sum), total);
      store(place, multiply_add(Dot::scale(acc[r][v], x[r].multiplier), scale, total));
    });
  });
}

template <class Dot, int Rows, class Input, class Unit>
LAMINA_INLINE void add_rows(const Input* x, const Unit& unit, float* sums) {
  constexpr int kVectors = vectors_for(Rows);
#pragma GCC unroll 1
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    asm volatile("" ::: "memory");  // Or the compiler would load x once for all the tiles, and spill it.
    add_tile<Dot, Rows, kVectors>(x, unit, first, sums);
  }
}

// Some panels that are read in turn, and the rows of x that they multiply.
struct Streams {
  PackedInput x;
  Range rows;
  const PackedWeight& weight;
  const std::byte* first_panel;
  Index count, stride;  // in bytes
  float* sums;          // [count, rows, kPanelOutputs]
};

// `Rows` is 0 for any number of rows, which then take several tiles.
template <class Codes, class Dot, int Rows>
__attribute__((noinline)) void add_units(const Streams in) {
  const Scaling scaling = in.weight.scaling;
  const Index inputs = in.weight.in_features;
  const Index rows = Rows ? Rows : in.rows.size();
  const int group_shift = __builtin_ctz(scaling.group_size);
  const Index ahead = turn_prefetch();
  BlockScales headers[kMaxTurnStreams];
  const std::byte* lines = first_block(in.weight, in.first_panel);
  for (Index input = 0; input < inputs; input += Codes::kInputs, lines += Codes::kBytes) {
    if (input % kBlockK == 0) {
      for (Index s = 0; s < in.count; ++s) {
        const std::byte* block = lines + s * in.stride;
        for (Index line = 0; line < scaling.header_bytes; line += kCacheLine) prefetch(block, ahead + line);
        headers[s].read(in.weight, in.first_panel + s * in.stride, block);
      }
      lines += scaling.header_bytes;
    }
    const auto* x = in.x.group_at<Codes::kInputs>(input, in.rows.begin);
    const unsigned group = unsigned(input) % kBlockK >> group_shift;
    for (Index s = 0; s < in.count; ++s) {
      const StoredUnit<Codes> unit{lines + s * in.stride, headers[s].scales[group],
                                   headers[s].offsets[group]};
      prefetch_range<Codes::kBytes>(unit.lines, ahead);
      float* sums = in.sums + s * rows * kPanelOutputs;
      if constexpr (Rows > 0) {
        add_rows<Dot, Rows>(x, unit, sums);
      } else {
        const UnpackedUnit<Codes> unpacked(unit);
        Index row = 0;
        for (; row + kTileRows <= rows; row += kTileRows) {
          add_rows<Dot, kTileRows>(x + row, unpacked, sums + row * kPanelOutputs);
        }
        if (row == rows) continue;
        with_constant<kTileRows - 1>(rows - row, [&](auto count) LAMINA_ALWAYS_INLINE {
          add_rows<Dot, count>(x + row, unpacked, sums + row * kPanelOutputs);
        });
      }
    }
  }
}

// Up to this many rows have a kernel each, which unpacks the codes in registers. Each is long to compile, so
// only the most used codes have many.
template <class Codes>
constexpr int kMaxDirectRows = std::is_same_v<Codes, Int4Codes> ? kMaxInt8GemvRows : 4;

void multiply(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, Index step,
              Index streams, float* sums, const Epilogue& epilogue) {
  const std::byte* first_panel = weight.panels + panel * weight.panel_bytes;
  const Streams in{x, rows, weight, first_panel, streams, step * weight.panel_bytes, sums};
  std::fill_n(sums, streams * rows.size() * kPanelOutputs, 0.0f);
  with_codes(weight.format, [&](auto codes) {
    using Codes = decltype(codes);
    with_dot<Codes::kSigned>([&](auto dot) {
      using Dot = decltype(dot);
      if (rows.size() > kMaxDirectRows<Codes>) return add_units<Codes, Dot, 0>(in);
      with_constant<kMaxDirectRows<Codes>>(rows.size(),
                                           [&](auto count) { add_units<Codes, Dot, count>(in); });
    });
  });
  for (Index s = 0; s < streams; ++s, sums += rows.size() * kPanelOutputs) {
    for (Index row = 0; row < rows.size(); ++row) {
      for (float* sum = sums + row * kPanelOutputs; sum < sums + (row + 1) * kPanelOutputs; sum += kLanes) {
        store(sum, load(sum) * x.row_scale(rows.begin + row));
      }
    }
    epilogue(panel + s * step, rows, sums);
  }
}

}  // namespace

void gemv_int8(const PackedInput& x, const PackedWeight& weight, const GemvTask& task,
               const Epilogue& epilogue) {
  alignas(kCacheLine) float sums[kMaxTurnStreams * kMaxInt8GemvRows * kPanelOutputs];
  task.for_each_stream_set(turn_streams(), [&](Index panel, Index step, Index streams) {
    multiply(x, {0, x.rows}, weight, panel, step, streams, sums, epilogue);
  });
}

void gemm_int8(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, float* scratch,
               const Epilogue& epilogue) {
  multiply(x, rows, weight, panel, 0, 1, scratch, epilogue);
}

}  // namespace lamina::LAMINA_ISA
