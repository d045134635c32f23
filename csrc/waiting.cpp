#include <fcntl.h>

#include <chrono>
#include <thread>

#include "ops/collective.h"

namespace lamina {
namespace {

bool is_alive(int file, int rank) {
  flock lock{};
  lock.l_type = F_WRLCK, lock.l_start = rank, lock.l_len = 1;
  return fcntl(file, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace

void wait_for_round(const AllReduce& op, std::int64_t round) {
  using Clock = std::chrono::steady_clock;
  constexpr double kSpinSeconds = 20e-6, kYieldSeconds = 5e-3;
  const auto started = Clock::now();
  for (int rank = 0; rank < op.ranks; ++rank) {
    const auto has_posted = [&] { return op.mailboxes[rank].round.load(std::memory_order_acquire) >= round; };
    while (*op.lost < 0 && !has_posted()) {
      const double waited = std::chrono::duration<double>(Clock::now() - started).count();
      if (waited < kSpinSeconds) continue;
      std::this_thread::yield();
      if (waited < kYieldSeconds) continue;
      // It may have posted its last round and then ended, so look once more.
      if ((waited > op.timeout || !is_alive(op.file, rank)) && !has_posted()) *op.lost = rank;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

}  // namespace lamina
