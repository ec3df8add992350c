// A pool of our own, because OpenMP's does not survive fork and would clash with PyTorch's.
#include "runtime/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/float_mode.h"

namespace scifuse {
namespace {

// Longer keeps workers awake between the calls of a loop, but takes cores from other libraries.
constexpr std::chrono::microseconds kSpinTime{200};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(Condition done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    for (int k = 0; k < 32; ++k) {
      if (done()) return true;
      relax();
    }
  }
  return false;
}

// With OMP_PROC_BIND, OpenMP pins the main thread to one core, and keeps the rest as its places.
// Empty if the machine has more cores than the set can hold.
cpu_set_t usable_cores() {
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return cores;
  const auto places = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_num_places"));
  const auto size = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_get_place_num_procs"));
  const auto read =
      reinterpret_cast<void (*)(int, int*)>(dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids"));
  for (int place = 0; places && size && read && place < places(); ++place) {
    std::vector<int> own(size(place));
    read(place, own.data());
    for (const int core : own) CPU_SET(core, &cores);
  }
  return cores;
}

class Pool {
 public:
  // Returns false if another call has the pool.
  bool try_run(int64_t tasks, int threads, TaskFunction function, const void* context) {
    const std::unique_lock owner(owner_, std::try_to_lock);
    if (!owner) return false;
    for (; started_ < threads; ++started_)
      std::thread(&Pool::serve, this, started_, usable_cores()).detach();

    function_ = function;
    context_ = context;
    threads_ = threads;
    for (int t = 0; t < threads; ++t) {
      shares_[t].next.store(tasks * t / threads, std::memory_order_relaxed);
      shares_[t].end = tasks * (t + 1) / threads;
    }
    for (int t = 1; t < threads; ++t) workers_[t].offer();
    work(0);
    for (int t = 1; t < threads; ++t) workers_[t].withdraw();
    return true;
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  class alignas(64) Worker {
   public:
    void offer() {
      state_ = State::offered;
      if (asleep_) {
        const std::lock_guard lock(mutex_);
        wake_.notify_one();
      }
    }

    // Takes the offer back or, if it was accepted, waits for the work to end.
    void withdraw() {
      State expected = State::offered;
      if (state_.compare_exchange_strong(expected, State::idle)) return;
      while (!spin_until([&] { return state_ == State::idle; })) std::this_thread::yield();
    }

    bool accept() {
      const auto offered = [&] { return state_ == State::offered; };
      if (!spin_until(offered)) {
        std::unique_lock lock(mutex_);
        asleep_ = true;
        if (!offered()) wake_.wait(lock);
        asleep_ = false;
      }
      State expected = State::offered;
      return state_.compare_exchange_strong(expected, State::working);
    }

    void finish() { state_ = State::idle; }

   private:
    enum class State : unsigned char { idle, offered, working };
    std::atomic<State> state_{State::idle};
    std::atomic<bool> asleep_{false};
    std::mutex mutex_;
    std::condition_variable wake_;
  };

  [[noreturn]] void serve(int thread, const cpu_set_t& cores) {
    sched_setaffinity(0, sizeof cores, &cores);
    const DefaultFloatMode mode;
    for (;;) {
      if (!workers_[thread].accept()) continue;
      work(thread);
      workers_[thread].finish();
    }
  }

  // A thread starts on its own share, so that repeated calls find their data in the same cache.
  void work(int thread) {
    for (int k = 0; k < threads_; ++k) {
      Share& share = shares_[(thread + k) % threads_];
      for (int64_t task = share.next++; task < share.end; task = share.next++) {
        function_(context_, task, thread);
      }
    }
  }

  std::mutex owner_;
  int started_ = 1;
  int threads_ = 1;
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  std::array<Share, kMaxThreads> shares_{};
  std::array<Worker, kMaxThreads> workers_;
};

// Never destroyed: its threads outlive main(). A forked child has none of them, so it starts anew.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

int default_thread_count() {
  static const int count = [] {
    for (const char* name : {"SCIFUSE_NUM_THREADS", "OMP_NUM_THREADS"}) {
      const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): read once
      const long asked = text ? std::strtol(text, nullptr, 10) : 0;
      if (asked > 0) return static_cast<int>(std::min<long>(asked, kMaxThreads));
    }
    const cpu_set_t cores = usable_cores();
    return CPU_COUNT(&cores) > 0 ? std::min(CPU_COUNT(&cores), kMaxThreads) : kMaxThreads;
  }();
  return count;
}

void run_tasks(int64_t tasks, int threads, TaskFunction function, const void* context) {
  threads = static_cast<int>(std::min<int64_t>({threads, tasks, kMaxThreads}));
  if (threads > 1 && pool().try_run(tasks, threads, function, context)) return;
  for (int64_t task = 0; task < tasks; ++task) function(context, task, 0);
}

}  // namespace scifuse
