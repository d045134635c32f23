// Gives the same codes and scales as the references in src/lamina/quant/, fast enough to run at every load.
#include "kernel.h"

namespace lamina::LAMINA_ISA {
namespace {

LAMINA_INLINE float amax_of(const float* x, Index count) {
  Vec amax{};
  for (Index i = 0; i < count; i += kLanes) amax = max(abs(load(x + i, count - i)), amax);
  return reduce_max(amax);
}

template <Format kFormat>
void quantize_8bit(const Quantize& op, Range rows) {
  constexpr float kMaxCode = kFormat == Format::int8 ? 127.0f : 448.0f;
  const Index columns = op.columns;
  std::byte* scales = op.scales + rows.begin * ceil_div(columns, kBlockK) * sizeof(float);
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index first = 0; first < columns; first += kBlockK) {
      const Index count = std::min<Index>(kBlockK, columns - first);
      const float* x = op.x + row * columns + first;
      std::byte* codes = op.codes + row * columns + first;
      const float scale =
          op.given_scales ? op.given_scales[row] : std::max(1e-18f, amax_of(x, count)) / kMaxCode;
      store(scales, scale);
      scales += sizeof scale;
      for (Index i = 0; i < count; i += kLanes) {
        const Vec scaled = load(x + i, count - i) / scale;
        store(codes + i, kFormat == Format::int8 ? to_int8(scaled) : to_fp8(scaled), count - i);
      }
    }
  }
}

// kLanes nvfp4 blocks, one in each lane, so that the search for their scales never adds across a vector.
using Nvfp4Blocks = Vec[kNvfp4Block];

// The magnitudes of e2m1 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
LAMINA_INLINE Vec round_to_fp4(Vec magnitude) {
  const Vec from_four = min(round(magnitude * 0.5f) * 2.0f, splat(6.0f));
  const Vec from_two = magnitude < 4.0f ? round(magnitude) : from_four;
  return magnitude < 2.0f ? round(magnitude * 2.0f) * 0.5f : from_two;
}

LAMINA_INLINE VecU32 to_fp4(Vec x, Vec inverse_scale) {
  const Vec magnitude = round_to_fp4(abs(x) * inverse_scale);
  const Vec from_two = magnitude < 4.0f ? magnitude + 2.0f : magnitude * 0.5f + 4.0f;
  const Vec code = magnitude < 2.0f ? magnitude * 2.0f : from_two;
  const VecU32 sign = (VecU32)x >> 28 & 8;
  return (VecU32) __builtin_convertvector(code, VecI32) | sign;
}

LAMINA_INLINE Vec decode_scale(VecI32 code) {
  return from_fp8(__builtin_convertvector(code, VecI8)) * kFp8Rescale;
}

// The e4m3 code of each block's scale with the least squared error.
VecI32 search_scales(const Quantize& op, const Nvfp4Blocks& x) {
  constexpr int kMaxFiniteCode = 126;
  Vec amax{};
  for (const Vec& element : x) amax = max(abs(element), amax);
  const VecI32 nearest = __builtin_convertvector(to_fp8(amax / 6.0f), VecI32);
  VecI32 best = nearest;
  Vec best_error = splat(__builtin_inff());
  for (int shift = op.first_shift; shift <= op.last_shift; ++shift) {
    VecI32 code = nearest + shift;
    code = code < 1 ? VecI32{} + 1 : code;
    code = code > kMaxFiniteCode ? VecI32{} + kMaxFiniteCode : code;
    const Vec scale = decode_scale(code);
    const Vec inverse_scale = 1.0f / scale;
    Vec error{};
    for (const Vec& element : x) {
      const Vec difference = abs(element) - round_to_fp4(abs(element) * inverse_scale) * scale;
      error += difference * difference;
    }
    best = error < best_error ? code : best;
    best_error = min(error, best_error);
  }
  return best;
}

// Blocks are numbered through the whole matrix, so that short rows leave no lanes idle.
void quantize_nvfp4(const Quantize& op, Range blocks) {
  if (blocks.size() == 0) return;
  constexpr int kWordCodes = 8;
  const Index blocks_per_row = ceil_div(op.columns, kNvfp4Block);
  Index row = blocks.begin / blocks_per_row;
  Index column = blocks.begin % blocks_per_row * kNvfp4Block;
  for (Index first = blocks.begin; first < blocks.end; first += kLanes) {
    const int lanes = std::min<Index>(kLanes, blocks.end - first);
    Nvfp4Blocks x = {};
    Vec tensor_scales = splat(1);
    VecI32 counts{};
    std::byte* codes[kLanes];
    for (int lane = 0; lane < lanes; ++lane) {
      const int count = std::min<Index>(kNvfp4Block, op.columns - column);
      const float* from = op.x + row * op.columns + column;
      // Whole blocks get loops of a constant length, here and below, which the compiler unrolls.
      if (count == kNvfp4Block) {
        for (int i = 0; i < kNvfp4Block; ++i) x[i][lane] = from[i];
      } else {
        for (int i = 0; i < count; ++i) x[i][lane] = from[i];
      }
      tensor_scales[lane] = op.given_scales[row];
      counts[lane] = count;
      codes[lane] = op.codes + row * ceil_div(op.columns, 2) + column / 2;
      column += kNvfp4Block;
      if (column >= op.columns) {
        column = 0;
        ++row;
      }
    }
    for (int i = 0; i < kNvfp4Block; ++i) x[i] = counts > i ? x[i] / tensor_scales : Vec{};

    const VecI32 scales = search_scales(op, x);
    store(op.scales + first, __builtin_convertvector(scales, VecI8), lanes);

    const Vec inverse_scale = 1.0f / decode_scale(scales);
    VecU32 words[kNvfp4Block / kWordCodes] = {};
    for (int i = 0; i < kNvfp4Block; ++i) {
      words[i / kWordCodes] |= to_fp4(x[i], inverse_scale) << 4 * (i % kWordCodes);
    }
    for (int lane = 0; lane < lanes; ++lane) {
      const std::uint32_t block[] = {words[0][lane], words[1][lane]};
      if (counts[lane] == kNvfp4Block) {
        std::memcpy(codes[lane], block, sizeof block);
      } else {
        std::memcpy(codes[lane], block, ceil_div(counts[lane], 2));
      }
    }
  }
}

}  // namespace

template <>
void run(const Quantize& op, Worker& worker) {
  if (op.format == Format::int8) {
    quantize_8bit<Format::int8>(op, worker.share(op.rows));
  } else if (op.format == Format::fp8) {
    quantize_8bit<Format::fp8>(op, worker.share(op.rows));
  } else if (op.format == Format::nvfp4) {
    quantize_nvfp4(op, worker.share(op.rows * ceil_div(op.columns, kNvfp4Block)));
  }
}

}  // namespace lamina::LAMINA_ISA
