// The matmul of any number of rows in int8. The weights' codes are multiplied as they are, a group at a time,
// and a tile is the integer sums that fit in registers.
#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kTileRows = 6;  // in a GEMM

// How many vectors of columns a tile has. Sharing each broadcast of x between two of them is enough.
constexpr int vectors_for(int rows) {
  if (rows == 1) return std::min(4, kPanelVectors);
  return 2 * rows <= kAccumulators ? 2 : 1;
}

// The weights of one group of inputs, read from the panel.
template <class Panel>
struct StoredGroup {
  static constexpr int kSize = std::min(Panel::kScaleInputs, kInt4Group);
  static constexpr int kWords = kSize / 4;
  static constexpr int kStripWords = Panel::kStripInputs / 4;
  static constexpr int kBytes = kSize / Panel::kStripInputs * Panel::kStripBytes;

  const std::byte* block;
  unsigned first;  // input, in the K block

  LAMINA_INLINE const std::byte* strips() const {
    return block + Panel::kBlockHeaderBytes + first / kSize * kBytes;
  }
  LAMINA_INLINE VecU32 bytes(int word, int v) const {
    return Panel::bytes(strips() + word / kStripWords * Panel::kStripBytes, word % kStripWords, v * kLanes);
  }
  LAMINA_INLINE Vec zero(int v) const { return Panel::byte_zero(block, first, v * kLanes); }
  LAMINA_INLINE Vec scale(int v) const { return Panel::byte_scale(block, first, v * kLanes); }
};

// The same with its nibbles already split, for when several tiles read it.
template <int Words>
struct UnpackedGroup {
  static constexpr int kWords = Words;

  VecU32 words[Words][kPanelVectors];
  Vec zeros[kPanelVectors], scales[kPanelVectors];

  template <class Stored>
  LAMINA_INLINE explicit UnpackedGroup(const Stored& group) {
    unrolled<kPanelVectors>([&](int v) LAMINA_ALWAYS_INLINE {
      unrolled<Words>([&](int word) LAMINA_ALWAYS_INLINE { words[word][v] = group.bytes(word, v); });
      zeros[v] = group.zero(v);
      scales[v] = group.scale(v);
    });
  }
  LAMINA_INLINE VecU32 bytes(int word, int v) const { return words[word][v]; }
  LAMINA_INLINE Vec zero(int v) const { return zeros[v]; }
  LAMINA_INLINE Vec scale(int v) const { return scales[v]; }
};

// Adds one group to the tile of sums[Rows][kPanelOutputs] that starts at vector `first`.
template <class Dot, int Rows, int Vectors, class Input, class Group>
LAMINA_INLINE void add_tile(const Input* x, const Group& group, int first, float* sums) {
  constexpr int kPairedRows = Dot::kRows == 2 ? Rows / 2 * 2 : 0;
  VecU32 acc[Rows][Vectors] = {};
  if constexpr (kPairedRows > 0) {
    unrolled<Vectors>([&](int v) LAMINA_ALWAYS_INLINE {
      VecU32 weights[Group::kWords];
      unrolled<Group::kWords>([&](int word)
                                  LAMINA_ALWAYS_INLINE { weights[word] = group.bytes(word, first + v); });
      unrolled<kPairedRows / 2>([&](int pair) LAMINA_ALWAYS_INLINE {
        const int r = 2 * pair;
        Dot::two_rows(weights, x[r].codes, x[r + 1].codes, acc[r][v], acc[r + 1][v]);
      });
    });
  }
  unrolled<Group::kWords>([&](auto word) LAMINA_ALWAYS_INLINE {
    VecU32 weights[Vectors];
    unrolled<Vectors>([&](int v) LAMINA_ALWAYS_INLINE { weights[v] = group.bytes(word, first + v); });
    unrolled<Rows * Vectors, kPairedRows * Vectors>([&](int i) LAMINA_ALWAYS_INLINE {
      const int r = i / Vectors;
      const int v = i % Vectors;
      acc[r][v] = Dot::template add<decltype(word)::value>(acc[r][v], weights[v], x[r].codes);
    });
  });
  unrolled<Vectors>([&](int v) LAMINA_ALWAYS_INLINE {
    const Vec zero = group.zero(first + v);
    const Vec scale = group.scale(first + v);
    unrolled<Rows>([&](int r) LAMINA_ALWAYS_INLINE {
      float* total = sums + r * kPanelOutputs + (first + v) * kLanes;
      const Vec centered = multiply_add(-zero, splat(x[r].sum), Dot::scale(acc[r][v], x[r].multiplier));
      store(total, multiply_add(centered, scale, load(total)));
    });
  });
}

template <class Dot, int Rows, class Input, class Group>
LAMINA_INLINE void add_rows(const Input* x, const Group& group, float* sums) {
  constexpr int kVectors = vectors_for(Rows);
#pragma GCC unroll 1
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    asm volatile("" ::: "memory");  // Or the compiler would load x once for all the tiles, and spill it.
    add_tile<Dot, Rows, kVectors>(x, group, first, sums);
  }
}

// Some panels that are read in turn, and the rows of x that they multiply.
struct Streams {
  PackedInput x;
  Range rows;
  Index inputs;
  const std::byte* first_panel;
  Index count, stride;  // in bytes
  float* sums;          // [count, rows, kPanelOutputs]
};

// `Rows` is 0 in a GEMM, whose rows take several tiles.
template <class Panel, class Dot, int Rows>
__attribute__((noinline)) void add_groups(const Streams in) {
  using Group = StoredGroup<Panel>;
  const Index rows = Rows ? Rows : in.rows.size();
  const std::byte* block = in.first_panel + Panel::kPanelHeaderBytes;
  for (Index input = 0; input < in.inputs; input += Group::kSize) {
    const auto* x = in.x.group_at<Group::kSize>(input, in.rows.begin);
    for (Index s = 0; s < in.count; ++s) {
      const Group group{block + s * in.stride, unsigned(input) % kBlockK};
      if (group.first == 0) prefetch_range<Panel::kBlockHeaderBytes>(group.block, kTurnPrefetch);
      prefetch_range<Group::kBytes>(group.strips(), kTurnPrefetch);
      float* sums = in.sums + s * rows * kPanelOutputs;
      if constexpr (Rows > 0) {
        add_rows<Dot, Rows>(x, group, sums);
      } else {
        const UnpackedGroup<Group::kWords> unpacked(group);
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
    if ((input + Group::kSize) % kBlockK == 0) block += kBlockBytes<Panel>;
  }
}

template <class Panel>
void multiply_streams(const Streams& in) {
  float* sums = in.sums;
  std::fill_n(sums, in.count * in.rows.size() * kPanelOutputs, 0.0f);
  with_dot([&](auto dot) {
    using Dot = decltype(dot);
    if (in.rows.size() > kMaxInt8GemvRows) return add_groups<Panel, Dot, 0>(in);
    with_constant<kMaxInt8GemvRows>(in.rows.size(), [&](auto rows) { add_groups<Panel, Dot, rows>(in); });
  });
  for (Index s = 0; s < in.count; ++s) {
    for (Index row = in.rows.begin; row < in.rows.end; ++row) {
      for (int column = 0; column < kPanelOutputs; column += kLanes, sums += kLanes) {
        store(sums,
              load(sums) * Panel::panel_scale(in.first_panel + s * in.stride, column) * in.x.row_scale(row));
      }
    }
  }
}

void multiply(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, Index step,
              Index streams, float* sums, const Epilogue& epilogue) {
  const std::byte* first_panel = weight.panels + panel * weight.panel_bytes;
  const Streams in{x, rows, weight.in_features, first_panel, streams, step * weight.panel_bytes, sums};
  if (weight.format == Format::int4) multiply_streams<Int4Panel>(in);
  if (weight.format == Format::nvfp4) multiply_streams<Nvfp4Panel>(in);
#if !defined(__AVX2__)  // x86's instructions take only unsigned weights.
  if (weight.format == Format::int8) multiply_streams<Int8Panel>(in);
#endif
  for (Index s = 0; s < streams; ++s)
    epilogue(panel + s * step, rows, sums + s * rows.size() * kPanelOutputs);
}

}  // namespace

void gemv_int8(const PackedInput& x, const PackedWeight& weight, const GemvTask& task,
               const Epilogue& epilogue) {
  alignas(kCacheLine) float sums[kTurnStreams * kMaxInt8GemvRows * kPanelOutputs];
  task.for_each_stream_set(kTurnStreams, [&](Index panel, Index step, Index streams) {
    multiply(x, {0, x.rows}, weight, panel, step, streams, sums, epilogue);
  });
}

void gemm_int8(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, float* scratch,
               const Epilogue& epilogue) {
  multiply(x, rows, weight, panel, 0, 1, scratch, epilogue);
}

}  // namespace lamina::LAMINA_ISA
