#include "support/fork.h"

#include <pthread.h>

#include <ctime>

#include "support/error.h"

namespace kernelgen {
namespace {

constexpr int kLongestDelaySeconds = 60;

// Threads pass through a gate side by side, and a fork closes it once it is empty. A waiting fork goes before threads
// that come later, or busy ones could keep it waiting for ever.
constexpr pthread_rwlock_t kOpenGate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

// There are two, so that the other threads go on launching while a fork waits for a compile.
pthread_rwlock_t mutex_gate = kOpenGate;
pthread_rwlock_t delay_gate = kOpenGate;
thread_local int mutexes_held = 0;
thread_local int delays_held = 0;
thread_local bool closed_delay_gate = false;

// These change only in a new child, which has one thread.
std::uint32_t generation = 1;
bool forked_during_delay = false;

bool close_delay_gate() {
  if (forked_during_delay || delays_held != 0) return false;
  timespec deadline{};
  ::clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += kLongestDelaySeconds;
  return ::pthread_rwlock_timedwrlock(&delay_gate, &deadline) == 0;
}

void before_fork() {
  closed_delay_gate = close_delay_gate();
  ::pthread_rwlock_wrlock(&mutex_gate);
}

void after_fork_in_parent() {
  ::pthread_rwlock_unlock(&mutex_gate);
  if (closed_delay_gate) ::pthread_rwlock_unlock(&delay_gate);
}

// Unlocking would not do, since the gates count waiting threads that the child lacks.
void after_fork_in_child() {
  ++generation;
  mutex_gate = kOpenGate;
  if (closed_delay_gate) delay_gate = kOpenGate;
  forked_during_delay = !closed_delay_gate;
}

[[gnu::constructor]] void watch_forks() { ::pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child); }

}  // namespace

std::uint32_t process_generation() { return generation; }

void ForkSafeMutex::lock() {
  if (mutexes_held++ == 0) ::pthread_rwlock_rdlock(&mutex_gate);
  mutex_.lock();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  if (--mutexes_held == 0) ::pthread_rwlock_unlock(&mutex_gate);
}

void LongMutex::lock() {
  while (locked_in_.exchange(generation) == generation) locked_in_.wait(generation);
}

void LongMutex::unlock() {
  locked_in_ = 0;
  locked_in_.notify_all();
}

ForkDelay::ForkDelay() {
  if (forked_during_delay) {
    fail(ErrorKind::kUnavailable,
         "this process was forked in the middle of a compile, so it cannot use the compiler; start it with exec, as "
         "Python's \"spawn\" method does");
  }
  if (delays_held++ == 0) ::pthread_rwlock_rdlock(&delay_gate);
}

ForkDelay::~ForkDelay() {
  if (--delays_held == 0) ::pthread_rwlock_unlock(&delay_gate);
}

}  // namespace kernelgen
