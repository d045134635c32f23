#include "packed_input.h"

namespace lamina::LAMINA_ISA {
namespace {

// One K block of one row of x, padded with zeros.
struct InputBlock {
  static constexpr int kVectors = kBlockK / kLanes;
  Vec vectors[kVectors];

  LAMINA_INLINE InputBlock(const InputRow& row, Index first) {
    const float* x = row.data + first;
    const Index inputs = row.inputs - first;
    if (row.order) {
      float gathered[kBlockK] = {};
      for (Index i = 0; i < std::min<Index>(inputs, kBlockK); ++i) {
        if (row.order[first + i] >= 0) gathered[i] = row.data[row.order[first + i]];
      }
      std::memcpy(vectors, gathered, sizeof vectors);
    } else if (inputs < kBlockK) {
      std::memset(vectors, 0, sizeof vectors);
      std::memcpy(vectors, x, inputs * sizeof *x);
    } else {
      for (int v = 0; v < kVectors; ++v) vectors[v] = load(x + v * kLanes);
    }
  }

  LAMINA_INLINE void multiply(const float* factors) {
    for (int v = 0; v < kVectors; ++v) vectors[v] *= load(factors + v * kLanes);
  }

  // These two become scales, so neither is ever zero, and a NaN among the inputs makes both NaN.
  LAMINA_INLINE float l2_norm() const {
    Vec squares[2] = {};
    for (int v = 0; v < kVectors; ++v) squares[v % 2] += vectors[v] * vectors[v];
    return __builtin_sqrtf(reduce_sum(squares[0] + squares[1]) + 1e-36f);
  }
  LAMINA_INLINE float amax() const {
    Vec maxima = splat(1e-30f);
    Vec nan_or_zero{};
    for (const Vec& x : vectors) {
      maxima = max(abs(x), maxima);
      nan_or_zero += x * 0.0f;
    }
    return reduce_max(maxima) + reduce_sum(nan_or_zero);
  }

  LAMINA_INLINE void store_int16(void* to, float scale) const {
    const float inverse_scale = 1 / scale;
    for (int v = 0; v < kVectors; ++v)
      store(static_cast<VecU16*>(to) + v, to_int16(vectors[v] * inverse_scale));
  }

  // The inputs in bfloat16, followed by their rounding errors in bfloat16.
  LAMINA_INLINE void store_split_bfloat16(void* to) const {
    for (int v = 0; v < kVectors; ++v) {
      const VecU16 high = to_bfloat16(vectors[v]);
      store(static_cast<VecU16*>(to) + v, high);
      store(static_cast<VecU16*>(to) + kVectors + v, to_bfloat16(vectors[v] - from_bfloat16(high)));
    }
  }
};

template <int Size>
LAMINA_INLINE void store_int8_group(const Vec* x, float inverse_row_scale, int center,
                                    Int8Group<Size>& group) {
  constexpr int kVectors = Size / kLanes;
  Vec maxima{};
  for (int v = 0; v < kVectors; ++v) maxima = max(abs(x[v]), maxima);
  // Rounded up, so that no code is too large. The comparison also replaces NaN, which the row's scale keeps.
  const float wanted = reduce_max(maxima) * inverse_row_scale * (1.0f / 127);
  const std::int16_t multiplier = wanted < 32766 ? int(wanted) + 1 : 32767;
  const float inverse_scale = inverse_row_scale / multiplier;
  Vec sums{};
  for (int v = 0; v < kVectors; ++v) {
    const Vec codes = round(x[v] * inverse_scale);
    sums += codes;
    const Vec reordered = swap_middle_lanes(codes);
    store(group.codes + v * kLanes, narrow_to_int8(__builtin_convertvector(reordered, VecI32)));
  }
  group.multiplier = {{multiplier, multiplier}, float(multiplier)};
  sums = sums == sums ? sums : Vec{};  // No integer holds NaN.
  const Float4 by_place = fold_to_float4(sums, [](Float4 a, Float4 b) { return a + b; });
  const int even = by_place[0] + by_place[2];
  const int odd = by_place[1] + by_place[3];
  group.sum = float(even + odd) * multiplier;
  group.centering = {{std::uint16_t(-center * even), std::uint16_t(-center * odd)}, -center * (even + odd)};
}

template <int Size>
void pack_int8_row(const PackedInput& packed, Index row, const InputRow& x, int center) {
  const Index inputs = x.inputs;
  float amax = 0;
  for (Index first = 0; first < inputs; first += kBlockK) {
    const float block_amax = InputBlock(x, first).amax();
    if (block_amax > amax || block_amax != block_amax) amax = block_amax;
  }
  packed.row_scale(row) = amax / (127 * 32767);
  const float inverse_row_scale = 1 / packed.row_scale(row);
  for (Index first = 0; first < inputs; first += kBlockK) {
    const InputBlock block(x, first);
    for (int input = 0; input < kBlockK; input += Size) {
      store_int8_group(block.vectors + input / kLanes, inverse_row_scale, center,
                       *packed.group_at<Size>(first + input, row));
    }
  }
}

}  // namespace

void PackedInput::pack_row(Index row, const InputRow& x, const PackedWeight& weight) const {
  const Index inputs = weight.in_features;
  if (compute_type == ComputeType::int8) {
    const int center = has_signed_bytes(weight.format) ? kSignedShift : center_of(weight.format);
    return (unit_inputs(weight.format) == 16 ? pack_int8_row<16> : pack_int8_row<32>)(*this, row, x, center);
  }
  for (Index first = 0; first < inputs; first += kBlockK) {
    InputBlock block(x, first);
    float* to = at(first, row);
    if (compute_type == ComputeType::float32) {
      std::memcpy(to, block.vectors, sizeof block.vectors);
    } else if (compute_type == ComputeType::int16) {
      if (weight.input_factors) block.multiply(weight.input_factors + first);
      // int8 weights are too small to overflow a sum, so x can have the whole range.
      const float scale = weight.format == Format::int8 ? block.amax() / 32767 : block.l2_norm() / kInt16Norm;
      *scale_at(first, row) = scale;
      block.store_int16(to, scale);
    } else {
      block.store_split_bfloat16(to);
    }
  }
}

}  // namespace lamina::LAMINA_ISA
