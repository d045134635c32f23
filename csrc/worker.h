// What a kernel knows of the threads that run it.
#pragma once

#include <atomic>
#include <cstdint>

namespace lamina {

using Index = std::int64_t;

constexpr Index kScratchFloats = 1 << 19;

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// The index-th of `parts` near-equal parts of [0, count).
inline Range split_range(Index count, Index index, Index parts) {
  return {count * index / parts, count * (index + 1) / parts};
}

// What the threads share. Each counter has its own cache line, so that spinning on one does not slow the
// others.
struct ThreadTeam {
  alignas(64) std::atomic<int> arrived{0};
  alignas(64) std::atomic<unsigned> phase{0};
  alignas(64) std::atomic<Index> next_ticket{0};
};

// One thread of the team.
struct Worker {
  ThreadTeam& team;
  int id, threads;
  Index replay_tokens;
  float* scratch;  // kScratchFloats, private to this thread and aligned to a cache line

  // An op that was recorded for n tokens can be replayed for any number up to n.
  Index active_tokens(Index recorded_tokens) const {
    return recorded_tokens < replay_tokens ? recorded_tokens : replay_tokens;
  }

  // Static scheduling: this thread's part of some items of equal cost.
  Range share(Index items) const { return split_range(items, id, threads); }

  // Dynamic scheduling: the next of 0, 1, 2... across the team. Each barrier restarts the count.
  Index ticket() { return team.next_ticket.fetch_add(1, std::memory_order_relaxed); }

  void barrier();
};

}  // namespace lamina
