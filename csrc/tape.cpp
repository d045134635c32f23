#include "tape.h"

#include <chrono>
#include <stdexcept>

namespace lamina {

Tape::Tape(const std::string& isa, int threads) : isa_(parse_isa(isa)), threads_(threads) {
  if (threads < 1) throw std::invalid_argument("a tape needs at least one thread");
}

std::vector<double> Tape::run(Index begin, Index end, Index tokens, bool timed) const {
  using Clock = std::chrono::steady_clock;
  if (begin < 0 || begin > end || end > size() || tokens < 1) {
    throw std::out_of_range("no such part of the tape");
  }
  const Launch launch{ThreadPool::of_this_thread(threads_), tokens};
  std::vector<double> seconds;
  auto started = Clock::now();
  for (Index op = begin; op < end; ++op) {
    ops_[op](launch);
    if (timed) {
      const auto now = Clock::now();
      seconds.push_back(std::chrono::duration<double>(now - started).count());
      started = now;
    }
  }
  return seconds;
}

}  // namespace lamina
