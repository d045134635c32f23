// The matmul of many rows, in float32 or in int16. It goes one K block at a time, so that the block's weights
// stay in the L1 cache while every row passes over them. A tile is the sums that fit in registers.
//
// In int16, each row's and each column's part of a K block is scaled to an L2 norm of kInt16Norm, so each
// is off by 1e-4 of its norm.
#include "block_reader.h"
#include "matmul.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int kTileVectors = 2;
constexpr int kTileRows = kAccumulators / kTileVectors;
constexpr int kTileColumns = kTileVectors * kLanes;

// One K block of some rows and of one panel.
struct Operands {
  const float* x;
  const std::byte* strips;
  Index inputs;
  const float *row_scales, *column_scales;  // in int16
};

// A microkernel says how a tile reads its weights and multiplies. It counts K in 32-bit words of x.
template <class Panel>
struct FloatMicrokernel : Panel {
  using Sum = Vec;
  static constexpr int kInputsPerWord = 1;
  static constexpr int kStripWords = Panel::kStripInputs;
  static constexpr int kUnrolledStrips = 1;
  static constexpr int kWordsPerPrefetch = 1;

  static LAMINA_INLINE Sum start(const float* total) { return load(total); }
  static LAMINA_INLINE Sum add(Sum sum, const float* x, Vec w) { return sum + *x * w; }
  static LAMINA_INLINE Vec finish(Sum sum, const float*, const Operands&, int, int) { return sum; }
};

// Its weights are pairs of int16, which it loads as Float32Panel loads floats. The unrolled loop may run past
// the last input: x holds zeros there, so the weights do not matter.
struct Int16Microkernel : Float32Panel {
  using Sum = VecU32;
  static constexpr int kInputsPerWord = 2;
  static constexpr int kStripWords = 1;
  static constexpr int kStripBytes = 128;
  static constexpr int kUnrolledStrips = 8;
  static constexpr int kWordsPerPrefetch = kLanes == 16 ? 1 : 4;

  static LAMINA_INLINE Sum start(const float*) { return Sum{}; }
  static LAMINA_INLINE Sum add(Sum sum, const float* x, Vec w) {
    return madd_int16(sum, broadcast_word(x), (VecU32)w);
  }
  static LAMINA_INLINE Vec finish(Sum sum, const float* total, const Operands& in, int row, int column) {
    const Vec scale = in.row_scales[row] * load(in.column_scales + column);
    return load(total) + __builtin_convertvector((VecI32)sum, Vec) * scale;
  }
};

// Spreads the prefetches of the next K block evenly over the work on this one. Issued in a burst, they would
// fill the core's queue of cache misses and stall it.
struct Prefetcher {
  std::uintptr_t next, step;

  LAMINA_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(next));
    next += step;
  }
};

// Adds one K block to the tile of `sums` that starts at `row` and `column`.
template <class Kernel, int Rows>
void multiply_tile(const Operands in, int row, int column, float* sums, Prefetcher& prefetcher) {
  constexpr int kRowWords = kBlockK / Kernel::kInputsPerWord;
  constexpr int kUnrolledWords = Kernel::kUnrolledStrips * Kernel::kStripWords;
  typename Kernel::Sum acc[Rows][kTileVectors];
  const auto for_each_sum = [&](auto body) LAMINA_ALWAYS_INLINE {
    unrolled<Rows * kTileVectors>([&](int i)
                                      LAMINA_ALWAYS_INLINE { body(i / kTileVectors, i % kTileVectors); });
  };
  sums += row * kPanelOutputs + column;
  for_each_sum([&](int r, int v) { acc[r][v] = Kernel::start(sums + r * kPanelOutputs + v * kLanes); });
  Prefetcher local = prefetcher;  // A copy can stay in registers.
  const float* x = in.x + row * kRowWords;
  const float* end = x + in.inputs / Kernel::kInputsPerWord;
  for (const std::byte* strips = in.strips; x < end;
       x += kUnrolledWords, strips += Kernel::kUnrolledStrips * Kernel::kStripBytes) {
    unrolled<kUnrolledWords>([&](int word) LAMINA_ALWAYS_INLINE {
      if (word % Kernel::kWordsPerPrefetch == 0) local.advance();
      const std::byte* strip = strips + word / Kernel::kStripWords * Kernel::kStripBytes;
      asm volatile("" ::: "memory");  // Keeping a strip's words for its next input would spill the sums.
      Vec w[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) {
        w[v] = Kernel::widen(strip, word % Kernel::kStripWords, column + v * kLanes);
      }
      for_each_sum([&](int r, int v) LAMINA_ALWAYS_INLINE {
        acc[r][v] = Kernel::add(acc[r][v], x + r * kRowWords + word, w[v]);
      });
    });
  }
  prefetcher = local;
  for_each_sum([&](int r, int v) LAMINA_ALWAYS_INLINE {
    float* total = sums + r * kPanelOutputs + v * kLanes;
    store(total, Kernel::finish(acc[r][v], total, in, row + r, column + v * kLanes));
  });
}

// The tiles get near-equal numbers of rows: a last one of a row or two would have too few independent sums to
// hide a multiply-add's latency.
template <class Kernel>
void multiply_block(const Operands& in, Index rows, float* sums, Prefetcher& prefetcher) {
  const Index tiles = ceil_div(rows, kTileRows);
  for (Index t = 0; t < tiles; ++t) {
    const Range part = split_range(rows, t, tiles);
    with_constant<kTileRows>(part.size(), [&](auto count) {
      for (int column = 0; column < kPanelOutputs; column += kTileColumns) {
        multiply_tile<Kernel, count>(in, part.begin, column, sums, prefetcher);
      }
    });
  }
}

// Calls visit(input, vector, even, odd) with the dequantized weights of inputs `input` and `input + 1`.
template <class Panel, bool Prefetches, class Visit>
LAMINA_INLINE void for_each_input_pair(const std::byte* block, Index inputs, Prefetcher& prefetcher,
                                       Visit visit) {
  constexpr int kPairs = Panel::kStripInputs / 2;
  Prefetcher local = prefetcher;
  const std::byte* strip = block + Panel::kBlockHeaderBytes;
#pragma GCC unroll 2
  for (int first = 0; first < inputs; first += Panel::kStripInputs, strip += Panel::kStripBytes) {
    if constexpr (Prefetches) {
      for (int pair = 0; pair < kPairs; ++pair) local.advance();
    }
    unrolled<kPanelVectors>([&](int v) LAMINA_ALWAYS_INLINE {
      const Vec scale = Panel::scale(block, v * kLanes);
      unrolled<kPairs>([&](int pair) LAMINA_ALWAYS_INLINE {
        visit(first + 2 * pair, v, Panel::widen(strip, 2 * pair, v * kLanes) * scale,
              Panel::widen(strip, 2 * pair + 1, v * kLanes) * scale);
      });
    });
  }
  prefetcher = local;
}

// Writes a K block's weights as float32 [input][column].
template <class Panel>
void block_to_float32(const std::byte* block, Index inputs, Prefetcher& prefetcher, float* to) {
  for_each_input_pair<Panel, true>(block, inputs, prefetcher, [=](int input, int v, Vec even, Vec odd) {
    store(to + input * kPanelOutputs + v * kLanes, even);
    store(to + (input + 1) * kPanelOutputs + v * kLanes, odd);
  });
}

// Writes a K block's weights as int16 [input / 2][column][2], with a scale for each column.
template <class Panel>
void block_to_int16(const std::byte* block, Index inputs, Prefetcher& prefetcher, float* to, float* scales) {
  Vec squares[kPanelVectors][2] = {};
  Vec inverse_scales[kPanelVectors];
  for_each_input_pair<Panel, false>(block, inputs, prefetcher,
                                    [&](int, int v, Vec even, Vec odd) LAMINA_ALWAYS_INLINE {
                                      squares[v][0] += even * even;
                                      squares[v][1] += odd * odd;
                                    });
  unrolled<kPanelVectors>([&](int v) {
    const Vec scale = sqrt(squares[v][0] + squares[v][1] + 1e-36f) * (1 / kInt16Norm);
    store(scales + v * kLanes, scale);
    inverse_scales[v] = 1.0f / scale;
  });
  for_each_input_pair<Panel, true>(block, inputs, prefetcher,
                                   [&](int input, int v, Vec even, Vec odd) LAMINA_ALWAYS_INLINE {
                                     store(to + input / 2 * kPanelOutputs + v * kLanes,
                                           to_int16x2(even * inverse_scales[v], odd * inverse_scales[v]));
                                   });
}

// The same for weights that are first divided by their inputs' factors.
template <class Panel>
void equalized_block_to_int16(const std::byte* block, Index inputs, const float* factors,
                              Prefetcher& prefetcher, float* to, float* scales) {
  alignas(kCacheLine) float floats[kBlockK * kPanelOutputs];
  for_each_input_pair<Panel, false>(block, inputs, prefetcher, [&](int input, int v, Vec even, Vec odd) {
    store(floats + input * kPanelOutputs + v * kLanes, even * (1 / factors[input]));
    store(floats + (input + 1) * kPanelOutputs + v * kLanes, odd * (1 / factors[input + 1]));
  });
  block_to_int16<Float32Panel>(reinterpret_cast<const std::byte*>(floats), inputs, prefetcher, to, scales);
}

// int8 codes are small integers already, so they keep their own scales.
template <>
void block_to_int16<Int8Panel>(const std::byte* block, Index inputs, Prefetcher& prefetcher, float* to,
                               float* scales) {
  std::memcpy(scales, block, Int8Panel::kBlockHeaderBytes);
  Prefetcher local = prefetcher;
  for (const std::byte* strip = block + Int8Panel::kBlockHeaderBytes; inputs > 0;
       inputs -= Int8Panel::kStripInputs, strip += Int8Panel::kStripBytes) {
    unrolled<Int8Panel::kStripInputs / 2>([&](int pair) LAMINA_ALWAYS_INLINE {
      local.advance();
      for (int column = 0; column < kPanelOutputs; column += kLanes, to += kLanes) {
        store(to, Int8Panel::int16_pair(strip, pair, column));
      }
    });
  }
  prefetcher = local;
}

}  // namespace

void gemm(const PackedInput& x, Range rows, const PackedWeight& weight, Index panel, float* scratch,
          const Epilogue& epilogue) {
  float* converted = scratch;  // one K block's weights
  float* scales = converted + kBlockK * kPanelOutputs;
  float* sums = scales + kPanelOutputs;
  std::fill_n(sums, rows.size() * kPanelOutputs, 0.0f);
  with_panel(weight.format, [&](auto format) {
    using Panel = decltype(format);
    const bool is_int16 = x.compute_type == ComputeType::int16;
    // With rows for many tiles, widening once into the L1 cache beats widening again in each tile's
    // registers.
    const bool widen_in_tile =
        !is_int16 && !Panel::kScaled && (std::is_same_v<Panel, Float32Panel> || rows.size() <= 3 * kTileRows);
    const Index tiles = ceil_div(rows.size(), kTileRows) * (kPanelOutputs / kTileColumns);
    const int inputs_per_prefetch =
        is_int16 ? Int16Microkernel::kInputsPerWord * Int16Microkernel::kWordsPerPrefetch : 1;
    BlockReader<Panel> reader(weight, panel);
    for (Index first = 0; first < weight.in_features; first += kBlockK) {
      const Index inputs =
          round_up(std::min<Index>(kBlockK, weight.in_features - first), Panel::kStripInputs);
      const Index prefetches = reader.strips_to_expand(inputs) + (widen_in_tile ? 0 : inputs / 2) +
                               tiles * ceil_div(inputs, inputs_per_prefetch);
      Prefetcher prefetcher{reinterpret_cast<std::uintptr_t>(reader.following()),
                            std::uintptr_t(ceil_div(reader.stored_bytes(), prefetches))};
      const std::byte* block = reader.read(first, inputs, [&] { prefetcher.advance(); });
      const auto multiply = [&](auto kernel, const void* strips) {
        const Operands in{x.at(first, rows.begin), static_cast<const std::byte*>(strips), inputs,
                          x.scale_at(first, rows.begin), scales};
        multiply_block<decltype(kernel)>(in, rows.size(), sums, prefetcher);
      };
      if (is_int16) {
        const float* factors = weight.input_factors ? weight.input_factors + first : nullptr;
        if (factors && std::any_of(factors, factors + inputs, [](float factor) { return factor != 1; })) {
          equalized_block_to_int16<Panel>(block, inputs, factors, prefetcher, converted, scales);
        } else {
          block_to_int16<Panel>(block, inputs, prefetcher, converted, scales);
        }
        multiply(Int16Microkernel{}, converted);
      } else if (widen_in_tile) {
        if constexpr (!Panel::kScaled) multiply(FloatMicrokernel<Panel>{}, block);
      } else {
        block_to_float32<Panel>(block, inputs, prefetcher, converted);
        multiply(FloatMicrokernel<Float32Panel>{}, converted);
      }
    }
  });
  epilogue(panel, rows, sums);
}

}  // namespace lamina::LAMINA_ISA
