// The formats of cache entries. read and write move up to kLanes channels, of which `count` exist.
// In a scaled format, an entry is what read gives, times kGain, times the entry's scale.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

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
    return from_bfloat16(load<Halves>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_bfloat16(v), count); }
};

struct Float16Storage : UnscaledStorage {
  using Code = std::uint16_t;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_float16(load<Halves>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_float16(v), count); }
};

struct Int8Storage {
  using Code = std::int8_t;
  static constexpr bool kScaled = true;
  static constexpr float kLargest = 127, kGain = 1;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_int8(load<Bytes>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_int8(v), count); }
};

struct Fp8Storage {
  using Code = std::int8_t;
  static constexpr bool kScaled = true;
  static constexpr float kLargest = 448, kGain = kFp8Gain;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_fp8(load<Bytes>(from, count));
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
    case Format::rough_fp8:
    case Format::nvfp4:  // Weights only.
      return;
  }
}

template <class Storage>
LAMINA_INLINE typename Storage::Code* codes(const Store& store, Index entry) {
  return reinterpret_cast<typename Storage::Code*>(store.data) + entry * store.stride;
}

// As in ops/kv_formats.py. A NaN among the channels makes the scale NaN.
inline float scale_for(const Store& store, const float* x, float largest_code) {
  Vec peaks = splat(1e-18f), nans{};
  for (Index i = 0; i < store.dim; i += kLanes) {
    const Vec sizes = min(splat(1e18f), abs(load(x + i, store.dim - i)));
    peaks = max(sizes, peaks), nans += sizes * 0.0f;
  }
  return (store.fixed_scale ? store.fixed_scale : largest(peaks) / largest_code) + sum(nans);
}

// Encodes store.dim channels as one entry.
inline void write_entry(const Store& store, Index entry, const float* x) {
  with_storage(store.format, [&](auto storage) {
    auto* to = codes<decltype(storage)>(store, entry);
    float scale = 1;
    if constexpr (storage.kScaled) {
      const Halves rounded = to_bfloat16(splat(scale_for(store, x, storage.kLargest)));
      store.scales[entry] = rounded[0], scale = from_bfloat16(rounded)[0];
    }
    for (Index i = 0; i < store.dim; i += kLanes) {
      storage.write(to + i, load(x + i, store.dim - i) / scale, store.dim - i);
    }
  });
}

// Decodes adjacent entries into [count, store.dim].
inline void read_entries(const Store& store, Index entry, Index count, float* out) {
  with_storage(store.format, [&, dim = store.dim](auto storage) {
    for (Index n = 0; n < count; ++n, out += dim) {
      const auto* from = codes<decltype(storage)>(store, entry + n);
      float scale = 1;
      if constexpr (storage.kScaled)
        scale = from_bfloat16(Halves{store.scales[entry + n]})[0] * storage.kGain;
      Index i = 0;
#pragma GCC unroll 4
      for (; i + kLanes <= dim; i += kLanes) LAMINA_LEVEL::store(out + i, storage.read(from + i) * scale);
      if (i < dim) LAMINA_LEVEL::store(out + i, storage.read(from + i, dim - i) * scale, dim - i);
    }
  });
}

}  // namespace lamina::LAMINA_LEVEL
