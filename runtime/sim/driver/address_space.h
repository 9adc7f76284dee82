#pragma once

#include <map>
#include <memory>
#include <vector>

#include "runtime/sim/machine/region.h"
#include "support/fork.h"

namespace kernelgen::sim {

struct PhysicalMemory;

// The memory that the driver handed out. All other addresses are taken to be the host's own.
struct AddressSpace {
  struct Mapping {
    AddressRange range;
    std::shared_ptr<const PhysicalMemory> memory;
    bool accessible = false;  // to kernels and copies
  };

  ForkSafeMutex mutex;
  // Each by its first address.
  std::map<U64, AddressRange> allocations;
  std::map<U64, AddressRange> shared_with_host;  // the allocations that are pinned and mapped for the device
  std::map<U64, AddressRange> reservations;
  std::map<U64, Mapping> mappings;
};

// The parts of `range` that can be touched: it may cover holes in a reservation, or run past an allocation.
std::vector<AddressRange> backed_parts(AddressRange range);

// Every allocation and reservation.
std::vector<Region> driver_regions();

// The pinned memory that is mapped for the device, which no launch needs to declare.
std::vector<Region> regions_shared_with_host();

// Faults unless the host could hold this much.
void check_fits_in_memory(U64 bytes);

}  // namespace kernelgen::sim
