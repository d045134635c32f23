// What every kernel starts from. Each file here is compiled once per ISA, into that ISA's namespace.
#pragma once

#include <algorithm>

#include "convert.h"
#include "launch.h"
#include "ops/core.h"

namespace lamina::LAMINA_ISA {

// Runs an op, sharing its loops with the pool's threads. Each kernel's file defines its own specialization.
template <class Args>
void run(const Args& op, const Launch& launch);

constexpr Isa kIsa = Isa::LAMINA_ISA;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr int kPanelVectors = kPanelOutputs / kLanes;
constexpr int kCacheLine = 64;  // bytes
// Vector registers for sums. The others hold operands.
constexpr int kAccumulators = kRegisters * 3 / 4;

// Never faults, so it may point past the end of a buffer.
LAMINA_INLINE void prefetch(const void* base, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_ahead));
}

template <int Bytes>
LAMINA_INLINE void prefetch_range(const void* base, Index bytes_ahead) {
  for (int line = 0; line < Bytes; line += kCacheLine) prefetch(base, bytes_ahead + line);
}

}  // namespace lamina::LAMINA_ISA
