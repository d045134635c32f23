// Fills panels in the scaled formats, exactly as src/lamina/ops/quantised.py does, but fast enough for every
// load.
#include "panels.h"

namespace lamina::LAMINA_LEVEL {
namespace {

using Columns = Vec[kChunk];  // kLanes columns of one chunk

LAMINA_INLINE Vec peak_of(const Vec* x, int count) {
  Vec peak{};
  for (int i = 0; i < count; ++i) peak = max(abs(x[i]), peak);
  return peak;
}

template <class Panel>
void write_bytes(const Columns& x, Index depth, const Vec* given, std::byte* chunk, int column) {
  constexpr bool kIntegers = std::is_same_v<Panel, Int8Panel>;
  const Vec peak = peak_of(x, kChunk);
  const Vec scale = given ? *given : max(splat(1e-18f), peak) / (kIntegers ? 127.0f : 448.0f);
  const auto in_fp8 = [&](Vec weights) { return from_fp8(to_fp8(weights / scale)) * kFp8Gain; };
  // A given scale may leave fp8's codes small. A power of two lifts them to the top, and changes no value.
  const Vec lift =
      kIntegers ? splat(1) : (Vec)((Bits)(448 / max(splat(0x1p-9f), abs(in_fp8(peak)))) & 0x7f800000);
  store(chunk + column * 4, scale / lift);
  for (Index first = 0; first < depth; first += 4) {
    Bits word{};
    for (int i = 0; i < 4; ++i) {
      const Vec weights = x[first + i];
      const Bytes code = kIntegers ? to_int8(weights / scale) : to_fp8(in_fp8(weights) * lift);
      word |= (__builtin_convertvector(code, Bits) & 255) << 8 * place_in_word(i, 4);
    }
    store(chunk + Panel::kHeader + first / 4 * Panel::kBytes + column * 4, word);
  }
}

LAMINA_INLINE Vec nearest_fp4(Vec size) {
  return size < 2.0f   ? round(size * 2.0f) * 0.5f
         : size < 4.0f ? round(size)
                       : min(round(size * 0.5f) * 2.0f, splat(6.0f));
}

LAMINA_INLINE Vec scale_of(Ints code) { return from_fp8(__builtin_convertvector(code, Bytes)) * kFp8Gain; }

Ints best_fp4_scale(const Quantise& op, const Vec* x) {
  const Ints usual = __builtin_convertvector(to_fp8(peak_of(x, kNvfp4Block) / 6.0f), Ints);
  Ints best = usual;
  Vec least = splat(__builtin_inff());
  for (int shift = op.first_shift; shift <= op.last_shift; ++shift) {
    const Ints code = usual + shift < 1 ? Ints{} + 1 : usual + shift > 126 ? Ints{} + 126 : usual + shift;
    const Vec scale = scale_of(code), inverse = 1.0f / scale;
    Vec error{};
    for (int i = 0; i < kNvfp4Block; ++i) {
      const Vec miss = abs(x[i]) - nearest_fp4(abs(x[i]) * inverse) * scale;
      error += miss * miss;
    }
    best = error < least ? code : best, least = min(error, least);
  }
  return best;
}

void write_nibbles(const Quantise& op, const Columns& x, Index depth, std::byte* chunk, int column) {
  for (int first = 0; first < kChunk; first += kNvfp4Block) {
    const Ints scale = best_fp4_scale(op, x + first);
    store(chunk + first / kNvfp4Block * kPanel + column, __builtin_convertvector(scale, Bytes));
    const Vec inverse = 1.0f / scale_of(scale);
    for (int start = first; start < std::min<Index>(first + kNvfp4Block, depth); start += 8) {
      Bits word{};
      for (int i = 0; i < 8; ++i) {
        const Vec size = nearest_fp4(abs(x[start + i]) * inverse);
        const Vec code = size < 2.0f ? size * 2.0f : size < 4.0f ? size + 2.0f : size * 0.5f + 4.0f;
        word |= ((Bits) __builtin_convertvector(code, Ints) | ((Bits)x[start + i] >> 28 & 8))
                << 4 * place_in_word(i, 8);
      }
      store(chunk + Nvfp4Panel::kHeader + start / 8 * Nvfp4Panel::kBytes + column * 4, word);
    }
  }
}

}  // namespace

template <>
void run(const Quantise& op, Worker& worker) {
  const Index inputs = op.out.inputs, chunks = ceil_div(inputs, kChunk);
  const Range parts = worker.share(op.out.outputs / kLanes);
  for (Index row = parts.begin * kLanes; row < parts.end * kLanes; row += kLanes) {
    auto* panel = const_cast<std::byte*>(op.out.panels) + row / kPanel * op.out.panel_bytes;
    for (Index index = 0; index < chunks; ++index) {
      const Index depth = std::min<Index>(kChunk, inputs - index * kChunk), column = row % kPanel;
      Columns x = {};
      Vec given{};
      for (int lane = 0; lane < kLanes; ++lane) {
        for (Index i = 0; i < depth; ++i) x[i][lane] = op.x[(row + lane) * inputs + index * kChunk + i];
        if (op.scales) given[lane] = op.scales[(row + lane) * chunks + index];
      }
      const Vec* scale = op.scales ? &given : nullptr;
      if (op.out.format == Format::int8) {
        write_bytes<Int8Panel>(x, depth, scale, panel + index * kChunkBytes<Int8Panel>, column);
      } else if (op.out.format == Format::fp8) {
        write_bytes<Fp8Panel>(x, depth, scale, panel + index * kChunkBytes<Fp8Panel>, column);
      } else {
        store(panel + column * 4, given);
        for (Vec& weights : x) weights /= given;
        write_nibbles(op, x, depth, panel + Nvfp4Panel::kPanelHeader + index * kChunkBytes<Nvfp4Panel>,
                      column);
      }
    }
  }
}

}  // namespace lamina::LAMINA_LEVEL
