// Every path adds a row's products in input order, so its result does not depend on the other rows.
#include "matmul.h"

#include "panels.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kPrefetchBytes = 2048;
constexpr int kTileVectors = 2, kTileRows = kAccumulators / kTileVectors;

// Several panels at once: one stream cannot keep enough cache misses in flight.
constexpr int streams_for(int rows) { return std::clamp(kRegisters / 2 / (rows * kPanelVectors), 1, 4); }

// sums[stream][row] = x[row] . the panel at `group + stream * stream_bytes`
template <class Panel, int Rows, int Streams>
void stream_panels(const float* x, Index x_stride, Index inputs, const std::byte* group, Index stream_bytes,
                   float* sums) {
  Vec acc[Streams][Rows][kPanelVectors] = {};
  const auto add_input = [&](Index first, int input) __attribute__((always_inline)) {
    for (int s = 0; s < Streams; ++s) {
#pragma GCC unroll 8
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec w = Panel::widen(group + s * stream_bytes, input, v * kLanes);
#pragma GCC unroll 12
        for (int r = 0; r < Rows; ++r) acc[s][r][v] += x[r * x_stride + first + input] * w;
      }
    }
  };
  Index first = 0;
  for (; first + Panel::kDepth <= inputs; first += Panel::kDepth, group += Panel::kBytes) {
    for (int s = 0; s < Streams; ++s) {
      for (int line = 0; line < Panel::kBytes; line += kLine)
        prefetch(group, s * stream_bytes + line + kPrefetchBytes);
    }
    unrolled<Panel::kDepth>([&](int input) __attribute__((always_inline)) { add_input(first, input); });
  }
  unrolled<Panel::kDepth - 1>([&](int input) __attribute__((always_inline)) {
    if (first + input < inputs) add_input(first, input);
  });
  unrolled<Streams * Rows * kPanelVectors>([&](int i) __attribute__((always_inline)) {
    store(sums + i * kLanes, acc[i / (Rows * kPanelVectors)][i / kPanelVectors % Rows][i % kPanelVectors]);
  });
}

template <class Panel, int Rows>
void stream_range(const float* x, Index x_stride, const Matrix& weight, Range panels,
                  const Epilogue& finish) {
  // Each stream walks adjacent panels, so that its prefetches run on from one into the next.
  constexpr int kStreams = streams_for(Rows);
  const Index rounds = ceil_div(panels.size(), kStreams);
  alignas(kLine) float sums[kStreams * Rows * kPanel];
  for (Index panel = panels.begin; panel < panels.begin + rounds; ++panel) {
    const Index streams = ceil_div(panels.end - panel, rounds);
    with_constant<kStreams>(streams, [&](auto count) {
      stream_panels<Panel, Rows, count>(x, x_stride, weight.inputs,
                                        weight.panels + panel * weight.panel_bytes,
                                        rounds * weight.panel_bytes, sums);
    });
    for (Index s = 0; s < streams; ++s) finish(panel + s * rounds, {0, Rows}, sums + s * Rows * kPanel);
  }
}

// Spreads the prefetches of the next chunk over the arithmetic of this one.
struct Lookahead {
  const std::byte* base;
  Index offset, step;
};

// sums[Rows][kTileVectors] += x[Rows][depth] . groups, from `column` of the panel
template <class Panel, int Rows>
void tile(const float* x, const std::byte* group, int column, Index depth, float* sums, Lookahead& ahead) {
  Vec acc[Rows][kTileVectors];
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    unrolled<Rows * kTileVectors>([&](int i) __attribute__((always_inline)) {
      const int r = i / kTileVectors, v = i % kTileVectors;
      body(acc[r][v], sums + r * kPanel + column + v * kLanes);
    });
  };
  each_sum([](Vec& sum, float* memory) { sum = load(memory); });
  auto [base, offset, step] = ahead;
  for (const float* end = x + depth; x < end; x += Panel::kDepth, group += Panel::kBytes, offset += step) {
    prefetch(base, offset);
    unrolled<Panel::kDepth>([&](int input) __attribute__((always_inline)) {
      Vec w[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) w[v] = Panel::widen(group, input, column + v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        for (int v = 0; v < kTileVectors; ++v) acc[r][v] += x[r * kChunk + input] * w[v];
      }
    });
  }
  ahead.offset = offset;
  each_sum([](Vec& sum, float* memory) { store(memory, sum); });
}

template <class Panel>
void tile_chunk(const float* x, Index rows, const std::byte* groups, Index depth, float* sums,
                const std::byte* next_chunk, Index next_bytes) {
  constexpr int kTileColumns = kTileVectors * kLanes;
  const Index tiles = ceil_div(rows, kTileRows);
  Lookahead ahead{next_chunk, 0,
                  ceil_div(next_bytes, tiles * (kPanel / kTileColumns) * (depth / Panel::kDepth))};
  for (Index t = 0; t < tiles; ++t) {
    const Range part = piece(rows, t, tiles);  // Near-equal tiles: a last one of a row or two would stall.
    with_constant<kTileRows>(part.size(), [&](auto count) {
      for (int column = 0; column < kPanel; column += kTileColumns) {
        tile<Panel, count>(x + part.begin * kChunk, groups, column, depth, sums + part.begin * kPanel, ahead);
      }
    });
  }
}

template <class Panel>
void widen_chunk(const std::byte* group, Index depth, float* to) {
  for (Index first = 0; first < depth; first += Panel::kDepth, group += Panel::kBytes) {
    unrolled<Panel::kDepth>([&](int input) __attribute__((always_inline)) {
      for (int column = 0; column < kPanel; column += kLanes) {
        store(to + (first + input) * kPanel + column, Panel::widen(group, input, column));
      }
    });
  }
}

}  // namespace

void multiply_few(const float* x, Index rows, Index x_stride, const Matrix& weight, Range panels,
                  const Epilogue& finish) {
  with_panel(weight.format, [&](auto panel) {
    with_constant<kFewRows>(
        rows, [&](auto count) { stream_range<decltype(panel), count>(x, x_stride, weight, panels, finish); });
  });
}

void ChunkedRows::write(Index row, const float* x) const {
  for (Index first = 0; first < inputs; first += kChunk) {
    float* to = at(first, row);
    const Index count = std::min<Index>(kChunk, inputs - first);
    std::fill(std::copy_n(x + first, count, to), to + kChunk, 0.0f);
  }
}

void multiply_block(const ChunkedRows& x, Range rows, const Matrix& weight, Index panel, Index next,
                    float* scratch, const Epilogue& finish) {
  float* widened = scratch;
  float* sums = scratch + kChunk * kPanel;
  std::fill_n(sums, rows.size() * kPanel, 0.0f);
  with_panel(weight.format, [&](auto format) {
    using Panel = decltype(format);
    constexpr Index kChunkBytes = kChunk / Panel::kDepth * Panel::kBytes;
    // With rows for many tiles, widening once into the L1 cache beats widening in each tile's registers.
    const bool widen_first = !std::is_same_v<Panel, Float32Panel> && rows.size() > 3 * kTileRows;
    const std::byte* groups = weight.panels + panel * weight.panel_bytes;
    for (Index first = 0; first < weight.inputs; first += kChunk) {
      const Index depth = round_up(std::min<Index>(kChunk, weight.inputs - first), Panel::kDepth);
      const std::byte* following =
          first + kChunk < weight.inputs ? groups + kChunkBytes : weight.panels + next * weight.panel_bytes;
      const float* block = x.at(first, rows.begin);
      if (widen_first) {
        widen_chunk<Panel>(groups, depth, widened);
        tile_chunk<Float32Panel>(block, rows.size(), reinterpret_cast<std::byte*>(widened), depth, sums,
                                 following, kChunkBytes);
      } else {
        tile_chunk<Panel>(block, rows.size(), groups, depth, sums, following, kChunkBytes);
      }
      groups = following;
    }
  });
  finish(panel, rows, sums);
}

}  // namespace lamina::LAMINA_LEVEL
