#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kTileVectors = 2, kTileRows = kAccumulators / kTileVectors;

// How a tile reads its weights and multiplies. One 32-bit word of a row holds kInputs inputs.
template <class Layout>
struct FloatProduct : Layout {
  static constexpr int kInputs = 1;
  static LAMINA_INLINE Vec add(Vec sum, const float* x, Vec w) { return sum + *x * w; }
};

// A bfloat16 panel's words are multiplied as they lie.
struct PairProduct : Float32Panel {
  static constexpr int kInputs = 2, kDepth = 1, kBytes = 128;
  static LAMINA_INLINE Vec add(Vec sum, const float* x, Vec w) { return add_pairs(sum, splat_bits(x), w); }
};

// Spreads the prefetches of the next chunk over the arithmetic of this one.
struct Lookahead {
  const std::byte* base;
  Index offset, step;
};

// sums[Rows][kTileVectors] += x[Rows][words] . groups, from `column` of the panel
template <class Product, int Rows>
void tile(const float* x, const std::byte* group, int column, Index words, float* sums, Lookahead& ahead) {
  Vec acc[Rows][kTileVectors];
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    unrolled<Rows * kTileVectors>([&](int i) __attribute__((always_inline)) {
      const int r = i / kTileVectors, v = i % kTileVectors;
      body(acc[r][v], sums + r * kPanel + column + v * kLanes);
    });
  };
  each_sum([](Vec& sum, float* memory) { sum = load(memory); });
  auto [base, offset, step] = ahead;
  for (const float* end = x + words; x < end;
       x += Product::kDepth, group += Product::kBytes, offset += step) {
    prefetch(base, offset);
    if (Rows < kTileRows) prefetch(base, offset + kLine);  // A lone tile's step is two lines.
    unrolled<Product::kDepth>([&](int word) __attribute__((always_inline)) {
      Vec w[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) w[v] = Product::widen(group, word, column + v * kLanes);
      unrolled<Rows * kTileVectors>([&](int i) __attribute__((always_inline)) {
        const int r = i / kTileVectors, v = i % kTileVectors;
        acc[r][v] = Product::add(acc[r][v], x + r * (kChunk / Product::kInputs) + word, w[v]);
      });
    });
  }
  ahead.offset = offset;
  each_sum([](Vec& sum, float* memory) { store(memory, sum); });
}

template <class Product>
void tile_chunk(const float* x, Index rows, const void* groups, Index depth, float* sums,
                const std::byte* next_chunk, Index next_bytes) {
  constexpr int kTileColumns = kTileVectors * kLanes;
  const Index tiles = ceil_div(rows, kTileRows), words = depth / Product::kInputs;
  Lookahead ahead{next_chunk, 0,
                  ceil_div(next_bytes, tiles * (kPanel / kTileColumns) * (words / Product::kDepth))};
  for (Index t = 0; t < tiles; ++t) {
    const Range part = piece(rows, t, tiles);  // Near-equal tiles: a last one of a row or two would stall.
    with_constant<kTileRows>(part.size(), [&](auto count) {
      for (int column = 0; column < kPanel; column += kTileColumns) {
        tile<Product, count>(x + part.begin * (kChunk / Product::kInputs),
                             static_cast<const std::byte*>(groups), column, words, sums + part.begin * kPanel,
                             ahead);
      }
    });
  }
}

// Scales included, as a float32 panel's groups, or as a bfloat16 panel's.
template <class Panel, bool Pairs>
void widen_chunk(const std::byte* panel, const std::byte* chunk, Index depth, float* to) {
  const std::byte* group = chunk + Panel::kHeader;
  for (int first = 0; first < depth; first += Panel::kDepth, group += Panel::kBytes) {
    unrolled<kPanel / kLanes>([&](int v) __attribute__((always_inline)) {
      const Vec scale = Panel::scale(panel, chunk, first, v * kLanes);
      unrolled<Panel::kDepth / 2>([&](int pair) __attribute__((always_inline)) {
        const Vec even = Panel::widen(group, 2 * pair, v * kLanes) * scale;
        const Vec odd = Panel::widen(group, 2 * pair + 1, v * kLanes) * scale;
        float* at = to + (first + 2 * pair) * kPanel / (Pairs ? 2 : 1) + v * kLanes;
        store(at, Pairs ? to_pairs(even, odd) : even);
        if (!Pairs) store(at + kPanel, odd);
      });
    });
  }
}

template <class Panel>
void multiply_chunk(const float* x, Index rows, Dot dot, const std::byte* panel, const std::byte* chunk,
                    Index depth, const std::byte* next_chunk, float* widened, float* sums) {
  const auto multiply = [&](auto product, const void* groups) {
    tile_chunk<decltype(product)>(x, rows, groups, depth, sums, next_chunk, kChunkBytes<Panel>);
  };
  if constexpr (kHasDots) {
    if (dot == Dot::bfloat16) {
      if (std::is_same_v<Panel, BFloat16Panel>) return multiply(PairProduct{}, chunk);
      widen_chunk<Panel, true>(panel, chunk, depth, widened);
      return multiply(PairProduct{}, widened);
    }
  }
  // With rows for many tiles, widening once into the L1 cache beats widening in each tile's registers.
  if constexpr (!Panel::kScaled) {
    if (std::is_same_v<Panel, Float32Panel> || rows <= 3 * kTileRows)
      return multiply(FloatProduct<Panel>{}, chunk);
  }
  widen_chunk<Panel, false>(panel, chunk, depth, widened);
  multiply(FloatProduct<Float32Panel>{}, widened);
}

}  // namespace

void ChunkedRows::write(Index row, const float* x) const {
  for (Index first = 0; first < inputs; first += kChunk) {
    float* to = at(first, row);
    for (Index i = 0; i < kChunk; i += kLanes) {
      const Vec part = first + i < inputs ? load(x + first + i, inputs - first - i) : Vec{};
      dot == Dot::bfloat16 ? store(to + i / 2, to_bfloat16(part)) : store(to + i, part);
    }
  }
}

void multiply_block(const ChunkedRows& x, Range rows, const Matrix& weight, Index panel, Index next,
                    float* scratch, const Epilogue& finish) {
  float* widened = scratch;
  float* sums = scratch + kChunk * kPanel;
  std::fill_n(sums, rows.size() * kPanel, 0.0f);
  with_panel(weight.format, [&](auto format) {
    using Panel = decltype(format);
    const std::byte* start = weight.panels + panel * weight.panel_bytes;
    const std::byte* chunk = start + Panel::kPanelHeader;
    for (Index first = 0; first < weight.inputs; first += kChunk) {
      const Index depth = round_up(std::min<Index>(kChunk, weight.inputs - first), Panel::kDepth);
      const std::byte* following = first + kChunk < weight.inputs ? chunk + kChunkBytes<Panel>
                                                                  : weight.panels + next * weight.panel_bytes;
      multiply_chunk<Panel>(x.at(first, rows.begin), rows.size(), x.dot, start, chunk, depth, following,
                            widened, sums);
      chunk = following;
    }
  });
  finish(panel, rows, sums);
}

}  // namespace lamina::LAMINA_LEVEL
