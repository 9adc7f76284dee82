#pragma once

#include <map>
#include <memory>
#include <string_view>

#include "runtime/driver/driver.h"
#include "runtime/sim/fault.h"
#include "runtime/sim/lanes.h"
#include "support/fork.h"

// What the parts of the simulated driver share.
namespace kernelgen::sim {

void add_device_functions(Driver& driver);
void add_module_functions(Driver& driver);
void add_memory_functions(Driver& driver);
void add_virtual_memory_functions(Driver& driver);
void add_stream_functions(Driver& driver);
void add_tensor_map_functions(Driver& driver);
void add_work_functions(Driver& driver);

// Keeps the story for describe_fault().
CUresult record_fault(CUresult code, std::string_view story) noexcept;
// Call inside a `catch`.
CUresult record_current_exception() noexcept;

// Makes a table entry of a function that reports failure by throwing.
template <auto kFunction, class... Args>
CUresult entry_point(Args... arguments) noexcept {
  try {
    kFunction(arguments...);
    return CUDA_SUCCESS;
  } catch (...) {
    return record_current_exception();
  }
}

template <class T>
T& required(T* pointer) {
  if (pointer == nullptr) fault(CUDA_ERROR_INVALID_VALUE, "a pointer argument is null");
  return *pointer;
}

// The one T of the process. It is never destroyed, since the host's static destructors may still call the driver.
template <class T>
T& the() {
  return process_wide<T>();
}

// Handles are numbers that are never used again, so a stale one is always noticed.
template <class Handle, class T>
class HandleTable {
 public:
  Handle add(std::shared_ptr<T> object) {
    const std::lock_guard lock(mutex_);
    const auto handle = std::bit_cast<Handle>(next_++);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  std::shared_ptr<T> get(Handle handle) const {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    if (found == objects_.end()) {
      fault(CUDA_ERROR_INVALID_HANDLE, "{:#x} is not the handle of a simulated {}", std::bit_cast<U64>(handle),
            T::kKind);
    }
    return found->second;
  }

  std::shared_ptr<T> remove(Handle handle) {
    std::shared_ptr<T> object = get(handle);
    const std::lock_guard lock(mutex_);
    objects_.erase(handle);
    return object;
  }

 private:
  mutable ForkSafeMutex mutex_;
  std::map<Handle, std::shared_ptr<T>> objects_;
  U64 next_ = 0x1000;
};

}  // namespace kernelgen::sim
