// The arguments of an all-reduce among the ranks of one host, through shared memory.
#pragma once

#include <atomic>

#include "core.h"

namespace lamina {

constexpr Index kShmBufferFloats = 1 << 18;

// One rank's contribution. It is double-buffered: rounds alternate between the halves, so that a rank can
// write the next round while others still read this one.
struct ShmBuffer {
  alignas(64) std::atomic<std::int64_t> round;  // the last that this rank has published
  alignas(64) float halves[2][kShmBufferFloats];
};

// out = the sum of every rank's x
struct AllReduce {
  const float* x;  // [tokens, width]
  Index tokens, width;
  ShmBuffer* buffers;  // [ranks]
  int rank, ranks;
  int lock_file;   // A descriptor. While rank r lives, it holds a lock on byte r.
  double timeout;  // seconds
  // Negative until a rank dies or times out, then that rank. From then on no rank is waited for.
  std::int32_t* lost_rank;
  float* out;
};

// Returns when every rank has published this round, or one is lost.
void wait_for_round(const AllReduce& op, std::int64_t round);

}  // namespace lamina
