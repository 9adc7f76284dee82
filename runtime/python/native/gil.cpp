#include "runtime/python/native/gil.h"

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/python/native/binding.h"
#include "support/error.h"
#include "support/fork.h"

namespace kernelgen::python {
namespace {

struct KeptMessages {
  std::atomic<bool> any;
  ForkSafeMutex mutex;
  std::vector<std::pair<LogLevel, std::string>> list;
};

KeptMessages& kept() { return process_wide<KeptMessages>(); }

thread_local bool in_signal_handler = false;

void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // Before 3.14, Python ends a daemon thread at exit by unwinding it, which would abort the process from here.
    while (true) pause();
  }
}

}  // namespace

void keep_message(LogLevel level, const std::string& message) {
  const std::lock_guard lock(kept().mutex);
  kept().list.emplace_back(level, message);
  kept().any = true;
}

void log_kept_messages() {
  if (!kept().any) return;
  std::unique_lock lock(kept().mutex);
  const auto messages = std::exchange(kept().list, {});
  kept().any = false;
  lock.unlock();
  const nb::object logger = nb::module_::import_("logging").attr("getLogger")("kernelgen");
  for (const auto& [level, message] : messages) {
    logger.attr(level == LogLevel::kNotice ? "warning" : "info")("%s", text_of(message));
  }
}

GilReleased::~GilReleased() { take_gil(state_); }

std::exception_ptr GilReleased::run_signal_handlers() {
  take_gil(state_);
  in_signal_handler = true;
  std::exception_ptr raised = PyErr_CheckSignals() == 0 ? nullptr : std::make_exception_ptr(nb::python_error());
  in_signal_handler = false;
  state_ = PyEval_SaveThread();
  return raised;
}

void refuse_in_signal_handler() {
  if (in_signal_handler)
    refuse("kernelgen cannot launch or allocate from a signal handler while a simulated launch runs");
}

}  // namespace kernelgen::python
