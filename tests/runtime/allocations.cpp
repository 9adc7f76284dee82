#include "tests/runtime/allocations.h"

#include <cstdlib>
#include <new>

namespace {
thread_local kernelgen::Allocations counts;
}  // namespace

kernelgen::Allocations kernelgen::allocations_so_far() { return counts; }

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++counts.made;
  return std::malloc(bytes);
}

void* operator new(std::size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void operator delete(void* memory) noexcept {
  if (memory != nullptr) ++counts.freed;
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }
