// The matmul of a few rows with int8 or nvfp4 weights, whose codes are multiplied as integers. That takes at
// most half the instructions of widening them to float32, which leaves memory bandwidth as the limit.
#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kMaxStreams = 4;
constexpr int kTurnInputs = 64;  // The streams take turns, each multiplying this many inputs.

// x in int16. Each K block of a row is scaled by its amax, so an input is off by at most 2e-5 of that.
struct Int16Input {
  std::int16_t* codes;  // [K blocks, kMaxInt16GemvRows, kBlockK]
  float* scales;        // [K blocks, kMaxInt16GemvRows]

  Int16Input(const float* x, Index rows, Index x_stride, Index inputs, float* scratch)
      : codes(reinterpret_cast<std::int16_t*>(scratch)),
        scales(scratch + round_up(inputs, kBlockK) * kMaxInt16GemvRows / 2) {
    for (Index row = 0; row < rows; ++row) {
      for (Index first = 0; first < inputs; first += kBlockK) {
        const InputBlock block(x + row * x_stride + first, inputs - first);
        const Index index = first / kBlockK * kMaxInt16GemvRows + row;
        const float scale = block.amax() / 32767;
        scales[index] = scale;
        block.store_int16(codes + index * kBlockK, scale);
      }
    }
  }
};

// Adds `strips` strips that share a weight scale, from input `first` of a K block, to the sums from `column`
// on.
template <class Panel, int Rows, int Vectors>
LAMINA_INLINE void add_strips(const std::int16_t* x, const std::byte* block, int first, int strips,
                              int column, Vec (&sums)[Rows][Vectors]) {
  constexpr int kPairs = Panel::kStripInputs / 2;
  VecU32 acc[Rows][Vectors];
  // The first multiplication sets the accumulators, which saves zeroing them and one addition.
  const auto add_strip = [&](int index, bool is_first) LAMINA_ALWAYS_INLINE {
    const std::byte* strip =
        block + Panel::kBlockHeaderBytes + (first / Panel::kStripInputs + index) * Panel::kStripBytes;
    if (column == 0) {
      prefetch(strip, kFarPrefetch);
      prefetch(strip, kFarPrefetch + kCacheLine);
    }
    unrolled<Vectors * kPairs>([&](int i) LAMINA_ALWAYS_INLINE {
      const int v = i / kPairs;
      const int pair = i % kPairs;
      const VecU32 w = Panel::int16_pair(strip, pair, column + v * kLanes);
      unrolled<Rows>([&](int r) LAMINA_ALWAYS_INLINE {
        const VecU32 inputs =
            VecU32{} + load<std::uint32_t>(x + r * kBlockK + first + index * Panel::kStripInputs + 2 * pair);
        acc[r][v] = is_first && pair == 0 ? mul_int16(inputs, w) : madd_int16(acc[r][v], inputs, w);
      });
    });
  };
  add_strip(0, true);
#pragma GCC unroll 2
  for (int index = 1; index < strips; ++index) add_strip(index, false);
  unrolled<Vectors * Rows>([&](int i) LAMINA_ALWAYS_INLINE {
    const int v = i / Rows;
    const int r = i % Rows;
    sums[r][v] += __builtin_convertvector((VecI32)acc[r][v], Vec) *
                  Panel::int16_scale(block, first, column + v * kLanes);
  });
}

// How many vectors of columns to multiply at once, so that the accumulators take at most half the registers.
constexpr int vectors_for(int rows) {
  const int room = kRegisters / 2 / rows;
  if (room >= 4) return 4;
  if (room >= 2) return 2;
  return 1;
}

// One stream's turn: adds inputs [first, end) of a K block to totals[Rows][kPanelOutputs].
template <class Panel, int Rows>
LAMINA_INLINE void add_turn(const std::int16_t* x, const float* x_scales, const std::byte* block, int first,
                            int end, float* totals) {
  constexpr int kStep = std::min(Panel::kScaleInputs, kTurnInputs);
  constexpr int kVectors = std::min(vectors_for(Rows), kPanelVectors);
  unrolled<kPanelVectors / kVectors>([&](int part) LAMINA_ALWAYS_INLINE {
    const int column = part * kVectors * kLanes;
    Vec sums[Rows][kVectors] = {};
    int input = first;
    if constexpr (kStep < kTurnInputs) {
#pragma GCC unroll 1
      for (; input + kStep <= end; input += kStep) {
        add_strips<Panel>(x, block, input, kStep / Panel::kStripInputs, column, sums);
      }
    }
    // What is left: the whole turn if it has one scale, and otherwise only a partial step at the end of K.
    if (kStep == kTurnInputs || __builtin_expect(input < end, 0)) {
      add_strips<Panel>(x, block, input, ceil_div(end - input, Panel::kStripInputs), column, sums);
    }
    unrolled<kVectors * Rows>([&](int i) LAMINA_ALWAYS_INLINE {
      const int v = i / Rows;
      const int r = i % Rows;
      float* total = totals + r * kPanelOutputs + column + v * kLanes;
      store(total, load(total) + sums[r][v] * x_scales[r]);
    });
  });
}

// sums[stream][row] = x[row] @ the panel at `panel + stream * stream_bytes`
template <class Panel, int Rows>
void multiply_streams(const Int16Input& x, Index inputs, const std::byte* panel, Index stream_bytes,
                      Index streams, float* sums) {
  std::fill_n(sums, streams * Rows * kPanelOutputs, 0.0f);
  for (Index index = 0; index * kBlockK < inputs; ++index) {
    const std::byte* block = panel + Panel::kPanelHeaderBytes + index * kBlockBytes<Panel>;
    const int block_inputs = std::min<Index>(kBlockK, inputs - index * kBlockK);
    for (int line = 0; line < Panel::kBlockHeaderBytes; line += kCacheLine) {
      for (Index s = 0; s < streams; ++s) prefetch(block, s * stream_bytes + line + kFarPrefetch);
    }
    for (int first = 0; first < block_inputs; first += kTurnInputs) {
      for (Index s = 0; s < streams; ++s) {
        add_turn<Panel, Rows>(x.codes + index * kMaxInt16GemvRows * kBlockK,
                              x.scales + index * kMaxInt16GemvRows, block + s * stream_bytes, first,
                              std::min(first + kTurnInputs, block_inputs), sums + s * Rows * kPanelOutputs);
      }
    }
  }
  for (Index i = 0; i < streams * Rows * kPanelOutputs; i += kLanes) {
    const Index stream = i / (Rows * kPanelOutputs);
    store(sums + i,
          load(sums + i) * Panel::int16_panel_scale(panel + stream * stream_bytes, i % kPanelOutputs));
  }
}

template <class Panel>
void multiply_panels(const Int16Input& x, Range rows, const PackedWeight& weight, Range panels,
                     const Epilogue& epilogue) {
  alignas(kCacheLine) float sums[kMaxStreams * kMaxInt16GemvRows * kPanelOutputs];
  for_each_stream_set(panels, kMaxStreams, [&](Index panel, Index step, Index streams) {
    with_constant<kMaxInt16GemvRows>(rows.size(), [&](auto count) {
      multiply_streams<Panel, count>(x, weight.in_features, weight.panels + panel * weight.panel_bytes,
                                     step * weight.panel_bytes, streams, sums);
    });
    for (Index s = 0; s < streams; ++s) {
      epilogue(panel + s * step, rows, sums + s * rows.size() * kPanelOutputs);
    }
  });
}

// Null for a format whose codes are not integers.
auto multiply_panels_for(Format format) -> decltype(&multiply_panels<Int8Panel>) {
  if (format == Format::int8) return multiply_panels<Int8Panel>;
  if (format == Format::nvfp4) return multiply_panels<Nvfp4Panel>;
  return nullptr;
}

}  // namespace

bool supports_gemv_int16(const PackedWeight& weight) {
  const bool fits_scratch = round_up(weight.in_features, kBlockK) * kMaxInt16GemvRows <= kScratchFloats;
  return fits_scratch && multiply_panels_for(weight.format);
}

void gemv_int16(const float* x, Index rows, Index x_stride, const PackedWeight& weight, Range panels,
                float* scratch, const Epilogue& epilogue) {
  const auto multiply = multiply_panels_for(weight.format);
  const Index passes = ceil_div(rows, kMaxInt16GemvRows);
  for (Index pass = 0; pass < passes; ++pass) {
    const Range part = split_range(rows, pass, passes);
    const Int16Input input(x + part.begin * x_stride, part.size(), x_stride, weight.in_features, scratch);
    multiply(input, part, weight, panels, epilogue);
  }
}

}  // namespace lamina::LAMINA_ISA
