// The arguments of a sum over the ranks of one host, through memory that they share.
#pragma once

#include "core.h"

namespace lamina {

constexpr Index kMailboxFloats = 1 << 18;

// One for each rank. Rounds alternate between the halves, so that a rank can go on while others still read.
struct Mailbox {
  alignas(64) std::atomic<std::int64_t> round;  // the last that this rank has posted
  alignas(64) float halves[2][kMailboxFloats];
};

struct AllReduce {
  const float* x;  // [tokens, width]
  Index tokens, width;
  Mailbox* mailboxes;
  int rank, ranks;
  int file;  // A living rank holds a lock on the byte with its index.
  double timeout;
  std::int32_t*
      lost;  // Becomes the index of a rank that died or never came. Nobody is waited for after that.
  float* out;
};

// Until every rank has posted this round, or one is lost.
void wait_for_round(const AllReduce& op, std::int64_t round);

}  // namespace lamina
