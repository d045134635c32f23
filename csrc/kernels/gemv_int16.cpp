// The matmul of a few rows with int8 weights, whose codes are multiplied as 16-bit integers. That takes at
// most half the instructions of widening them to float32, which leaves memory bandwidth as the limit.
#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_ISA {
namespace {

using Panel = Int8Panel;

constexpr int kTurnInputs = 32;  // The streams take turns, each multiplying this many inputs.

// How many vectors of columns to multiply at once, so that the accumulators take at most half the registers.
constexpr int vectors_for(int rows) {
  const int room = kRegisters / 2 / rows;
  if (room >= 4) return 4;
  if (room >= 2) return 2;
  return 1;
}

// One stream's turn: adds inputs [first, end) of a K block to totals[Rows][kPanelOutputs].
template <int Rows>
LAMINA_INLINE void add_turn(const std::int16_t* x, const float* x_scales, const std::byte* block, int first,
                            int end, Index ahead, float* totals) {
  constexpr int kVectors = std::min(vectors_for(Rows), kPanelVectors);
  constexpr int kParts = kPanelVectors / kVectors;
  const std::byte* strips =
      block + Panel::kBlockHeaderBytes + first / Panel::kStripInputs * Panel::kStripBytes;
  const std::byte* prefetched = strips;
  unrolled<kParts>([&](int part) LAMINA_ALWAYS_INLINE {
    const int column = part * kVectors * kLanes;
    VecU32 acc[Rows][kVectors] = {};
    const std::byte* strip = strips;
#pragma GCC unroll 2
    for (int input = first; input < end; input += Panel::kStripInputs, strip += Panel::kStripBytes) {
      // Each part prefetches its share of the turn, so that memory is never idle.
      prefetch(prefetched, ahead);
      if (kParts == 1) prefetch(prefetched, ahead + kCacheLine);
      prefetched += Panel::kStripBytes / kParts;
      unrolled<kVectors * 2>([&](int i) LAMINA_ALWAYS_INLINE {
        const int v = i / 2;
        const int pair = i % 2;
        const VecU32 w = Panel::int16_pair(strip, pair, column + v * kLanes);
        unrolled<Rows>([&](int r) LAMINA_ALWAYS_INLINE {
          acc[r][v] = madd_int16(acc[r][v], broadcast_word(x + r * kBlockK + input + 2 * pair), w);
        });
      });
    }
    unrolled<kVectors * Rows>([&](int i) LAMINA_ALWAYS_INLINE {
      const int v = i / Rows;
      const int r = i % Rows;
      float* total = totals + r * kPanelOutputs + column + v * kLanes;
      const Vec sum = __builtin_convertvector((VecI32)acc[r][v], Vec);
      store(total, load(total) + sum * Panel::code_scale(block, column + v * kLanes) * x_scales[r]);
    });
  });
}

// sums[stream][row] = x[first_row + row] @ the panel at `block + stream * stream_bytes`
template <int Rows>
void multiply_streams(const PackedInput x, Index first_row, Index inputs, const std::byte* block,
                      Index stream_bytes, Index streams, float* sums) {
  const Index ahead = turn_prefetch();
  std::fill_n(sums, streams * Rows * kPanelOutputs, 0.0f);
  for (Index block_first = 0; block_first < inputs; block_first += kBlockK, block += kBlockBytes<Panel>) {
    const auto* codes = reinterpret_cast<const std::int16_t*>(x.at(block_first, first_row));
    const int block_inputs = std::min<Index>(kBlockK, inputs - block_first);
    for (Index s = 0; s < streams; ++s)
      prefetch_range<Panel::kBlockHeaderBytes>(block + s * stream_bytes, ahead);
    for (int first = 0; first < block_inputs; first += kTurnInputs) {
      for (Index s = 0; s < streams; ++s) {
        add_turn<Rows>(codes, x.scale_at(block_first, first_row), block + s * stream_bytes, first,
                       std::min<int>(first + kTurnInputs, block_inputs), ahead,
                       sums + s * Rows * kPanelOutputs);
      }
    }
  }
}

}  // namespace

void gemv_int16(const PackedInput& x, const PackedWeight& weight, const GemvTask& task,
                const Epilogue& epilogue) {
  alignas(kCacheLine) float sums[kMaxTurnStreams * kMaxInt16GemvRows * kPanelOutputs];
  const Index passes = ceil_div(x.rows, kMaxInt16GemvRows);
  task.for_each_stream_set(turn_streams(), [&](Index panel, Index step, Index streams) {
    for (Index pass = 0; pass < passes; ++pass) {
      const Range rows = split_range(x.rows, pass, passes);
      with_constant<kMaxInt16GemvRows>(rows.size(), [&](auto count) {
        multiply_streams<count>(x, rows.begin, weight.in_features, weight.panels + panel * weight.panel_bytes,
                                step * weight.panel_bytes, streams, sums);
      });
      for (Index s = 0; s < streams; ++s)
        epilogue(panel + s * step, rows, sums + s * rows.size() * kPanelOutputs);
    }
  });
}

}  // namespace lamina::LAMINA_ISA
