// What every kernel starts from. Each file here is compiled once per ISA, into that ISA's namespace.
#pragma once

#include <algorithm>

#include "convert.h"
#include "ops/core.h"

namespace lamina::LAMINA_ISA {

// Every thread of the team calls this with the same op. Each kernel's file defines its own specialization.
template <class Args>
void run(const Args& op, Worker& worker);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr int kCacheLine = 64;  // bytes
// Vector registers for sums. The others hold operands.
constexpr int kAccumulators = kRegisters * 3 / 4;

// Never faults, so it may point past the end of a buffer.
LAMINA_INLINE void prefetch(const void* base, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_ahead));
}

}  // namespace lamina::LAMINA_ISA
