#include "dispatch.h"
#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;

// Widening a scaled format takes registers of its own.
template <class Panel>
constexpr int streams_for(int rows) {
  return std::clamp(std::max(kRegisters / 2, Panel::kScaled ? 0 : 12) / (rows * kPanelVectors), 1, 4);
}

// sums[stream][row] = x[row] . the panel at `panel + stream * stream_bytes`
template <class Panel, int Rows, int Streams>
void stream_panels(const float* x, Index x_stride, Index inputs, const std::byte* panel, Index stream_bytes,
                   float* sums) {
  const Index ahead =
      Streams > 1 && !Panel::kScaled && prefers_near_prefetch() ? kNearPrefetch : kFarPrefetch;
  Vec acc[Streams][Rows][kPanelVectors] = {};
  const std::byte* group = panel + Panel::kPanelHeader;
  const auto fetch_ahead = [&](int bytes) LAMINA_INLINED {
    for (int s = 0; s < Streams; ++s) {
      for (int line = 0; line < bytes; line += kLine) prefetch(group, s * stream_bytes + line + ahead);
    }
  };
  const auto add_input = [&](Index first, int input) LAMINA_INLINED {
    unrolled<Streams * kPanelVectors>([&](int i) LAMINA_INLINED {
      const int s = i / kPanelVectors, v = i % kPanelVectors;
      const Vec w = Panel::widen(group + s * stream_bytes, input, v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) acc[s][r][v] += x[r * x_stride + first + input] * w;
    });
  };
  const auto add_inputs = [&](Index first, Index end) LAMINA_INLINED {
    for (; first + Panel::kDepth <= end; first += Panel::kDepth, group += Panel::kBytes) {
      fetch_ahead(Panel::kBytes);
      unrolled<Panel::kDepth>([&](int input) LAMINA_INLINED { add_input(first, input); });
    }
#pragma GCC unroll 1
    for (int input = 0; __builtin_expect(first + input < end, 0); ++input) add_input(first, input);
  };
  const auto each_sum = [&](auto body) LAMINA_INLINED {
    unrolled<Streams * Rows * kPanelVectors>([&](int i) LAMINA_INLINED {
      const int s = i / (Rows * kPanelVectors), v = i % kPanelVectors;
      body(acc[s][i / kPanelVectors % Rows][v], sums + i * kLanes, s * stream_bytes, v * kLanes);
    });
  };

  if constexpr (!Panel::kScaled) {
    add_inputs(0, inputs);
    each_sum([](Vec& sum, float* to, Index, int) { store(to, sum); });
    return;
  }
  // A scale is applied once to a block's sum, rather than to each of its weights.
  alignas(kLine) float totals[Streams * Rows * kPanel] = {};
  const std::byte* chunk = group;
  for (Index first = 0; first < inputs; first += Panel::kBlock) {
    if (first % kChunk == 0) {
      fetch_ahead(Panel::kHeader);
      chunk = group, group += Panel::kHeader;
    }
    add_inputs(first, std::min(first + Panel::kBlock, inputs));
    each_sum([&](Vec& sum, float* to, Index stream, int column) LAMINA_INLINED {
      float* total = totals + (to - sums);
      store(total, load(total) + sum * Panel::scale(panel + stream, chunk + stream, first % kChunk, column));
      sum = Vec{};
    });
  }
  std::copy_n(totals, Streams * Rows * kPanel, sums);
}

template <class Panel, int Rows>
void stream_range(const float* x, Index x_stride, const Matrix& weight, Range panels,
                  const Epilogue& finish) {
  constexpr int kStreams = streams_for<Panel>(Rows);
  alignas(kLine) float sums[kStreams * Rows * kPanel];
  in_streams(panels, kStreams, [&](Index panel, Index step, Index streams) {
    with_constant<kStreams>(streams, [&](auto count) {
      stream_panels<Panel, Rows, count>(x, x_stride, weight.inputs,
                                        weight.panels + panel * weight.panel_bytes, step * weight.panel_bytes,
                                        sums);
    });
    for (Index s = 0; s < streams; ++s) finish(panel + s * step, {0, Rows}, sums + s * Rows * kPanel);
  });
}

}  // namespace

void multiply_few(const float* x, Index rows, Index x_stride, const Matrix& weight, Range panels,
                  const Epilogue& finish) {
  with_panel(weight.format, [&](auto panel) {
    with_constant<kFewRows>(
        rows, [&](auto count) { stream_range<decltype(panel), count>(x, x_stride, weight, panels, finish); });
  });
}

}  // namespace lamina::LAMINA_LEVEL
