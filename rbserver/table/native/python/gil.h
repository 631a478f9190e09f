// Letting go of the GIL, safely even while the interpreter exits.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <utility>

#include "platform/os.h"

namespace rb {

namespace nb = nanobind;

// A daemon thread that asks for the GIL during exit is unwound by pthread_exit, which aborts the
// process if it meets C++ frames. Park the thread instead, as Python 3.14 does itself.
template <class Call>
auto parking_at_exit(Call call) {
  try {
    return call();
  } catch (...) {
    if (std::current_exception()) throw;  // Only pthread_exit unwinds with no C++ exception.
    os::park();
  }
}

// Any release of an object may run Python, and so end the thread inside a destructor, where nothing
// can be caught. The C++ runtime then calls this handler, with no exception.
inline void park_in_destructors_at_exit() {
  static const std::terminate_handler before = std::set_terminate([] {
    if (!std::current_exception() && !Py_IsInitialized() && !os::is_main_thread()) os::park();
    before();
  });
}

// Releases the GIL on request. Short calls keep it: getting it back can take a whole time slice.
class LongWork {
 public:
  explicit LongWork(size_t bytes = SIZE_MAX) {
    if (bytes >= 512 << 10) begin();
  }
  LongWork(const LongWork&) = delete;
  ~LongWork() {
    if (thread_) parking_at_exit([&] { PyEval_RestoreThread(thread_); });
  }

  void begin() {
    if (!thread_) thread_ = PyEval_SaveThread();
  }

  // As `begin`. Called often enough, it also runs Python's signal handlers, and throws their
  // errors.
  void go_on() {
    constexpr i64 kEveryMs = 100;
    begin();
    const i64 now = os::coarse_clock_ms();
    if (!checked_ms_) checked_ms_ = now;
    if (now - checked_ms_ < kEveryMs) return;
    parking_at_exit([&] { PyEval_RestoreThread(std::exchange(thread_, nullptr)); });
    if (parking_at_exit(PyErr_CheckSignals) != 0) throw nb::python_error();
    checked_ms_ = 0;
    begin();
  }

 private:
  PyThreadState* thread_ = nullptr;
  i64 checked_ms_ = 0;
};

}  // namespace rb
