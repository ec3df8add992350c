// The CPU's worker threads.
#pragma once

#include <cstdint>

namespace scifuse {

inline constexpr int kMaxThreads = 256;

// What SCIFUSE_NUM_THREADS or OMP_NUM_THREADS says, or else the cores this process may run on.
int default_thread_count();

using TaskFunction = void (*)(const void* context, int64_t task, int thread);
void run_tasks(int64_t tasks, int threads, TaskFunction function, const void* context);

// Calls body(task, thread) for each task, with thread < threads. `body` must not throw. The caller
// takes tasks too and never waits for a worker to start, so a busy machine costs only speed.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  const TaskFunction call = [](const void* context, int64_t task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  run_tasks(tasks, threads, call, &body);
}

}  // namespace scifuse
