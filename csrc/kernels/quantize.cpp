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

// kLanes groups of a 4-bit format, one in each lane, so that the search for their scales never adds across a
// vector. Groups are numbered through the whole matrix, so that short rows leave no lanes idle.
template <int Size>
struct Groups {
  static constexpr int kWordCodes = 8;

  Vec x[Size] = {};  // padded with zeros
  Vec given_scales = splat(1);
  int lanes;
  int counts[kLanes];
  std::byte* codes[kLanes];

  LAMINA_INLINE Groups(const Quantize& op, Index first, Index end)
      : lanes(std::min<Index>(kLanes, end - first)) {
    Index row = first / ceil_div(op.columns, Size);
    Index column = first % ceil_div(op.columns, Size) * Size;
    for (int lane = 0; lane < lanes; ++lane) {
      const int count = std::min<Index>(Size, op.columns - column);
      const float* from = op.x + row * op.columns + column;
      // Whole groups get loops of a constant length, here and below, which the compiler unrolls.
      if (count == Size) {
        for (int i = 0; i < Size; ++i) x[i][lane] = from[i];
      } else {
        for (int i = 0; i < count; ++i) x[i][lane] = from[i];
      }
      if (op.given_scales) given_scales[lane] = op.given_scales[row];
      counts[lane] = count;
      codes[lane] = op.codes + row * ceil_div(op.columns, 2) + column / 2;
      column += Size;
      if (column >= op.columns) {
        column = 0;
        ++row;
      }
    }
  }

  template <class Encode>
  LAMINA_INLINE void store_codes(Encode encode) const {
    VecU32 words[Size / kWordCodes] = {};
    for (int i = 0; i < Size; ++i) words[i / kWordCodes] |= encode(x[i]) << 4 * (i % kWordCodes);
    for (int lane = 0; lane < lanes; ++lane) {
      std::uint32_t group[Size / kWordCodes];
      for (int i = 0; i < Size / kWordCodes; ++i) group[i] = words[i][lane];
      if (counts[lane] == Size) {
        std::memcpy(codes[lane], group, sizeof group);
      } else {
        std::memcpy(codes[lane], group, ceil_div(counts[lane], 2));
      }
    }
  }
};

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
VecI32 search_scales(const Quantize& op, const Vec (&x)[kNvfp4Block]) {
  constexpr int kMaxFiniteCode = 126;
  Vec amax{};
  for (const Vec& element : x) amax = max(abs(element), amax);
  const VecI32 nearest = __builtin_convertvector(to_fp8(amax / 6.0f), VecI32);
  VecI32 best = nearest;
  Vec best_error = splat(__builtin_inff());
  for (Index i = 0; i < op.num_candidates; ++i) {
    VecI32 code = nearest + int(op.candidates[i]);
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

void quantize_nvfp4(const Quantize& op, Range range) {
  for (Index first = range.begin; first < range.end; first += kLanes) {
    Groups<kNvfp4Block> groups(op, first, range.end);
    for (Vec& element : groups.x) element /= groups.given_scales;
    const VecI32 scales = search_scales(op, groups.x);
    store(op.scales + first, __builtin_convertvector(scales, VecI8), groups.lanes);
    const Vec inverse_scale = 1.0f / decode_scale(scales);
    groups.store_codes([&](Vec element) { return to_fp4(element, inverse_scale); });
  }
}

// The 16 values that an int4 group can hold, as nearly centered on `middle` as a whole zero point allows.
struct Int4Grid {
  Vec scale, inverse_scale, zero;

  LAMINA_INLINE Int4Grid(Vec wanted_scale, Vec middle)
      : scale(from_float16(to_float16(max(wanted_scale, splat(0x1p-24f))))),
        inverse_scale(1.0f / scale),
        zero(min(max(round(7.5f - middle / scale), Vec{}), splat(15))) {}

  // The code less the zero point.
  LAMINA_INLINE Vec steps(Vec x) const { return round(min(max(x * inverse_scale, -zero), 15.0f - zero)); }
};

// The scale of each group with the least squared error.
Vec search_scales(const Quantize& op, const Vec (&x)[kInt4Group], Vec low, Vec high) {
  Vec best{};
  Vec best_error = splat(__builtin_inff());
  for (Index i = 0; i < op.num_candidates; ++i) {
    const Int4Grid grid((high - low) / op.candidates[i], (high + low) * 0.5f);
    Vec errors[2] = {};
    for (int j = 0; j < kInt4Group; ++j) {
      const Vec difference = x[j] - grid.steps(x[j]) * grid.scale;
      errors[j % 2] += difference * difference;
    }
    const Vec error = errors[0] + errors[1];
    best = error < best_error ? grid.scale : best;
    best_error = min(error, best_error);
  }
  return best;
}

void quantize_int4(const Quantize& op, Range range) {
  for (Index first = range.begin; first < range.end; first += kLanes) {
    const Groups<kInt4Group> groups(op, first, range.end);
    Vec low{}, high{};
    for (const Vec& element : groups.x) {
      low = min(element, low);
      high = max(element, high);
    }
    const Vec scale = op.given_scales ? groups.given_scales : search_scales(op, groups.x, low, high);
    const Int4Grid grid(scale, (high + low) * 0.5f);
    store(op.scales + 2 * first, to_float16(grid.scale), groups.lanes);
    store(op.zeros + first, to_int8(grid.zero), groups.lanes);
    groups.store_codes([&](Vec element) {
      return (VecU32) __builtin_convertvector(grid.steps(element) + grid.zero, VecI32);
    });
  }
}

}  // namespace

template <>
void run(const Quantize& op, const Launch& launch) {
  if (op.format == Format::int8) {
    launch.pool.parallel_ranges(op.rows, [&](Range rows, Worker) { quantize_8bit<Format::int8>(op, rows); });
  } else if (op.format == Format::fp8) {
    launch.pool.parallel_ranges(op.rows, [&](Range rows, Worker) { quantize_8bit<Format::fp8>(op, rows); });
  } else if (op.format == Format::fp4) {
    launch.pool.parallel_ranges(op.rows * ceil_div(op.columns, kNvfp4Block),
                                [&](Range blocks, Worker) { quantize_nvfp4(op, blocks); });
  } else if (op.format == Format::int4) {
    launch.pool.parallel_ranges(op.rows * ceil_div(op.columns, kInt4Group),
                                [&](Range groups, Worker) { quantize_int4(op, groups); });
  }
}

}  // namespace lamina::LAMINA_ISA
