// A recorded list of ops over fixed buffers: the CPU's counterpart of a CUDA graph. It replays in one call,
// so no op pays for Python or for waking threads.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "isa.h"

namespace lamina {

class Tape {
 public:
  Tape(const std::string& isa, int threads);

  template <class Args>
  void add(const Args& args) {
    ops_.push_back([args, kernel = kernel_for<Args>(isa_)](const Launch& launch) { kernel(args, launch); });
  }

  void clear() { ops_.clear(); }
  Index size() const { return static_cast<Index>(ops_.size()); }

  // Runs ops [begin, end) on the first `tokens` tokens. When `timed`, returns each op's seconds.
  std::vector<double> run(Index begin, Index end, Index tokens, bool timed) const;

 private:
  Isa isa_;
  int threads_;
  std::vector<std::function<void(const Launch&)>> ops_;
};

}  // namespace lamina
