#pragma once

#include <cstdint>

namespace kernelgen {

// This thread's calls of operator new and delete, which allocations.cpp replaces.
struct Allocations {
  std::int64_t made = 0;
  std::int64_t freed = 0;

  std::int64_t live() const { return made - freed; }
};

Allocations allocations_so_far();

}  // namespace kernelgen
