// The formats of KV cache entries. read and write move min(count, kLanes) channels. In a scaled format, an
// entry's value is what read gives, times kRescale, times the entry's scale.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_ISA {

struct UnscaledStorage {
  static constexpr bool kScaled = false;
};

struct Float32Storage : UnscaledStorage {
  using Code = float;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) { return load(from, count); }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, v, count); }
};

struct BFloat16Storage : UnscaledStorage {
  using Code = std::uint16_t;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_bfloat16(load<VecU16>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_bfloat16(v), count); }
};

struct Float16Storage : UnscaledStorage {
  using Code = std::uint16_t;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_float16(load<VecU16>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_float16(v), count); }
};

struct Int8Storage {
  using Code = std::int8_t;
  static constexpr bool kScaled = true;
  static constexpr float kMaxCode = 127;
  static constexpr float kRescale = 1;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_int8(load<VecI8>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_int8(v), count); }
};

struct Fp8Storage {
  using Code = std::int8_t;
  static constexpr bool kScaled = true;
  static constexpr float kMaxCode = 448;
  static constexpr float kRescale = kFp8Rescale;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_fp8(load<VecI8>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_fp8(v), count); }
};

template <class Body>
LAMINA_INLINE void with_storage(Format format, Body body) {
  switch (format) {
    case Format::float32:
      return body(Float32Storage{});
    case Format::bfloat16:
      return body(BFloat16Storage{});
    case Format::float16:
      return body(Float16Storage{});
    case Format::int8:
      return body(Int8Storage{});
    case Format::fp8:
      return body(Fp8Storage{});
    default:  // The others are for weights.
      return;
  }
}

template <class Storage>
LAMINA_INLINE typename Storage::Code* codes(const KVTensor& cache, Index entry) {
  return reinterpret_cast<typename Storage::Code*>(cache.data) + entry * cache.stride;
}

// The same scale as the reference in src/lamina/ops/kv_formats.py.
// A NaN among the channels makes it NaN.
inline float entry_scale(const KVTensor& cache, const float* x, float max_code) {
  Vec amax = splat(1e-18f);
  Vec nan_or_zero{};
  for (Index i = 0; i < cache.dim; i += kLanes) {
    const Vec magnitudes = min(splat(1e18f), abs(load(x + i, cache.dim - i)));
    amax = max(magnitudes, amax);
    nan_or_zero += magnitudes * 0.0f;
  }
  const float scale = cache.static_scale ? cache.static_scale : reduce_max(amax) / max_code;
  return scale + reduce_sum(nan_or_zero);
}

// Encodes cache.dim channels as one entry.
inline void write_entry(const KVTensor& cache, Index entry, const float* x) {
  with_storage(cache.format, [&](auto storage) {
    auto* to = codes<decltype(storage)>(cache, entry);
    float scale = 1;
    if constexpr (storage.kScaled) {
      const VecU16 rounded = to_bfloat16(splat(entry_scale(cache, x, storage.kMaxCode)));
      cache.scales[entry] = rounded[0];
      scale = from_bfloat16(rounded)[0];
    }
    for (Index i = 0; i < cache.dim; i += kLanes) {
      storage.write(to + i, load(x + i, cache.dim - i) / scale, cache.dim - i);
    }
  });
}

// Decodes adjacent entries into [count, cache.dim].
inline void read_entries(const KVTensor& cache, Index entry, Index count, float* out) {
  with_storage(cache.format, [&, dim = cache.dim](auto storage) {
    for (Index n = 0; n < count; ++n, out += dim) {
      const auto* from = codes<decltype(storage)>(cache, entry + n);
      float scale = 1;
      if constexpr (storage.kScaled) {
        scale = from_bfloat16(VecU16{cache.scales[entry + n]})[0] * storage.kRescale;
      }
      Index i = 0;
#pragma GCC unroll 4
      for (; i + kLanes <= dim; i += kLanes) store(out + i, storage.read(from + i) * scale);
      if (i < dim) store(out + i, storage.read(from + i, dim - i) * scale, dim - i);
    }
  });
}

}  // namespace lamina::LAMINA_ISA
