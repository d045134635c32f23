// Products of many rows on AMX. The weights' codes are exact in bfloat16, and each input is the sum of two
// bfloat16 numbers, so nothing is off by more than 2e-5.
#include "matmul.h"
#include "panels.h"
#include "tiles.h"

namespace lamina::LAMINA_LEVEL {
namespace {

static_assert(kPanel == 2 * kTileSide && kFewestTiledRows == kTileSide);
constexpr Index kPairBytes = BFloat16Panel::kBytes, kRowBytes = kChunk * sizeof(float),
                kSumBytes = kPanel * sizeof(float);
constexpr int kTileDepth = 2 * kTileSide;

// A chunk's codes in the layout of BFloat16Panel, which is the one that the tiles take, and in whole tiles.
template <class Panel>
const std::byte* in_bfloat16(const std::byte* chunk, Index depth, std::byte* spare) {
  if (std::is_same_v<Panel, BFloat16Panel> && depth % kTileDepth == 0) return chunk;
  std::byte* to = spare;
  for (const std::byte* group = chunk + Panel::kHeader; to < spare + depth / 2 * kPairBytes;
       group += Panel::kBytes) {
    unrolled<Panel::kDepth / 2>([&](int pair) LAMINA_INLINED {
      for (int column = 0; column < kPanel; column += kLanes, to += sizeof(Vec)) {
        store(to, (Bits)Panel::widen(group, 2 * pair, column) >> 16 |
                      (Bits)Panel::widen(group, 2 * pair + 1, column));
      }
    });
  }
  std::memset(to, 0, (round_up(depth, kTileDepth) - depth) / 2 * kPairBytes);
  return spare;
}

// out[16 or 32][kPanel] = x . weights. Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
template <bool Tall>
void multiply_chunk(Tiles& tiles, const float* x, const std::byte* weights, Index depth, float* out) {
  tiles.zero<0>(), tiles.zero<1>(), tiles.zero<2>(), tiles.zero<3>();
  for (Index first = 0; first < depth; first += kTileDepth, weights += kTileSide * kPairBytes) {
    tiles.read<6>(weights, kPairBytes), tiles.read<7>(weights + kTileBytes, kPairBytes);
    for (const float* term : {x + first / 2, x + (kChunk + first) / 2}) {
      tiles.read<4>(term, kRowBytes), tiles.multiply<0, 4, 6>(), tiles.multiply<1, 4, 7>();
      if (Tall)
        tiles.read<5>(term + kTileSide * kChunk, kRowBytes), tiles.multiply<2, 5, 6>(),
            tiles.multiply<3, 5, 7>();
    }
  }
  tiles.write<0>(out, kSumBytes), tiles.write<1>(out + kTileSide, kSumBytes);
  out += kTileSide * kPanel;
  if (Tall) tiles.write<2>(out, kSumBytes), tiles.write<3>(out + kTileSide, kSumBytes);
}

template <class Panel>
void multiply_panel(const ChunkedRows& x, Range rows, const Matrix& weight, Index panel, Index next,
                    float* spare, float* sums) {
  Tiles tiles;
  alignas(kLine) float part[2 * kTileSide * kPanel];
  const std::byte *start = weight.panels + panel * weight.panel_bytes, *chunk = start + Panel::kPanelHeader;
  const Index fetched_by_row = round_up(ceil_div(kChunkBytes<Panel>, rows.size()), kLine);
  for (Index first = 0; first < weight.inputs; first += kChunk, chunk += kChunkBytes<Panel>) {
    const Index depth = round_up(std::min<Index>(kChunk, weight.inputs - first), Panel::kDepth);
    const std::byte* following = first + kChunk < weight.inputs ? chunk + kChunkBytes<Panel>
                                                                : weight.panels + next * weight.panel_bytes;
    const std::byte* weights = in_bfloat16<Panel>(chunk, depth, reinterpret_cast<std::byte*>(spare));
    for (Index row = 0; row < rows.size();) {
      const bool tall = rows.size() - row > kTileSide && rows.size() >= 2 * kTileSide;
      const Index height = kTileSide << tall,
                  top = std::min(row, rows.size() - height);  // The last tile overlaps.
      (tall ? multiply_chunk<true> : multiply_chunk<false>)(tiles, x.at(first, rows.begin + top), weights,
                                                            depth, part);
      for (; row < top + height; ++row) {
        for (Index at = row * fetched_by_row; at < (row + 1) * fetched_by_row; at += kLine)
          prefetch(following, at);
        for (int column = 0; column < kPanel; column += kLanes) {
          float* total = sums + row * kPanel + column;
          store(total, load(total) + load(part + (row - top) * kPanel + column) *
                                         Panel::scale(start, chunk, 0, column));
        }
      }
    }
  }
}

}  // namespace

bool multiplies_tiles(const Matrix& weight, Index rows) {
  const Format format = weight.format;
  return rows >= kFewestTiledRows &&
         (format == Format::bfloat16 || format == Format::int8 || format == Format::fp8);
}

void multiply_tiles(const ChunkedRows& x, Range rows, const Matrix& weight, Index panel, Index next,
                    float* scratch, const Epilogue& finish) {
  float* sums = scratch + kChunk * kPanel;
  std::fill_n(sums, rows.size() * kPanel, 0.0f);
  const auto multiply = weight.format == Format::bfloat16 ? multiply_panel<BFloat16Panel>
                        : weight.format == Format::int8   ? multiply_panel<Int8Panel>
                                                          : multiply_panel<Fp8Panel>;
  multiply(x, rows, weight, panel, next, scratch, sums);
  finish(panel, rows, sums);
}

}  // namespace lamina::LAMINA_LEVEL
