// What a kernel is given beside its arguments.
#pragma once

#include "thread_pool.h"

namespace lamina {

struct Launch {
  ThreadPool& pool;
  Index replay_tokens;

  // An op that was recorded for n tokens can be replayed for any number up to n.
  Index active_tokens(Index recorded_tokens) const { return std::min(recorded_tokens, replay_tokens); }
};

}  // namespace lamina
