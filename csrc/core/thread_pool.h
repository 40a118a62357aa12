// A parallel loop: on OpenMP's threads beside PyTorch, and else on threads of its own.
#pragma once

#include <vector>

#include "core/call.h"

namespace fusednorm {

// A loop is cut into about this many tasks, whatever the threads, so that no sum depends on them.
constexpr Index kEnoughTasks = 64;

// The tasks that keep this many threads evenly busy. Only a cut that changes the order of no sum may
// go by it, such as one between channels.
constexpr Index tasks_for(int threads) { return threads < 4 ? 16 : 4 * threads; }

// Each thread starts on its own stretch of the tasks, the same one in every loop of that length.
// A second pass runs its stretch backward, to begin with what the first left in the cache.
enum class Order { kForward, kBackward };

// OpenMP's threads spin for milliseconds after each of PyTorch's ops, so others would have to fight
// them for the cores. Given a way into the runtime that is loaded, loops use those: GCC's has
// `GOMP_parallel`, and LLVM's and Intel's have `__kmpc_fork_call`. Either may be null.
using GnuParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
using LlvmFork = void (*)(const void* location, int count, void (*body)(int*, int*, void*), ...);
void use_openmp(GnuParallel gnu, LlvmFork llvm);

// For benchmarks/cores.py. Once this thread records, a loop of its own that wants several threads
// runs on it alone. The record gets the loop's count of threads, its count of tasks, and the seconds
// that each task took. Null ends the recording.
void record_into(std::vector<double>* record);

// It changes whenever this thread begins to work on a loop. Until then, what the thread has
// prepared for one task may serve its next.
Index current_turn();

void run_tasks(Index tasks, int threads, Order order, void (*call)(const void*, Index),
               const void* body);

// Calls body(task) once for each task, on at most `threads` threads, the caller's among them.
// Safe from many threads at once, and after fork. Rethrows an exception from the body.
template <class Body>
void parallel_for(Index tasks, int threads, Order order, const Body& body) {
  auto call = [](const void* erased, Index task) { (*static_cast<const Body*>(erased))(task); };
  run_tasks(tasks, threads, order, call, &body);
}

// The part of `count` items that falls to one of `tasks`.
struct Share {
  Share(Index count, Index task, Index tasks)
      : begin(count * task / tasks), end(count * (task + 1) / tasks) {}
  Index begin, end;
};

// Waking a thread costs more than it saves on a small tensor.
inline int threads_worth_waking(Index elements, int threads) {
  constexpr Index kLeastElements = 1 << 17, kElementsPerThread = 1 << 15;
  const Index useful = elements < kLeastElements ? 1 : elements / kElementsPerThread;
  return useful < threads ? static_cast<int>(useful) : threads;
}

}  // namespace fusednorm
