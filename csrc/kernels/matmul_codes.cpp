// Products of a few rows with int8 or nvfp4 weights, whose codes multiply as the integers that they are. That
// takes half the instructions of widening them to float32, or fewer, and leaves memory as the limit.
#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kPanelVectors = kPanel / kLanes, kMostStreams = 4;

// Rows in 16-bit integers. Each chunk is scaled by its peak, so an input is off by 2e-5 of that at most.
struct ShortRows {
  std::int16_t* codes;  // [chunks, kCodeRows, kChunk]
  float* scales;        // [chunks, kCodeRows]

  ShortRows(const float* x, Index rows, Index x_stride, Index inputs, float* scratch)
      : codes(reinterpret_cast<std::int16_t*>(scratch)),
        scales(scratch + round_up(inputs, kChunk) * kCodeRows / 2) {
    for (Index row = 0; row < rows; ++row) {
      for (Index first = 0; first < inputs; first += kChunk) {
        const RowChunk chunk(x + row * x_stride + first, inputs - first);
        const Index at = first / kChunk * kCodeRows + row;
        chunk.store_integers(codes + at * kChunk, scales[at] = chunk.peak() / 32767);
      }
    }
  }
};

constexpr int kTurn = 64;  // Inputs that one panel gets before the next stream's turn.

// sums[Rows][Vectors] += the block of `groups` groups from input `first` of a chunk, from `column` on
template <class Panel, int Rows, int Vectors>
LAMINA_INLINE void add_block(const std::int16_t* x, const std::byte* chunk, int first, int groups, int column,
                             Vec (&sums)[Rows][Vectors]) {
  Bits acc[Rows][Vectors];
  const auto add_group = [&](int index, bool starts) LAMINA_INLINED {
    const std::byte* group = chunk + Panel::kHeader + (first / Panel::kDepth + index) * Panel::kBytes;
    if (column == 0) prefetch(group, kFarPrefetch), prefetch(group, kFarPrefetch + kLine);
    unrolled<Vectors * Panel::kDepth / 2>([&](int i) LAMINA_INLINED {
      const int v = i / (Panel::kDepth / 2), pair = i % (Panel::kDepth / 2);
      const Bits w = Panel::pair(group, pair, column + v * kLanes);
      unrolled<Rows>([&](int r) LAMINA_INLINED {
        const Bits inputs =
            Bits{} + load<std::uint32_t>(x + r * kChunk + first + index * Panel::kDepth + 2 * pair);
        acc[r][v] = starts && pair == 0 ? multiply_pairs(inputs, w) : add_pairs(acc[r][v], inputs, w);
      });
    });
  };
  add_group(0, true);
#pragma GCC unroll 2
  for (int index = 1; index < groups; ++index) add_group(index, false);
  unrolled<Vectors * Rows>([&](int i) LAMINA_INLINED {
    const int v = i / Rows, r = i % Rows;
    sums[r][v] +=
        __builtin_convertvector((Ints)acc[r][v], Vec) * Panel::pair_scale(chunk, first, column + v * kLanes);
  });
}

// totals[Rows][kPanel] += inputs [first, end) of a chunk
template <class Panel, int Rows>
LAMINA_INLINE void add_turn(const std::int16_t* x, const float* x_scales, const std::byte* chunk, int first,
                            int end, float* totals) {
  constexpr int kFitting = kRegisters / 2 / Rows, kBlock = std::min(Panel::kBlock, kTurn);
  constexpr int kVectors = std::min(kFitting >= 4 ? 4 : kFitting >= 2 ? 2 : 1, kPanelVectors);
  unrolled<kPanelVectors / kVectors>([&](int part) LAMINA_INLINED {
    const int column = part * kVectors * kLanes;
    Vec sums[Rows][kVectors] = {};
    int at = first;
#pragma GCC unroll 1
    for (; kBlock < kTurn && at + kBlock <= end; at += kBlock)
      add_block<Panel>(x, chunk, at, kBlock / Panel::kDepth, column, sums);
    if (kBlock == kTurn || __builtin_expect(at < end, 0))
      add_block<Panel>(x, chunk, at, ceil_div(end - at, Panel::kDepth), column, sums);
    unrolled<kVectors * Rows>([&](int i) LAMINA_INLINED {
      float* total = totals + i % Rows * kPanel + column + i / Rows * kLanes;
      store(total, load(total) + sums[i % Rows][i / Rows] * x_scales[i % Rows]);
    });
  });
}

// sums[stream][row] = x[row] . the panel at `panel + stream * stream_bytes`
template <class Panel, int Rows>
void stream_codes(const ShortRows& x, Index inputs, const std::byte* panel, Index stream_bytes, Index streams,
                  float* sums) {
  std::fill_n(sums, streams * Rows * kPanel, 0.0f);
  for (Index index = 0; index * kChunk < inputs; ++index) {
    const std::byte* chunk = panel + Panel::kPanelHeader + index * kChunkBytes<Panel>;
    const int depth = std::min<Index>(kChunk, inputs - index * kChunk);
    for (int line = 0; line < Panel::kHeader; line += kLine) {
      for (Index s = 0; s < streams; ++s) prefetch(chunk, s * stream_bytes + line + kFarPrefetch);
    }
    for (int first = 0; first < depth; first += kTurn) {
      for (Index s = 0; s < streams; ++s) {
        add_turn<Panel, Rows>(x.codes + index * kCodeRows * kChunk, x.scales + index * kCodeRows,
                              chunk + s * stream_bytes, first, std::min(first + kTurn, depth),
                              sums + s * Rows * kPanel);
      }
    }
  }
  for (Index i = 0; i < streams * Rows * kPanel; i += kLanes) {
    store(sums + i,
          load(sums + i) * Panel::pair_gain(panel + i / (Rows * kPanel) * stream_bytes, i % kPanel));
  }
}

template <class Panel>
void stream_range(const ShortRows& x, Range rows, const Matrix& weight, Range panels,
                  const Epilogue& finish) {
  alignas(kLine) float sums[kMostStreams * kCodeRows * kPanel];
  in_streams(panels, kMostStreams, [&](Index panel, Index step, Index streams) {
    with_constant<kCodeRows>(rows.size(), [&](auto count) {
      stream_codes<Panel, count>(x, weight.inputs, weight.panels + panel * weight.panel_bytes,
                                 step * weight.panel_bytes, streams, sums);
    });
    for (Index s = 0; s < streams; ++s) finish(panel + s * step, rows, sums + s * rows.size() * kPanel);
  });
}

}  // namespace

bool multiplies_codes(const Matrix& weight) {
  const bool rows_fit = round_up(weight.inputs, kChunk) * kCodeRows <= kScratchFloats;
  return rows_fit && (weight.format == Format::int8 || weight.format == Format::nvfp4);
}

void multiply_codes(const float* x, Index rows, Index x_stride, const Matrix& weight, Range panels,
                    float* scratch, const Epilogue& finish) {
  const auto stream = weight.format == Format::int8 ? stream_range<Int8Panel> : stream_range<Nvfp4Panel>;
  for (Index part = 0, parts = ceil_div(rows, kCodeRows); part < parts; ++part) {
    const Range own = piece(rows, part, parts);
    stream({x + own.begin * x_stride, own.size(), x_stride, weight.inputs, scratch}, own, weight, panels,
           finish);
  }
}

}  // namespace lamina::LAMINA_LEVEL
