// The instruction sets (ISAs) that the kernels are compiled for, and what this CPU supports.
#pragma once

#include <string>
#include <vector>

#include "launch.h"

// AVX-VNNI came with the same compilers.
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define LAMINA_COMPILER_HAS_AMX 1
#else
#define LAMINA_COMPILER_HAS_AMX 0
#endif

namespace lamina {

enum class Isa { portable, avx2, avx512 };

const char* isa_name(Isa isa);

// Those that this CPU can run, fastest first.
std::vector<Isa> supported_isas();

// Throws unless this CPU can run it.
Isa parse_isa(const std::string& name);

// Whether this ISA multiplies 16-bit integers faster than float32 on this CPU.
bool has_fast_int16(Isa isa);

// Whether this ISA has VNNI on this CPU, which adds four products of bytes to each lane in one instruction.
bool has_vnni(Isa isa);

// ARM's counterpart of VNNI, and its product of 2 x 8 and 8 x 2 bytes.
bool has_arm_dot_product();
bool has_arm_i8mm();

// Zen 3's hardware prefetcher follows several streams by itself, and software prefetches far ahead of them
// cost a sixth of its bandwidth.
bool prefers_near_prefetch();

// Zen 5 loses a third of its bandwidth when one load instruction walks three streams in turn, and none with a
// single stream that is prefetched far ahead.
bool prefers_one_stream();

// Whether the AVX-512 kernels can use AMX. Linux keeps the tile registers off until a process requests them,
// so this also makes that request.
bool has_amx();

// clang-format off
namespace portable { template <class Args> void run(const Args&, const Launch&); }
namespace avx2 { template <class Args> void run(const Args&, const Launch&); }
namespace avx512 { template <class Args> void run(const Args&, const Launch&); }
// clang-format on

template <class Args>
auto kernel_for([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return avx512::run<Args>;
  if (isa == Isa::avx2) return avx2::run<Args>;
#endif
  return portable::run<Args>;
}

}  // namespace lamina
