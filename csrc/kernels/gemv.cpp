// The matmul of a few rows in float32. Each weight is widened in a register, used and dropped.
#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_ISA {
namespace {

// As many streams as the registers have room for sums. Widening a scaled format needs more of them for
// itself.
template <class Panel>
constexpr int streams_for(int rows) {
  const int accumulators = std::max(kRegisters / 2, Panel::kScaled ? 0 : 12);
  return std::clamp(accumulators / (rows * kPanelVectors), 1, 4);
}

// sums[stream][row] = x[row] @ the panel at `panel + stream * stream_bytes`
template <class Panel, int Rows, int Streams>
void multiply_streams(const float* x, Index x_stride, Index inputs, const std::byte* panel,
                      Index stream_bytes, float* sums) {
  const bool near = Streams > 1 && !Panel::kScaled && prefers_near_prefetch();
  const Index distance = near ? kNearPrefetch : kFarPrefetch;
  Vec acc[Streams][Rows][kPanelVectors] = {};
  const std::byte* strip = panel;
  const auto prefetch_ahead = [&](int bytes) LAMINA_ALWAYS_INLINE {
    for (int s = 0; s < Streams; ++s) {
      for (int line = 0; line < bytes; line += kCacheLine) {
        prefetch(strip, s * stream_bytes + line + distance);
      }
    }
  };
  // `first` is the strip's first input, and `input` counts from it.
  const auto add_input = [&](Index first, int input) LAMINA_ALWAYS_INLINE {
    unrolled<Streams * kPanelVectors>([&](int i) LAMINA_ALWAYS_INLINE {
      const int s = i / kPanelVectors;
      const int v = i % kPanelVectors;
      const Vec w = Panel::widen(strip + s * stream_bytes, input, v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) acc[s][r][v] += x[r * x_stride + first + input] * w;
    });
  };
  const auto add_inputs = [&](Index first, Index end) LAMINA_ALWAYS_INLINE {
    for (; first + Panel::kStripInputs <= end; first += Panel::kStripInputs, strip += Panel::kStripBytes) {
      prefetch_ahead(Panel::kStripBytes);
      unrolled<Panel::kStripInputs>([&](int input) LAMINA_ALWAYS_INLINE { add_input(first, input); });
    }
    // x is not padded, so a last, partial strip goes one input at a time.
#pragma GCC unroll 1
    for (int input = 0; __builtin_expect(first + input < end, 0); ++input) add_input(first, input);
  };
  // Calls body(accumulator, its place in sums, its stream's offset in bytes, its first column).
  const auto for_each_sum = [&](auto body) LAMINA_ALWAYS_INLINE {
    unrolled<Streams * Rows * kPanelVectors>([&](int i) LAMINA_ALWAYS_INLINE {
      const int s = i / (Rows * kPanelVectors);
      const int v = i % kPanelVectors;
      body(acc[s][i / kPanelVectors % Rows][v], sums + i * kLanes, s * stream_bytes, v * kLanes);
    });
  };

  if constexpr (!Panel::kScaled) {
    add_inputs(0, inputs);
    for_each_sum([](Vec& sum, float* to, Index, int) { store(to, sum); });
    return;
  }
  // A scale is applied once, to the sum over the inputs that share it, rather than to each weight.
  alignas(kCacheLine) float totals[Streams * Rows * kPanelOutputs] = {};
  for (Index first = 0; first < inputs; first += kBlockK) {
    prefetch_ahead(Panel::kBlockHeaderBytes);
    const std::byte* block = strip;
    strip += Panel::kBlockHeaderBytes;
    add_inputs(first, std::min(first + kBlockK, inputs));
    for_each_sum([&](Vec& sum, float* to, Index offset, int column) LAMINA_ALWAYS_INLINE {
      float* total = totals + (to - sums);
      store(total, load(total) + sum * Panel::scale(block + offset, column));
      sum = Vec{};
    });
  }
  std::copy_n(totals, Streams * Rows * kPanelOutputs, sums);
}

template <class Panel, int Rows>
void multiply_panels(const float* x, Index x_stride, Index first_row, const PackedWeight& weight,
                     const GemvTask& task, const Epilogue& epilogue) {
  constexpr int kStreams = streams_for<Panel>(Rows);
  alignas(kCacheLine) float sums[kStreams * Rows * kPanelOutputs];
  task.for_each_stream_set(kStreams, [&](Index panel, Index step, Index streams) {
    with_constant<kStreams>(streams, [&](auto count) {
      multiply_streams<Panel, Rows, count>(x + first_row * x_stride, x_stride, weight.in_features,
                                           weight.panels + panel * weight.panel_bytes,
                                           step * weight.panel_bytes, sums);
    });
    for (Index s = 0; s < streams; ++s) {
      epilogue(panel + s * step, {first_row, first_row + Rows}, sums + s * Rows * kPanelOutputs);
    }
  });
}

}  // namespace

void gemv(const float* x, Index rows, Index x_stride, const PackedWeight& weight, const GemvTask& task,
          const Epilogue& epilogue) {
  with_panel(weight.format, [&](auto format) {
    for (Index row = 0; row < rows; row += kMaxGemvRows) {
      with_constant<kMaxGemvRows>(std::min<Index>(rows - row, kMaxGemvRows), [&](auto count) {
        multiply_panels<decltype(format), count>(x, x_stride, row, weight, task, epilogue);
      });
    }
  });
}

}  // namespace lamina::LAMINA_ISA
