// How an all-reduce waits for the other ranks, and notices that one has died.
#include <fcntl.h>

#include <chrono>
#include <thread>

#include "ops/all_reduce.h"

namespace lamina {
namespace {

// The system releases a process's locks however it ends.
bool is_alive(int lock_file, int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return fcntl(lock_file, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace

// Spins, then yields, then sleeps: most waits are shorter than a system call, but a long one must free the
// core.
void wait_for_round(const AllReduce& op, std::int64_t round) {
  using Clock = std::chrono::steady_clock;
  constexpr double kSpinSeconds = 20e-6;
  constexpr double kYieldSeconds = 5e-3;
  const auto started = Clock::now();
  for (int rank = 0; rank < op.ranks; ++rank) {
    const auto has_published = [&] {
      return op.buffers[rank].round.load(std::memory_order_acquire) >= round;
    };
    while (*op.lost_rank < 0 && !has_published()) {
      const double waited = std::chrono::duration<double>(Clock::now() - started).count();
      if (waited < kSpinSeconds) continue;
      std::this_thread::yield();
      if (waited < kYieldSeconds) continue;
      // The rank may have published its last round and then exited, so check once more.
      if ((waited > op.timeout || !is_alive(op.lock_file, rank)) && !has_published()) *op.lost_rank = rank;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

}  // namespace lamina
