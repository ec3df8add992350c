// Gives up and takes Python's lock. While the interpreter exits, taking it ends a daemon thread by
// unwinding, which would abort the process in a destructor; such a thread sleeps instead.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace scifuse::python {

template <class Take>
void take_gil(Take take) noexcept {
  try {
    take();
  } catch (...) {
    for (;;) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  ~WithoutGil() {
    take_gil([&] { PyEval_RestoreThread(state_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() {
    take_gil([&] { state_ = PyGILState_Ensure(); });
  }
  ~WithGil() { PyGILState_Release(state_); }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  PyGILState_STATE state_{};
};

}  // namespace scifuse::python
