// The matmul of many rows on AMX, which multiplies bfloat16. The weights' codes are exact in bfloat16, and
// each input is split into the sum of two bfloat16 numbers, so nothing is off by more than 2e-5.
#include "amx.h"
#include "block_reader.h"
#include "matmul.h"

namespace lamina::LAMINA_ISA {
namespace {

static_assert(kPanelOutputs == 2 * kAmxRows && kMinAmxRows == kAmxRows);
constexpr int kTileInputs = 2 * kAmxRows;

// In bytes, from one row of a tile to the next. A row of weights is a pair of inputs.
constexpr Index kWeightStride = BFloat16Panel::kStripBytes;
constexpr Index kInputStride = kBlockK * sizeof(float);
constexpr Index kSumStride = kPanelOutputs * sizeof(float);

// A K block's codes in BFloat16Panel's layout, which is the one that AMX takes, padded to whole tiles. They
// are written to `buffer`, unless the block is like that already.
template <class Panel>
const std::byte* block_as_bfloat16(const std::byte* block, Index inputs, std::byte* buffer) {
  if (std::is_same_v<Panel, BFloat16Panel> && inputs % kTileInputs == 0) return block;
  std::byte* to = buffer;
  for (const std::byte* strip = block + Panel::kBlockHeaderBytes; to < buffer + inputs / 2 * kWeightStride;
       strip += Panel::kStripBytes) {
    unrolled<Panel::kStripInputs / 2>([&](int pair) LAMINA_ALWAYS_INLINE {
      for (int column = 0; column < kPanelOutputs; column += kLanes, to += sizeof(Vec)) {
        // The codes are exact in bfloat16, so the low half of each float is zero already.
        store(to, (VecU32)Panel::widen(strip, 2 * pair, column) >> 16 |
                      (VecU32)Panel::widen(strip, 2 * pair + 1, column));
      }
    });
  }
  std::memset(to, 0, (round_up(inputs, kTileInputs) - inputs) / 2 * kWeightStride);
  return buffer;
}

// out = x @ weights over one K block, for 16 rows, or 32 when Tall. Tiles 0 to 3 hold sums, 4 and 5 rows of
// x, and 6 and 7 weights.
template <bool Tall>
void multiply_block(AmxTiles& tiles, const float* x, const std::byte* weights, Index inputs, float* out) {
  tiles.zero<0>();
  tiles.zero<1>();
  tiles.zero<2>();
  tiles.zero<3>();
  for (Index first = 0; first < inputs; first += kTileInputs, weights += kAmxRows * kWeightStride) {
    tiles.read<6>(weights, kWeightStride);
    tiles.read<7>(weights + kAmxRowBytes, kWeightStride);
    // The two bfloat16 terms of these inputs. A float's room holds two bfloat16.
    for (const float* term : {x + first / 2, x + (kBlockK + first) / 2}) {
      tiles.read<4>(term, kInputStride);
      tiles.multiply<0, 4, 6>();
      tiles.multiply<1, 4, 7>();
      if (Tall) {
        tiles.read<5>(term + kAmxRows * kBlockK, kInputStride);
        tiles.multiply<2, 5, 6>();
        tiles.multiply<3, 5, 7>();
      }
    }
  }
  tiles.write<0>(out, kSumStride);
  tiles.write<1>(out + kAmxRows, kSumStride);
  if (Tall) {
    out += kAmxRows * kPanelOutputs;
    tiles.write<2>(out, kSumStride);
    tiles.write<3>(out + kAmxRows, kSumStride);
  }
}

template <class Panel>
void multiply_panel(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, float* buffer,
                    float* sums) {
  AmxTiles tiles;
  alignas(kCacheLine) float block_sums[2 * kAmxRows * kPanelOutputs];
  BlockReader<Panel> reader(weight, panel);
  // Each row prefetches this many bytes of the next K block.
  const Index row_prefetch = round_up(ceil_div(reader.stored_bytes(), rows.size()), kCacheLine);
  for (Index first = 0; first < weight.in_features; first += kBlockK) {
    const Index inputs = round_up(std::min<Index>(kBlockK, weight.in_features - first), Panel::kStripInputs);
    const std::byte* next_block = reader.following();
    const std::byte* block = reader.read(first, inputs);
    const std::byte* weights = block_as_bfloat16<Panel>(block, inputs, reinterpret_cast<std::byte*>(buffer));
    for (Index row = 0; row < rows.size();) {
      const bool tall = rows.size() - row > kAmxRows && rows.size() >= 2 * kAmxRows;
      const Index height = tall ? 2 * kAmxRows : kAmxRows;
      // Tiles are always full, so the last one moves up to overlap rows that are done.
      const Index top = std::min(row, rows.size() - height);
      const auto multiply = tall ? multiply_block<true> : multiply_block<false>;
      multiply(tiles, x.at(first, rows.begin + top), weights, inputs, block_sums);
      for (; row < top + height; ++row) {
        for (Index offset = row * row_prefetch; offset < (row + 1) * row_prefetch; offset += kCacheLine) {
          prefetch(next_block, offset);
        }
        for (int column = 0; column < kPanelOutputs; column += kLanes) {
          float* total = sums + row * kPanelOutputs + column;
          store(total, load(total) + load(block_sums + (row - top) * kPanelOutputs + column) *
                                         Panel::scale(block, column));
        }
      }
    }
  }
}

}  // namespace

void gemm_amx(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, float* scratch,
              const Epilogue& epilogue) {
  float* sums = scratch + kBlockK * kPanelOutputs;
  std::fill_n(sums, rows.size() * kPanelOutputs, 0.0f);
  // matmul_compute_type sends only these formats here.
  auto multiply = multiply_panel<BFloat16Panel>;
  if (weight.format == Format::fp8 || weight.format == Format::rough_fp8) multiply = multiply_panel<Fp8Panel>;
  if (weight.format == Format::int8) multiply = multiply_panel<Int8Panel>;
  multiply(x, rows, weight, panel, scratch, sums);
  epilogue(panel, rows, sums);
}

}  // namespace lamina::LAMINA_ISA
