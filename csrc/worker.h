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

// The index-th of `parts` near-equal pieces of [0, count).
inline Range piece(Index count, Index index, Index parts) {
  return {count * index / parts, count * (index + 1) / parts};
}

struct Team {
  alignas(64) std::atomic<int> arrived{0};
  alignas(64) std::atomic<unsigned> phase{0};
  alignas(64) std::atomic<Index> next_ticket{0};
};

struct Worker {
  Team& team;
  int id, count;
  Index live_tokens;  // A tape recorded for n tokens replays for any number up to n.
  float* scratch;     // kScratchFloats of this thread's own, on a cache line's edge.

  Index live(Index recorded_tokens) const {
    return recorded_tokens < live_tokens ? recorded_tokens : live_tokens;
  }

  // This thread's fixed part of some equal items.
  Range share(Index items) const { return piece(items, id, count); }

  // The next of some unequal items: 0, 1, 2... across the team, from 0 again after each barrier.
  Index ticket() { return team.next_ticket.fetch_add(1, std::memory_order_relaxed); }

  void barrier();
};

}  // namespace lamina
