#include "thread_pool.h"

#include <unistd.h>

#include <chrono>

namespace lamina {
namespace {

using namespace std::chrono_literals;

// Waking a thread takes tens of microseconds, and most waits are shorter. A caller that waits longer than
// this probably waits for a helper that has lost its core.
constexpr auto kCallerSpin = 200us;
// A helper stays awake through the Python between two steps, but soon offers its core to any other thread.
constexpr auto kHelperSpin = 50us;
constexpr auto kHelperYield = 1ms;

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether it became ready in time.
template <class Predicate>
bool poll(Predicate is_ready, std::chrono::microseconds limit, void (*pause)()) {
  if (is_ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  do {
    pause();
    if (is_ready()) return true;
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A fork's child has the pool's memory but not its threads, so it can neither use that pool nor join them.
struct OwnedPool {
  std::unique_ptr<ThreadPool> pool;
  pid_t process = 0;

  void abandon_if_forked() {
    if (process != getpid()) static_cast<void>(pool.release());
  }
  ~OwnedPool() { abandon_if_forked(); }
};

}  // namespace

// The flag and the predicate's variables are sequentially consistent, so either the sleeper sees the change
// or the waker sees the flag.
template <class Predicate>
void ThreadPool::WaitQueue::sleep_until(Predicate is_ready) {
  std::unique_lock lock(mutex_);
  condition_.wait(lock, [&] {
    has_sleepers_ = true;
    return is_ready();
  });
}

void ThreadPool::WaitQueue::wake_all() {
  if (!has_sleepers_) return;
  {
    const std::lock_guard lock(mutex_);
    has_sleepers_ = false;
  }
  condition_.notify_all();
}

ThreadPool& ThreadPool::of_this_thread(int threads) {
  thread_local OwnedPool owned;
  owned.abandon_if_forked();
  if (!owned.pool || owned.pool->threads() != threads) {
    owned.pool = std::make_unique<ThreadPool>(threads);
    owned.process = getpid();
  }
  return *owned.pool;
}

ThreadPool::ThreadPool(int threads)
    : threads_(threads), shares_(new Share[threads]), scratch_(new Scratch[threads]) {
  try {
    for (int id = 1; id < threads; ++id) helpers_.emplace_back(&ThreadPool::help, this, id);
  } catch (...) {
    stop_helpers();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop_helpers(); }

void ThreadPool::stop_helpers() {
  is_stopping_ = true;
  idle_helpers_.wake_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(Index tasks, void* context, Function function) {
  if (tasks <= 1 || threads_ == 1) {
    for (Index task = 0; task < tasks; ++task) function(context, task, {0, scratch_[0].floats});
    return;
  }
  function_ = function;
  context_ = context;
  unfinished_tasks_.store(tasks, std::memory_order_relaxed);
  for (int id = 0; id < threads_; ++id) {
    const Range share = split_range(tasks, id, threads_);
    shares_[id].tasks.store({std::uint32_t(share.begin), std::uint32_t(share.end)},
                            std::memory_order_release);
  }
  ++loops_posted_;
  idle_helpers_.wake_all();
  claim_and_run(0);
  const auto is_finished = [this] { return unfinished_tasks_ == 0; };
  if (!poll(is_finished, kCallerSpin, cpu_relax)) waiting_caller_.sleep_until(is_finished);
}

void ThreadPool::claim_and_run(int id) {
  Index finished = 0;
  for (int offset = 0; offset < threads_; ++offset) {
    std::atomic<Tasks>& share = shares_[(id + offset) % threads_].tasks;
    for (Tasks tasks = share.load(); tasks.next < tasks.end; tasks = share.load()) {
      if (!share.compare_exchange_weak(tasks, {tasks.next + 1, tasks.end})) continue;
      function_(context_, tasks.next, {id, scratch_[id].floats});
      ++finished;
    }
  }
  if (finished && unfinished_tasks_.fetch_sub(finished) == finished) waiting_caller_.wake_all();
}

void ThreadPool::help(int id) {
  std::uint64_t loops_seen = 0;
  const auto is_wanted = [&] { return loops_posted_ != loops_seen || is_stopping_; };
  while (!is_stopping_) {
    loops_seen = loops_posted_;
    claim_and_run(id);
    if (poll(is_wanted, kHelperSpin, cpu_relax)) continue;
    if (poll(is_wanted, kHelperYield, std::this_thread::yield)) continue;
    idle_helpers_.sleep_until(is_wanted);
  }
}

}  // namespace lamina
