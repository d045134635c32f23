// What every kernel starts from. Each file here is compiled once per level, into that level's namespace.
#pragma once

#include <algorithm>

#include "codes.h"
#include "ops/core.h"

namespace lamina::LAMINA_LEVEL {

// Every thread of the team calls this with the same op. Each kernel's file defines its own specialisation.
template <class Args>
void run(const Args& op, Worker& worker);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr int kLine = 64;                          // Bytes in a cache line.
constexpr int kAccumulators = kRegisters * 3 / 4;  // The other registers hold operands.

// Never faults, so it may point past the end of a buffer.
LAMINA_INLINE void prefetch(const void* base, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_ahead));
}

}  // namespace lamina::LAMINA_LEVEL
