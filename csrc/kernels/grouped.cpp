#include "grouped.h"

#include "panels.h"

namespace lamina::LAMINA_ISA {
namespace {

constexpr int bytes_of(ScaleFormat format) {
  if (format == ScaleFormat::float32) return 4;
  return format == ScaleFormat::float16 || format == ScaleFormat::bfloat16 ? 2 : 1;
}

// The v-th vector of an array. An e4m3 is still to be multiplied by kFp8Rescale.
template <ScaleFormat kFormat>
LAMINA_INLINE Vec load_scales(const std::byte* array, int v) {
  const std::byte* from = array + v * kLanes * bytes_of(kFormat);
  if constexpr (kFormat == ScaleFormat::float32) return load(from);
  if constexpr (kFormat == ScaleFormat::float16) return from_float16(load<VecU16>(from));
  if constexpr (kFormat == ScaleFormat::bfloat16) return from_bfloat16(load<VecU16>(from));
  if constexpr (kFormat == ScaleFormat::e4m3) return from_fp8(load<VecI8>(from));
  if constexpr (kFormat == ScaleFormat::e8m0)
    return (Vec)(((VecU32)sign_extend(load<VecI8>(from)) & 255) << 23);
  if constexpr (kFormat == ScaleFormat::int8) return from_int8(load<VecI8>(from));
}

template <ScaleFormat kFormat>
void read_header(const PackedWeight& weight, const std::byte* panel, const std::byte* block,
                 BlockScales& to) {
  const Scaling scaling = weight.scaling;
  const int groups = kBlockK / scaling.group_size;
  const Index scale_bytes = groups * kPanelOutputs * bytes_of(kFormat);
  const std::byte* mins = block + scale_bytes;
  const std::byte* zeros = scaling.has_mins ? mins + scale_bytes : mins;
  const std::byte* super_scales = zeros + ceil_div(groups * scaling.zero_bits, 8) * kPanelOutputs;

  Vec factors[kPanelVectors];
  unrolled<kPanelVectors>([&](int v) LAMINA_ALWAYS_INLINE {
    factors[v] =
        splat((kFormat == ScaleFormat::e4m3 ? kFp8Rescale : 1) / (weight.format == Format::fp4 ? 2 : 1));
    if (kFormat == ScaleFormat::int8) factors[v] *= load_scales<ScaleFormat::float16>(super_scales, v);
    if (scaling.has_global_scale) factors[v] *= load_scales<ScaleFormat::float32>(panel, v);
  });
  // offset_of(group, vector, scale)
  const auto fill = [&](auto offset_of) LAMINA_ALWAYS_INLINE {
    for (int g = 0; g < groups; ++g) {
      unrolled<kPanelVectors>([&](int v) LAMINA_ALWAYS_INLINE {
        const Vec scale = load_scales<kFormat>(block, g * kPanelVectors + v) * factors[v];
        to.scales[g][v] = scale;
        to.offsets[g][v] = offset_of(g, v, scale);
      });
    }
  };

  // The code that counts as 0 in the kernels. A signed byte is an 8-bit code less 128.
  const float center = has_signed_bytes(weight.format) ? 128 : center_of(weight.format);
  if (scaling.zero_bits) {
    const int per_byte = 8 / scaling.zero_bits;
    const int mask = (1 << scaling.zero_bits) - 1;
    fill([&](int g, int v, Vec scale) LAMINA_ALWAYS_INLINE {
      const int row = per_byte == 2 ? g / 2 : g;
      const VecI32 bytes = sign_extend(load<VecI8>(zeros + row * kPanelOutputs + v * kLanes));
      return (center - __builtin_convertvector(bytes >> 4 * (g & (per_byte - 1)) & mask, Vec)) * scale;
    });
  } else if (scaling.has_mins) {
    fill([&](int g, int v, Vec scale) LAMINA_ALWAYS_INLINE {
      Vec least = load_scales<kFormat>(mins, g * kPanelVectors + v);
      if (kFormat == ScaleFormat::int8)
        least *= load_scales<ScaleFormat::float16>(super_scales, kPanelVectors + v);
      return center * scale + least;
    });
  } else {
    fill([&](int, int, Vec scale) LAMINA_ALWAYS_INLINE { return (center - scaling.fixed_zero) * scale; });
  }
}

}  // namespace

void BlockScales::read(const PackedWeight& weight, const std::byte* panel, const std::byte* block) {
  switch (weight.scaling.format) {
    case ScaleFormat::float32:
      return read_header<ScaleFormat::float32>(weight, panel, block, *this);
    case ScaleFormat::float16:
      return read_header<ScaleFormat::float16>(weight, panel, block, *this);
    case ScaleFormat::bfloat16:
      return read_header<ScaleFormat::bfloat16>(weight, panel, block, *this);
    case ScaleFormat::e4m3:
      return read_header<ScaleFormat::e4m3>(weight, panel, block, *this);
    case ScaleFormat::e8m0:
      return read_header<ScaleFormat::e8m0>(weight, panel, block, *this);
    case ScaleFormat::int8:
      return read_header<ScaleFormat::int8>(weight, panel, block, *this);
  }
}

void expand_grouped_block(const PackedWeight& weight, const std::byte* panel, const std::byte* block,
                          Index inputs, float* to) {
  BlockScales header;
  header.read(weight, panel, block);
  with_codes(weight.format, [&](auto codes) {
    using Codes = decltype(codes);
    const std::byte* unit = block + weight.scaling.header_bytes;
    for (Index first = 0; first < inputs; first += Codes::kInputs, unit += Codes::kBytes) {
      const Index group = first / weight.scaling.group_size;
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec scale = header.scales[group][v];
        const Vec offset = Codes::kHasOffsets ? header.offsets[group][v] : Vec{};
        unrolled<Codes::kWords>([&](int word) LAMINA_ALWAYS_INLINE {
          const VecU32 bytes = Codes::bytes(unit, word, v * kLanes);
          unrolled<4>([&](int i) LAMINA_ALWAYS_INLINE {
            const VecI32 code = (byte_to_top(bytes, byte_in_word(i)) >> 24) - Codes::kCenter;
            store(to + (first + 4 * word + i) * kPanelOutputs + v * kLanes,
                  __builtin_convertvector(code, Vec) * scale + offset);
          });
        });
      }
    }
  });
}

template <>
void run(const PackLines& op, const Launch& launch) {
  launch.pool.parallel_items(op.panels, [&](Index panel, Worker) {
    const PackLines in = op;  // A copy, or the compiler would reload it after every store.
    std::byte* block = in.first_line + panel * in.panel_bytes;
    for (Index first = 0; first < in.lines; first += in.block_lines, block += in.block_bytes) {
      const Index lines = std::min(in.block_lines, in.lines - first);
      for (Index row = 0; row < kPanelOutputs; ++row) {
        const std::byte* from = in.words + (panel * kPanelOutputs + row) * in.row_bytes + 4 * first;
        for (Index line = 0; line < lines; ++line) {
          store(block + line * kLineBytes + 4 * row, load<std::uint32_t>(from + 4 * line));
        }
      }
      for (std::byte* place = block; place < block + lines * kLineBytes; place += sizeof(VecU32)) {
        const VecU32 words = load<VecU32>(place);
        const VecU32 differing = (words >> in.distance ^ words) & in.mask;
        store(place, words ^ differing ^ differing << in.distance);
      }
    }
  });
}

}  // namespace lamina::LAMINA_ISA
