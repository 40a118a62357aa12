#include "core/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/float_mode.h"
#include "core/system.h"

namespace fusednorm {
namespace {

constexpr int kMaxThreads = 64;

// Long enough to bridge the passes of one kernel; short enough to leave the core to
// the framework's own threads, which run the next op.
constexpr std::chrono::microseconds kSpinTime{50};

thread_local Index turn = 0;

// Streaming stores are not ordered with the one that tells another thread that the work is done.
void finish_streaming() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

// One parallel loop. A thread that finishes its stretch takes tasks from the others', so a worker
// that wakes late, or never, delays nobody.
class Job {
 public:
  Job(Index tasks, int threads, Order order, void (*call)(const void*, Index), const void* body)
      : tasks_(tasks), threads_(threads), order_(order), call_(call), body_(body) {}

  int threads() const { return threads_; }

  // A thread that the loop is too small for does nothing.
  void help(int thread) {
    if (thread >= threads_) return;
    const FlushingSubnormals flushing;
    work(thread);
  }

  // Linux often wakes a worker on the core of the thread that woke it, and leaves the two there
  // for many milliseconds while another core is idle.
  void make_way() const {
    if (owners_core_ >= 0 && current_core() == owners_core_) leave_core(owners_core_);
  }

  // For threads that do not know their number.
  void join() { help(std::this_thread::get_id() == owner_ ? 0 : ++joined_); }

  void work(int thread) {
    ++turn;
    try {
      for (int i = 0; i < threads_; ++i) drain((thread + i) % threads_);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    finish_streaming();
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void drain(int stretch) {
    const Index begin = tasks_ * stretch / threads_, end = tasks_ * (stretch + 1) / threads_;
    for (Index i; (i = taken_[stretch].count++) < end - begin;) {
      call_(body_, order_ == Order::kForward ? begin + i : end - 1 - i);
    }
  }

  struct alignas(64) Counter {
    std::atomic<Index> count{0};
  };

  const Index tasks_;
  const int threads_;
  const Order order_;
  void (*const call_)(const void*, Index);
  const void* const body_;
  const std::thread::id owner_ = std::this_thread::get_id();
  const int owners_core_ = current_core();
  std::atomic<int> joined_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
  Counter taken_[kMaxThreads];
};

// Where one worker waits to hear of a loop. It spins for a moment, and then sleeps.
class alignas(64) Doorbell {
 public:
  void ring() {
    ++rings_;
    if (!is_asleep_) return;
    const std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_one();
  }

  Index wait_past(Index seen) {
    const auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
    while (rings_ == seen && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
    if (rings_ == seen) {
      std::unique_lock<std::mutex> lock(mutex_);
      is_asleep_ = true;
      wake_.wait(lock, [&] { return rings_ != seen; });
      is_asleep_ = false;
    }
    return rings_;
  }

 private:
  std::atomic<Index> rings_{0};
  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

class Pool {
 public:
  void run(Job& job) {
    // A framework may run several kernels at once. Each posts its loop in a slot.
    const auto claim = [](Slot& slot) { return !slot.taken.exchange(true); };
    Slot* slot = std::find_if(slots_, slots_ + kSlots, claim);
    if (slot == slots_ + kSlots) return job.work(0);  // The cores are busy anyway.
    slot->job = &job;
    if (workers_ < job.threads() - 1) hire(job.threads() - 1);
    call_helpers_of(0, job);
    job.work(0);
    slot->job = nullptr;
    while (slot->helping > 0) std::this_thread::yield();
    slot->taken = false;
  }

 private:
  static constexpr int kSlots = 8;

  struct alignas(64) Slot {
    std::atomic<bool> taken{false};
    std::atomic<Job*> job{nullptr};
    std::atomic<int> helping{0};
  };

  // Only the workers that the loop needs are woken. Waking a sleeper takes microseconds, so each
  // thread wakes a few, and those wake the rest.
  void call_helpers_of(int thread, const Job& job) {
    constexpr int kEach = 4;
    const int end = std::min(kEach * (thread + 1) + 1, job.threads());
    for (int helper = kEach * thread + 1; helper < end; ++helper) doorbells_[helper].ring();
  }

  void hire(int wanted) {
    const std::lock_guard<std::mutex> lock(hiring_);
    try {
      for (; workers_ < wanted; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::exception&) {
      // The system has no thread to spare. Those that exist take over the work.
    }
  }

  void serve(int thread) {
    for (Index seen = 0;;) {
      seen = doorbells_[thread].wait_past(seen);
      for (Slot& slot : slots_) {
        if (!slot.job) continue;
        ++slot.helping;  // Before using the job: its owner does not return while anyone is counted.
        if (Job* job = slot.job) {
          call_helpers_of(thread, *job);
          job->make_way();
          job->help(thread);
        }
        --slot.helping;
      }
    }
  }

  Slot slots_[kSlots];
  Doorbell doorbells_[kMaxThreads];
  std::atomic<int> workers_{0};
  std::mutex hiring_;
};

// Never destroyed, since workers outlive main(). A forked child has none of them, and starts anew.
Pool* pool = [] {
  after_fork([] { pool = new Pool; });
  return new Pool;
}();

std::atomic<GnuParallel> gnu_parallel{nullptr};
std::atomic<LlvmFork> llvm_fork{nullptr};

// It always asks for the whole team, as PyTorch does. GCC's runtime would end the threads that a
// smaller team leaves out, and start them again for PyTorch's next op.
void run_on_openmp(Job& job) {
  if (const GnuParallel parallel = gnu_parallel) {
    return parallel([](void* erased) { static_cast<Job*>(erased)->join(); }, &job, 0, 0);
  }
  static constexpr struct {
    int flags[4] = {0, 2, 0, 0};
    const char* source = ";unknown;unknown;0;0;;";
  } kLocation;
  const LlvmFork fork = llvm_fork;
  fork(&kLocation, 1, [](int*, int*, void* erased) { static_cast<Job*>(erased)->join(); }, &job);
}

thread_local std::vector<double>* recording = nullptr;

void record(Index tasks, int threads, void (*call)(const void*, Index), const void* body) {
  using Clock = std::chrono::steady_clock;
  recording->push_back(threads);
  recording->push_back(tasks);
  for (int thread = 0; thread < threads; ++thread) {
    ++turn;
    const Share stretch(tasks, thread, threads);
    for (Index task = stretch.begin; task < stretch.end; ++task) {
      const auto start = Clock::now();
      call(body, task);
      recording->push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  finish_streaming();
}

}  // namespace

void use_openmp(GnuParallel gnu, LlvmFork llvm) { gnu_parallel = gnu, llvm_fork = llvm; }

void record_into(std::vector<double>* record) { recording = record; }

Index current_turn() { return turn; }

void run_tasks(Index tasks, int threads, Order order, void (*call)(const void*, Index),
               const void* body) {
  threads = static_cast<int>(std::min<Index>({tasks, threads, kMaxThreads}));
  if (threads <= 1) {
    ++turn;
    for (Index i = 0; i < tasks; ++i) call(body, order == Order::kForward ? i : tasks - 1 - i);
    return finish_streaming();
  }
  if (recording) return record(tasks, threads, call, body);
  Job job(tasks, threads, order, call, body);
  if (gnu_parallel || llvm_fork) run_on_openmp(job);
  else pool->run(job);
  job.rethrow_failure();
}

}  // namespace fusednorm
