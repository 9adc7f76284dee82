#pragma once

#include <string>
#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

struct AddressRange {
  U64 begin = 0;
  U64 end = 0;

  U64 size() const { return end - begin; }
  bool contains(U64 address, U64 bytes) const { return address >= begin && address < end && bytes <= end - address; }
  bool overlaps(const AddressRange& other) const { return begin < other.end && other.begin < end; }
  std::span<std::byte> bytes() const { return {host_pointer(begin), size()}; }
};

// Global memory that a launch may touch.
struct Region {
  std::string name;
  AddressRange range;
  bool writable;
  std::vector<AddressRange> backed;  // the parts of `range` that have memory behind them
};

}  // namespace kernelgen::sim
