#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <string>
#include <type_traits>

#include "runtime/sim/interruption.h"
#include "support/log.h"

namespace kernelgen::python {

// The library logs from any thread and under its own locks, where waiting for the GIL could deadlock. So its messages
// are kept, and go to Python's logging when a call ends.
void keep_message(LogLevel level, const std::string& message);
void log_kept_messages();

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  ~GilReleased();
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

  // Takes the GIL for long enough to run Python's signal handlers. Gives the exception of one that raises.
  std::exception_ptr run_signal_handlers();

 private:
  PyThreadState* state_;
};

// For work that may launch: a handler that runs in the middle of a launch must not start another.
void refuse_in_signal_handler();

// `work` takes the GilReleased.
template <class Work>
auto with_gil_released(Work work) {
  const auto released = [&] {
    GilReleased guard;
    return work(guard);
  };
  try {
    if constexpr (std::is_void_v<decltype(released())>) {
      released();
      log_kept_messages();
    } else {
      auto result = released();
      log_kept_messages();
      return result;
    }
  } catch (const std::runtime_error&) {
    log_kept_messages();  // a notice often explains the failure
    throw;
  }
}

// For all that may compile, simulate, read a file or wait for a lock.
template <class Work>
auto without_gil(Work work) {
  return with_gil_released([&](GilReleased&) { return work(); });
}

// The same, but a signal handler that raises, as Ctrl-C's does, stops a simulated launch. The work must hold no lock
// while it launches, and must be safe to abandon.
template <class Work>
auto interruptibly(Work work) {
  refuse_in_signal_handler();
  std::exception_ptr raised;
  try {
    return with_gil_released([&](GilReleased& guard) {
      const sim::Interruption interruption([&] { return (raised = guard.run_signal_handlers()) != nullptr; });
      return work();
    });
  } catch (const std::runtime_error&) {
    if (raised) std::rethrow_exception(raised);
    throw;
  }
}

}  // namespace kernelgen::python
