#include "ops/all_reduce.h"

#include "kernel.h"

namespace lamina::LAMINA_ISA {

// Every rank adds in the same order, so all get the same bits.
template <>
void run(const AllReduce& op, const Launch& launch) {
  constexpr Index kSegment = 4096;  // floats in a task
  ShmBuffer& own = op.buffers[op.rank];
  std::int64_t round = own.round.load(std::memory_order_relaxed);
  const Index total = launch.active_tokens(op.tokens) * op.width;
  for (Index first = 0; first < total; first += kShmBufferFloats) {
    const Index count = std::min(kShmBufferFloats, total - first);
    ++round;
    const int half = round % 2;
    const auto for_each_segment = [&](auto body) {
      launch.pool.parallel_for(ceil_div(count, kSegment), [&](Index segment, Worker) {
        body(Range{segment * kSegment, std::min(count, (segment + 1) * kSegment)});
      });
    };
    for_each_segment([&](Range part) {
      std::copy_n(op.x + first + part.begin, part.size(), own.halves[half] + part.begin);
    });
    own.round.store(round, std::memory_order_release);
    wait_for_round(op, round);
    for_each_segment([&](Range part) {
      for (Index i = part.begin; i < part.end; i += kLanes) {
        Vec sum{};
        for (int rank = 0; rank < op.ranks; ++rank) {
          sum += load(op.buffers[rank].halves[half] + i, part.end - i);
        }
        store(op.out + first + i, sum, part.end - i);
      }
    });
  }
}

}  // namespace lamina::LAMINA_ISA
