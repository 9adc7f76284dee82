#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <functional>

#include "support/error.h"

namespace kernelgen {

// A forked copy of the test, which exits with what `work` returns. It outlives neither this object nor the test.
class ChildProcess {
 public:
  static constexpr int kThrew = 100;

  explicit ChildProcess(const std::function<int()>& work) : id_(::fork()) {
    if (id_ < 0) fail(ErrorKind::kInternal, "cannot fork");
    if (id_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::alarm(kHungAfterSeconds);
    try {
      ::_exit(work());
    } catch (const std::exception& error) {
      std::fprintf(stderr, "in a child: %s\n", error.what());
      ::_exit(kThrew);
    }
  }
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() {
    if (!ended_) kill();
  }

  // Until it ends or stops. Returns its exit status, or minus the signal.
  int wait() {
    int status = 0;
    ::waitpid(id_, &status, WUNTRACED);
    ended_ = !WIFSTOPPED(status);
    if (!ended_) return -WSTOPSIG(status);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  void resume() const { ::kill(id_, SIGCONT); }
  int kill() {
    ::kill(id_, SIGKILL);
    return wait();
  }

 private:
  static constexpr unsigned kHungAfterSeconds = 240;  // only turns a hang into a failure

  pid_t id_;
  bool ended_ = false;
};

}  // namespace kernelgen
