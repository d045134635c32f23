// The instruction sets that the kernels are compiled for.
#pragma once

#include <string>
#include <vector>

#include "worker.h"

#define LAMINA_ASSEMBLES_AMX (__GNUC__ >= 11 || __clang_major__ >= 12)

namespace lamina {

enum class Level { portable, avx2, avx512 };

const char* name_of(Level level);

// Those that this CPU can run, fastest first.
std::vector<Level> supported_levels();

Level level_named(const std::string& name);  // of those

// Whether a level multiplies 16-bit integers faster than float32 on this CPU.
bool has_fast_int16(Level level);

// Zen 3 follows several streams by itself, and prefetches far ahead of them cost it a sixth of its bandwidth.
bool prefers_near_prefetch();

// Whether the AVX-512 level can use AMX. Asking obtains the system's permission.
bool has_amx();

// clang-format off
namespace portable { template <class Args> void run(const Args&, Worker&); }
namespace avx2 { template <class Args> void run(const Args&, Worker&); }
namespace avx512 { template <class Args> void run(const Args&, Worker&); }
// clang-format on

template <class Args>
auto kernel_for([[maybe_unused]] Level level) {
#if defined(__x86_64__)
  if (level == Level::avx512) return avx512::run<Args>;
  if (level == Level::avx2) return avx2::run<Args>;
#endif
  return portable::run<Args>;
}

}  // namespace lamina
