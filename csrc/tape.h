// A list of ops over fixed buffers, run in one OpenMP region.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dispatch.h"

namespace lamina {

class Tape {
 public:
  Tape(const std::string& level, int threads);

  template <class Args>
  void add(const Args& args) {
    ops_.push_back([args, kernel = kernel_for<Args>(level_)](Worker& worker) { kernel(args, worker); });
  }

  void clear() { ops_.clear(); }
  Index size() const { return static_cast<Index>(ops_.size()); }

  // Runs entries [begin, end) on the first `tokens` tokens. When `timed`, returns each entry's seconds.
  std::vector<double> run(Index begin, Index end, Index tokens, bool timed) const;

 private:
  Level level_;
  int threads_;
  std::vector<std::function<void(Worker&)>> ops_;
};

}  // namespace lamina
