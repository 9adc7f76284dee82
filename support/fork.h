#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

// A forked child has only the thread that forked, so a lock that another thread held would stay locked in it for ever.
// The library therefore uses these in place of std::mutex and of a static that is made on first use.
namespace kernelgen {

// Greater in a child than in its parent, and never 0.
std::uint32_t process_generation();

// fork() waits until no thread holds one, so the child finds what it guards whole. Hold it briefly, and neither call
// the user's code, nor take a LongMutex, nor make a ForkDelay meanwhile.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

// May be held through a compile, a wait or a callback. fork() does not wait for it: the child finds it unlocked, and
// the holder's work half done. So use it only to keep threads from doing the same work twice.
class LongMutex {
 public:
  void lock();
  void unlock();

 private:
  std::atomic<std::uint32_t> locked_in_ = 0;  // a process generation
};

// Makes fork() wait while it lives, for calls into libraries that have locks of their own. The wait ends after a
// minute, and then constructing one fails in the child.
class ForkDelay {
 public:
  ForkDelay();
  ~ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
};

// The process's one T, made on first use with no lock: threads that race each make one, and the first is kept. It is
// never destroyed, since other threads and exit handlers may use it while the process ends.
template <class T>
T& process_wide() {
  static constinit std::atomic<T*> instance = nullptr;
  T* known = instance.load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  auto made = std::make_unique<T>();
  return instance.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
}

}  // namespace kernelgen
