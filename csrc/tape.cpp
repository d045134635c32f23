#include "tape.h"

#include <omp.h>

#include <memory>
#include <stdexcept>
#include <thread>

namespace lamina {
namespace {

struct alignas(64) Scratch {
  float floats[kScratchFloats];
};

// One set for each calling thread. It is left uninitialized so that only the pages in use become resident.
Scratch* scratch_for(int threads) {
  thread_local std::unique_ptr<Scratch[]> scratch;
  thread_local int allocated = 0;
  if (allocated < threads) {
    scratch.reset(new Scratch[threads]);
    allocated = threads;
  }
  return scratch.get();
}

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// OpenMP's own barrier makes a system call, which costs as much as a small op.
void Worker::barrier() {
  // A longer wait means that another thread of the team has been descheduled.
  constexpr int kSpinsBeforeYield = 2000;
  const unsigned phase = team.phase.load(std::memory_order_relaxed);
  if (team.arrived.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
    team.arrived.store(0, std::memory_order_relaxed);
    team.next_ticket.store(0, std::memory_order_relaxed);
    team.phase.store(phase + 1, std::memory_order_release);
    return;
  }
  for (Index spins = 0; team.phase.load(std::memory_order_acquire) == phase; ++spins) {
    if (spins < kSpinsBeforeYield) {
      cpu_relax();
    } else {
      std::this_thread::yield();
    }
  }
}

Tape::Tape(const std::string& isa, int threads) : isa_(parse_isa(isa)), threads_(threads) {
  if (threads < 1) throw std::invalid_argument("a tape needs at least one thread");
}

std::vector<double> Tape::run(Index begin, Index end, Index tokens, bool timed) const {
  if (begin < 0 || begin > end || end > size() || tokens < 1) {
    throw std::out_of_range("no such part of the tape");
  }
  std::vector<double> seconds(timed ? end - begin : 0);
  Scratch* scratch = scratch_for(threads_);
  ThreadTeam team;
#pragma omp parallel num_threads(threads_)
  {
    const int id = omp_get_thread_num();
    Worker worker{team, id, omp_get_num_threads(), tokens, scratch[id].floats};
    const bool keeps_time = timed && id == 0;
    double started = keeps_time ? omp_get_wtime() : 0;
    for (Index op = begin; op < end; ++op) {
      ops_[op](worker);
      worker.barrier();
      if (keeps_time) {
        const double now = omp_get_wtime();
        seconds[op - begin] = now - started;
        started = now;
      }
    }
  }
  return seconds;
}

}  // namespace lamina
