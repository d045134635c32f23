// The threads that run the kernels. There are no barriers: the calling thread posts a loop's tasks, works on
// them too, and then waits only for those that a helper has claimed. A helper that the system is not running
// therefore delays nobody, and a slow core takes fewer tasks.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "range.h"

namespace lamina {

constexpr Index kScratchFloats = 1 << 19;

// The thread that runs a task.
struct Worker {
  int id;          // The calling thread is 0.
  float* scratch;  // kScratchFloats, private to this thread and aligned to a cache line
};

class ThreadPool {
 public:
  // Each calling thread has a pool of its own, which ends with it.
  static ThreadPool& of_this_thread(int threads);

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(task, worker) for every task in [0, tasks), and returns when all are done. Each thread starts
  // on its own equal share, in order, so a task may prefetch for the next. It then takes from the others'.
  template <class Body>
  void parallel_for(Index tasks, Body body) {
    run(tasks, &body,
        [](void* context, Index task, Worker worker) { (*static_cast<Body*>(context))(task, worker); });
  }

  // Calls body(range, worker) for a few ranges for each thread, which together cover [0, items).
  template <class Body>
  void parallel_ranges(Index items, Body body) {
    const Index tasks = std::min<Index>(items, 4 * threads_);
    parallel_for(tasks, [&](Index task, Worker worker) { body(split_range(items, task, tasks), worker); });
  }

  // As parallel_for, for items that are too cheap to be claimed one by one.
  template <class Body>
  void parallel_items(Index items, Body body) {
    parallel_ranges(items, [&](Range range, Worker worker) {
      for (Index item = range.begin; item < range.end; ++item) body(item, worker);
    });
  }

 private:
  using Function = void (*)(void* context, Index task, Worker worker);

  // A thread's unclaimed tasks. Both ends are in one word, so that a claim can never mix two loops' shares.
  struct Tasks {
    std::uint32_t next, end;
  };
  struct alignas(64) Share {
    alignas(8) std::atomic<Tasks> tasks{Tasks{0, 0}};
  };
  struct alignas(64) Scratch {
    float floats[kScratchFloats];
  };

  // Where threads sleep until something that they could also spin on comes true.
  class alignas(64) WaitQueue {
   public:
    template <class Predicate>
    void sleep_until(Predicate is_ready);
    void wake_all();

   private:
    std::atomic<bool> has_sleepers_{false};
    std::mutex mutex_;
    std::condition_variable condition_;
  };

  void run(Index tasks, void* context, Function function);
  void claim_and_run(int id);
  void help(int id);
  void stop_helpers();

  const int threads_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Scratch[]> scratch_;  // Uninitialized, so that only the pages in use become resident.
  std::vector<std::thread> helpers_;

  // The current loop. A helper reads its function only while it holds a task, and so keeps it from ending.
  alignas(64) std::atomic<std::uint64_t> loops_posted_{0};
  Function function_ = nullptr;
  void* context_ = nullptr;
  std::atomic<bool> is_stopping_{false};
  alignas(64) std::atomic<Index> unfinished_tasks_{0};
  WaitQueue idle_helpers_, waiting_caller_;
};

}  // namespace lamina
