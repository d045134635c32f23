// The formats of cache entries. read and write move up to kLanes channels, of which `count` exist.
#pragma once

#include "kernel.h"

namespace lamina::LAMINA_LEVEL {

struct Float32Storage {
  using Code = float;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) { return load(from, count); }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, v, count); }
};

struct BFloat16Storage {
  using Code = std::uint16_t;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_bfloat16(load<Halves>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_bfloat16(v), count); }
};

struct Float16Storage {
  using Code = std::uint16_t;
  static LAMINA_INLINE Vec read(const Code* from, Index count = kLanes) {
    return from_float16(load<Halves>(from, count));
  }
  static LAMINA_INLINE void write(Code* to, Vec v, Index count) { store(to, to_float16(v), count); }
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
  }
}

template <class Storage>
LAMINA_INLINE typename Storage::Code* codes(const Store& store, Index entry) {
  return reinterpret_cast<typename Storage::Code*>(store.data) + entry * store.stride;
}

// Encodes store.dim channels as one entry.
inline void write_entry(const Store& store, Index entry, const float* x) {
  with_storage(store.format, [&](auto storage) {
    auto* to = codes<decltype(storage)>(store, entry);
    for (Index i = 0; i < store.dim; i += kLanes)
      storage.write(to + i, load(x + i, store.dim - i), store.dim - i);
  });
}

// Decodes adjacent entries into [count, store.dim].
inline void read_entries(const Store& store, Index entry, Index count, float* out) {
  with_storage(store.format, [&, dim = store.dim](auto storage) {
    for (Index n = 0; n < count; ++n, out += dim) {
      const auto* from = codes<decltype(storage)>(store, entry + n);
      for (Index i = 0; i < dim; i += kLanes)
        LAMINA_LEVEL::store(out + i, storage.read(from + i, dim - i), dim - i);
    }
  });
}

}  // namespace lamina::LAMINA_LEVEL
