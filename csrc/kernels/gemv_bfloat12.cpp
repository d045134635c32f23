// The matmul of a few rows with bfloat12 weights, which are decoded in registers. It adds the same products
// in the same order as gemv.cpp does for bfloat16, and so gives the same bits.
#include "bfloat12.h"
#include "matmul.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kStripInputs = Bfloat12Reader::kStripInputs;
constexpr int kTurnInputs = 16;  // The streams take turns, each multiplying this many inputs.

// One stream's turn: adds inputs [first, end) to sums[Rows][kPanelOutputs].
template <int Rows>
LAMINA_INLINE void add_turn(const float* x, Index x_stride, Index first, Index end, Bfloat12Reader& stream,
                            Index ahead, float* sums) {
  Bfloat12Reader reader = stream;  // A copy can stay in registers.
  Vec acc[Rows][kPanelVectors];
  unrolled<Rows * kPanelVectors>(
      [&](int i) { acc[i / kPanelVectors][i % kPanelVectors] = load(sums + i * kLanes); });
  const auto add = [&](Index input, int v, Vec w) LAMINA_ALWAYS_INLINE {
    unrolled<Rows>([&](int r) LAMINA_ALWAYS_INLINE { acc[r][v] += x[r * x_stride + input] * w; });
  };
  while (true) {
    const Index clean_end = std::min(end, reader.next_exception_input());
    for (; first + kStripInputs <= clean_end; first += kStripInputs, reader.strip += reader.kStripBytes) {
      prefetch_range<Bfloat12Reader::kStripBytes>(reader.strip, ahead);
      unrolled<2 * kPanelVectors>([&](int i) LAMINA_ALWAYS_INLINE {
        const int v = i / 2;
        const int pair = i % 2;
        const VecU32 words = reader.decode(pair, v * kLanes);
        add(first + 2 * pair, v, from_bfloat16_pair(words, false));
        add(first + 2 * pair + 1, v, from_bfloat16_pair(words, true));
      });
    }
    if (first >= end) break;
    // A strip with exceptions goes through memory. So does a last, partial one, since x is not padded.
    alignas(kCacheLine) std::byte expanded[2 * BFloat16Panel::kStripBytes];
    prefetch_range<Bfloat12Reader::kStripBytes>(reader.strip, ahead);
    reader.expand(first, kStripInputs, expanded, [] {});
    unrolled<kStripInputs>([&](int input) LAMINA_ALWAYS_INLINE {
      if (first + input >= end) return;
      const std::byte* strip = expanded + input / 2 * BFloat16Panel::kStripBytes;
      unrolled<kPanelVectors>([&](int v) LAMINA_ALWAYS_INLINE {
        add(first + input, v, BFloat16Panel::widen(strip, input % 2, v * kLanes));
      });
    });
    first += kStripInputs;
  }
  unrolled<Rows * kPanelVectors>(
      [&](int i) { store(sums + i * kLanes, acc[i / kPanelVectors][i % kPanelVectors]); });
  stream = reader;
}

template <int Rows>
void multiply_panels(const float* x, Index x_stride, const PackedWeight& weight, const GemvTask& task,
                     const Epilogue& epilogue) {
  const Index ahead = turn_prefetch();
  task.for_each_stream_set(turn_streams(), [&](Index panel, Index step, Index streams) {
    alignas(kCacheLine) float sums[kMaxTurnStreams][Rows * kPanelOutputs] = {};
    Bfloat12Reader readers[kMaxTurnStreams];
    for (Index s = 0; s < streams; ++s) readers[s] = Bfloat12Reader(weight, panel + s * step);
    for (Index first = 0; first < weight.in_features; first += kTurnInputs) {
      const Index end = std::min(first + kTurnInputs, weight.in_features);
      for (Index s = 0; s < streams; ++s) add_turn<Rows>(x, x_stride, first, end, readers[s], ahead, sums[s]);
    }
    for (Index s = 0; s < streams; ++s) epilogue(panel + s * step, {0, Rows}, sums[s]);
  });
}

}  // namespace

void gemv_bfloat12(const float* x, Index rows, Index x_stride, const PackedWeight& weight,
                   const GemvTask& task, const Epilogue& epilogue) {
  with_constant<kMaxGemvRows>(
      rows, [&](auto count) { multiply_panels<count>(x, x_stride, weight, task, epilogue); });
}

}  // namespace lamina::LAMINA_ISA
