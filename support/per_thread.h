#pragma once

#include <utility>

namespace kernelgen {

// One T for each thread, made on first use. Unlike a plain thread_local it may be used while the thread or the process
// ends, from an exit handler or a destructor: that gets a fresh T, which is never freed.
template <class T>
class PerThread {
 public:
  static T& get() { return object_ != nullptr ? *object_ : create(); }

 private:
  struct Owner {
    ~Owner() { delete std::exchange(object_, nullptr); }
  };

  [[gnu::noinline]] static T& create() {
    thread_local bool first = true;
    if (std::exchange(first, false)) {
      thread_local const Owner owner;
    }
    object_ = new T();
    return *object_;
  }

  static inline thread_local T* object_ = nullptr;
};

}  // namespace kernelgen
