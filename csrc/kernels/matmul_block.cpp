// Products of many rows, in float32 or in 16-bit integers.
//
// For integers, each row's and each column's part of a chunk is scaled to a length of kLength. Their dot
// product then cannot overflow 32 bits, and each is off by 1e-4 of its length, whatever its outliers.
#include "matmul.h"
#include "panels.h"

namespace lamina::LAMINA_LEVEL {
namespace {

constexpr int kTileVectors = 2, kTileRows = kAccumulators / kTileVectors,
              kTileColumns = kTileVectors * kLanes;
constexpr float kLength = 32700;

// A chunk of some rows and of one panel.
struct Operands {
  const float* x;
  const std::byte* groups;
  Index depth;
  const float *row_scales, *column_scales;  // for integers
};

// How a tile reads its weights and multiplies. One 32-bit word of a row holds kInputs inputs.
template <class Layout>
struct FloatProduct : Layout {
  using Sum = Vec;
  static constexpr int kInputs = 1, kGroupsAtOnce = 1, kWordsPerFetch = 1;
  static LAMINA_INLINE Sum start(const float* total) { return load(total); }
  static LAMINA_INLINE Sum add(Sum sum, const float* x, Vec w) { return sum + *x * w; }
  static LAMINA_INLINE Vec finish(Sum sum, const float*, const Operands&, int, int) { return sum; }
};

struct IntegerProduct : Float32Panel {
  using Sum = Bits;
  // Past the last input the rows hold zeros, so it does not matter what the weights there are.
  static constexpr int kInputs = 2, kDepth = 1, kBytes = 128, kGroupsAtOnce = 8,
                       kWordsPerFetch = kLanes == 16 ? 1 : 4;
  static LAMINA_INLINE Sum start(const float*) { return Sum{}; }
  static LAMINA_INLINE Sum add(Sum sum, const float* x, Vec w) {
    return add_pairs(sum, Bits{} + load<std::uint32_t>(x), (Bits)w);
  }
  static LAMINA_INLINE Vec finish(Sum sum, const float* total, const Operands& in, int row, int column) {
    const Vec scale = in.row_scales[row] * load(in.column_scales + column);
    return load(total) + __builtin_convertvector((Ints)sum, Vec) * scale;
  }
};

// Spreads the prefetches of the next chunk evenly over all the work on this one.
struct Lookahead {
  std::uintptr_t next, step;

  LAMINA_INLINE void advance() { __builtin_prefetch(reinterpret_cast<const void*>(next)), next += step; }
};

// sums[Rows][kTileVectors] += x[Rows] . groups, from `row` and `column`
template <class Product, int Rows>
void tile(const Operands in, int row, int column, float* sums, Lookahead& ahead) {
  constexpr int kWords = kChunk / Product::kInputs;
  typename Product::Sum acc[Rows][kTileVectors];
  const auto each_sum = [&](auto body) LAMINA_INLINED {
    unrolled<Rows * kTileVectors>([&](int i) LAMINA_INLINED { body(i / kTileVectors, i % kTileVectors); });
  };
  sums += row * kPanel + column;
  each_sum([&](int r, int v) { acc[r][v] = Product::start(sums + r * kPanel + v * kLanes); });
  Lookahead own = ahead;  // in registers
  const float *x = in.x + row * kWords, *end = x + in.depth / Product::kInputs;
  constexpr int kStride = Product::kGroupsAtOnce * Product::kDepth;
  for (const std::byte* group = in.groups; x < end;
       x += kStride, group += Product::kGroupsAtOnce * Product::kBytes) {
    unrolled<kStride>([&](int word) LAMINA_INLINED {
      if (word % Product::kWordsPerFetch == 0) own.advance();
      const std::byte* from = group + word / Product::kDepth * Product::kBytes;
      Vec w[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v)
        w[v] = Product::widen(from, word % Product::kDepth, column + v * kLanes);
      each_sum([&](int r, int v)
                   LAMINA_INLINED { acc[r][v] = Product::add(acc[r][v], x + r * kWords + word, w[v]); });
    });
  }
  ahead = own;
  each_sum([&](int r, int v) LAMINA_INLINED {
    float* total = sums + r * kPanel + v * kLanes;
    store(total, Product::finish(acc[r][v], total, in, row + r, column + v * kLanes));
  });
}

template <class Product>
void tile_chunk(const Operands& in, Index rows, float* sums, Lookahead& ahead) {
  const Index tiles = ceil_div(rows, kTileRows);
  for (Index t = 0; t < tiles; ++t) {
    const Range part = piece(rows, t, tiles);  // Near-equal tiles: a last one of a row or two would stall.
    with_constant<kTileRows>(part.size(), [&](auto count) {
      for (int column = 0; column < kPanel; column += kTileColumns) {
        tile<Product, count>(in, part.begin, column, sums, ahead);
      }
    });
  }
}

// Calls visit(input, vector, even, odd) with the weights of each two inputs, scales included.
template <class Panel, bool Fetches, class Visit>
LAMINA_INLINE void each_pair(const std::byte* panel, const std::byte* chunk, Index depth, Lookahead& ahead,
                             Visit visit) {
  Lookahead own = ahead;
  const std::byte* group = chunk + Panel::kHeader;
#pragma GCC unroll 2
  for (int first = 0; first < depth; first += Panel::kDepth, group += Panel::kBytes) {
    for (int pair = 0; Fetches && pair < Panel::kDepth / 2; ++pair) own.advance();
    unrolled<kPanel / kLanes>([&](int v) LAMINA_INLINED {
      const Vec scale = Panel::scale(panel, chunk, first, v * kLanes);
      unrolled<Panel::kDepth / 2>([&](int pair) LAMINA_INLINED {
        visit(first + 2 * pair, v, Panel::widen(group, 2 * pair, v * kLanes) * scale,
              Panel::widen(group, 2 * pair + 1, v * kLanes) * scale);
      });
    });
  }
  ahead = own;
}

template <class Panel>
void to_floats(const std::byte* panel, const std::byte* chunk, Index depth, Lookahead& ahead, float* to) {
  each_pair<Panel, true>(panel, chunk, depth, ahead, [=](int input, int v, Vec even, Vec odd) {
    store(to + input * kPanel + v * kLanes, even), store(to + (input + 1) * kPanel + v * kLanes, odd);
  });
}

template <class Panel>
void to_integers(const std::byte* panel, const std::byte* chunk, Index depth, Lookahead& ahead, float* to,
                 float* scales) {
  Vec squares[kPanel / kLanes][2] = {}, gains[kPanel / kLanes];
  each_pair<Panel, false>(panel, chunk, depth, ahead, [&](int, int v, Vec even, Vec odd) LAMINA_INLINED {
    squares[v][0] += even * even, squares[v][1] += odd * odd;
  });
  unrolled<kPanel / kLanes>([&](int v) {
    const Vec scale = sqrt(squares[v][0] + squares[v][1] + 1e-36f) * (1 / kLength);
    store(scales + v * kLanes, scale), gains[v] = 1.0f / scale;
  });
  each_pair<Panel, true>(panel, chunk, depth, ahead, [&](int input, int v, Vec even, Vec odd) LAMINA_INLINED {
    store(to + input / 2 * kPanel + v * kLanes, to_pairs(even * gains[v], odd * gains[v]));
  });
}

template <>
void to_integers<Int8Panel>(const std::byte*, const std::byte* chunk, Index depth, Lookahead& ahead,
                            float* to, float* scales) {
  std::memcpy(scales, chunk, Int8Panel::kHeader);
  Lookahead own = ahead;
  for (const std::byte* group = chunk + Int8Panel::kHeader; depth > 0;
       depth -= 4, group += Int8Panel::kBytes) {
    unrolled<2>([&](int pair) LAMINA_INLINED {
      own.advance();
      for (int column = 0; column < kPanel; column += kLanes, to += kLanes)
        store(to, Int8Panel::pair(group, pair, column));
    });
  }
  ahead = own;
}

}  // namespace

void ChunkedRows::write(Index row, const float* x) const {
  for (Index first = 0; first < inputs; first += kChunk) {
    const RowChunk chunk(x + first, inputs - first);
    float* to = at(first, row);
    if (dot == Dot::float32) std::memcpy(to, chunk.parts, sizeof chunk.parts);
    if (dot == Dot::int16) chunk.store_integers(to, *scale_at(first, row) = chunk.length() / kLength);
    if (dot == Dot::amx) chunk.store_two_terms(to);
  }
}

void multiply_block(const ChunkedRows& x, Range rows, const Matrix& weight, Index panel, Index next,
                    float* scratch, const Epilogue& finish) {
  float *widened = scratch, *scales = widened + kChunk * kPanel, *sums = scales + kPanel;
  std::fill_n(sums, rows.size() * kPanel, 0.0f);
  with_panel(weight.format, [&](auto format) {
    using Panel = decltype(format);
    const std::byte* start = weight.panels + panel * weight.panel_bytes;
    const std::byte* chunk = start + Panel::kPanelHeader;
    for (Index first = 0; first < weight.inputs; first += kChunk) {
      const Index depth = round_up(std::min<Index>(kChunk, weight.inputs - first), Panel::kDepth);
      const std::byte* following = first + kChunk < weight.inputs ? chunk + kChunkBytes<Panel>
                                                                  : weight.panels + next * weight.panel_bytes;
      // With rows for many tiles, widening once into the L1 cache beats widening in each tile's registers.
      const bool in_registers =
          !Panel::kScaled && (std::is_same_v<Panel, Float32Panel> || rows.size() <= 3 * kTileRows);
      const auto lookahead = [&](auto product) {  // Widening advances it for every two inputs.
        const Index tiles = ceil_div(rows.size(), kTileRows) * (kPanel / kTileColumns);
        const bool widens = x.dot == Dot::int16 || !in_registers;
        const Index fetches =
            tiles * ceil_div(depth, product.kInputs * product.kWordsPerFetch) + widens * depth / 2;
        return Lookahead{reinterpret_cast<std::uintptr_t>(following),
                         std::uintptr_t(ceil_div(kChunkBytes<Panel>, fetches))};
      };
      Lookahead ahead = x.dot == Dot::int16 ? lookahead(IntegerProduct{}) : lookahead(FloatProduct<Panel>{});
      const auto multiply = [&](auto product, const void* groups) {
        const Operands in{x.at(first, rows.begin), static_cast<const std::byte*>(groups), depth,
                          x.scale_at(first, rows.begin), scales};
        tile_chunk<decltype(product)>(in, rows.size(), sums, ahead);
      };
      if (x.dot == Dot::int16) {
        to_integers<Panel>(start, chunk, depth, ahead, widened, scales);
        multiply(IntegerProduct{}, widened);
      } else if (in_registers) {
        if constexpr (!Panel::kScaled) multiply(FloatProduct<Panel>{}, chunk);
      } else {
        to_floats<Panel>(start, chunk, depth, ahead, widened);
        multiply(FloatProduct<Float32Panel>{}, widened);
      }
      chunk = following;
    }
  });
  finish(panel, rows, sums);
}

}  // namespace lamina::LAMINA_LEVEL
