// Runs loops from more threads at once than the pool has slots. scripts/sanitize builds it with
// ThreadSanitizer, which fails it if a task's plain write is not ordered before the caller's read.
#include <atomic>
#include <cstdio>
#include <thread>
#include <vector>

#include "core/thread_pool.h"

using fusednorm::Index;
using fusednorm::Order;
using fusednorm::parallel_for;

bool runs_each_task_once(Index tasks, int threads, Order order) {
  std::vector<int> runs(tasks);
  parallel_for(tasks, threads, order, [&](Index task) {
    std::this_thread::yield();  // The other threads get a turn, even on one core.
    ++runs[task];
  });
  return runs == std::vector<int>(tasks, 1);
}

bool hands_on_an_exception(int threads) {
  try {
    parallel_for(20, threads, Order::kForward, [](Index task) {
      if (task % 3 == 2) throw fusednorm::InvalidArgument("from a task");
    });
  } catch (const fusednorm::InvalidArgument&) {
    return true;
  }
  return false;
}

int main() {
  std::atomic<int> failures{0};
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 10; ++caller) {
    callers.emplace_back([&failures, caller] {
      for (int round = 0; round < 200; ++round) {
        const int threads = 1 + (caller + round) % 7;
        const Order order = round % 2 ? Order::kForward : Order::kBackward;
        failures += !runs_each_task_once(round % 50, threads, order);
        failures += !hands_on_an_exception(threads);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  std::printf("thread pool: %d failures\n", failures.load());
  return failures > 0;
}
