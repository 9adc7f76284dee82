#include "runtime/sim/driver/address_space.h"

#include <unistd.h>

#include <algorithm>

#include "runtime/sim/driver/devices.h"
#include "runtime/sim/driver/entry_points.h"
#include "runtime/sim/driver/streams.h"

namespace kernelgen::sim {
namespace {

constexpr std::align_val_t kAllocationAlignment{256};

// The last entry that begins at or before `address`, else the first.
template <class Map>
auto entry_near(const Map& entries, U64 address) {
  const auto after = entries.upper_bound(address);
  return after == entries.begin() ? after : std::prev(after);
}

const AddressRange* range_holding(const std::map<U64, AddressRange>& ranges, U64 address) {
  const auto found = entry_near(ranges, address);
  return found != ranges.end() && found->second.contains(address, 1) ? &found->second : nullptr;
}

std::vector<AddressRange> mapped_parts(const AddressSpace& space, AddressRange range) {
  std::vector<AddressRange> parts;
  for (auto entry = entry_near(space.mappings, range.begin); entry != space.mappings.end() && entry->first < range.end;
       ++entry) {
    const AddressSpace::Mapping& mapping = entry->second;
    if (!mapping.accessible || !mapping.range.overlaps(range)) continue;
    if (parts.empty() || parts.back().end != mapping.range.begin)
      parts.push_back({std::max(mapping.range.begin, range.begin)});
    parts.back().end = std::min(mapping.range.end, range.end);
  }
  return parts;
}

void allocate(CUdeviceptr* address, std::size_t bytes) {
  current_device();
  forbid_during_capture("allocating memory");
  if (bytes == 0 || address == nullptr) fault(CUDA_ERROR_INVALID_VALUE, "the size is 0, or the result pointer is null");
  check_fits_in_memory(bytes);
  *address = device_address(::operator new(bytes, kAllocationAlignment));
  const AddressRange range{*address, *address + bytes};
  poison(range.bytes());
  const std::lock_guard lock(the<AddressSpace>().mutex);
  the<AddressSpace>().allocations[range.begin] = range;
}

void deallocate(CUdeviceptr address) {
  forbid_during_capture("freeing memory");
  if (address == 0) return;
  const std::lock_guard lock(the<AddressSpace>().mutex);
  if (the<AddressSpace>().allocations.erase(address) == 0) {
    fault(CUDA_ERROR_INVALID_VALUE, "{:#x} is not the start of an allocation", address);
  }
  ::operator delete(host_pointer(address), kAllocationAlignment);
}

void allocate_pinned(void** memory, std::size_t bytes, unsigned flags) {
  required(memory);
  CUdeviceptr address = 0;
  allocate(&address, bytes);
  *memory = host_pointer(address);
  if ((flags & CU_MEMHOSTALLOC_DEVICEMAP) == 0) return;
  const std::lock_guard lock(the<AddressSpace>().mutex);
  the<AddressSpace>().shared_with_host[address] = {address, address + bytes};
}

void register_pinned(void* memory, std::size_t bytes, unsigned flags) {
  forbid_during_capture("pinning memory");
  if ((flags & CU_MEMHOSTREGISTER_DEVICEMAP) == 0) return;
  const U64 address = device_address(memory);
  const std::lock_guard lock(the<AddressSpace>().mutex);
  the<AddressSpace>().shared_with_host[address] = {address, address + bytes};
}

void find_device_address(CUdeviceptr* address, void* memory, unsigned /*flags*/) {
  const std::lock_guard lock(the<AddressSpace>().mutex);
  if (range_holding(the<AddressSpace>().shared_with_host, device_address(memory)) == nullptr) {
    fault(CUDA_ERROR_INVALID_VALUE, "the memory is not pinned and mapped for the device");
  }
  required(address) = device_address(memory);
}

void free_pinned(void* memory) {
  forbid_during_capture("freeing memory");
  {
    const std::lock_guard lock(the<AddressSpace>().mutex);
    the<AddressSpace>().shared_with_host.erase(device_address(memory));
  }
  deallocate(device_address(memory));
}

}  // namespace

std::vector<AddressRange> backed_parts(AddressRange range) {
  auto& space = the<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  if (range.begin == 0) return {};
  if (range_holding(space.reservations, range.begin) != nullptr) return mapped_parts(space, range);
  if (const AddressRange* allocation = range_holding(space.allocations, range.begin)) {
    range.end = std::min(range.end, allocation->end);
  }
  return {range};
}

std::vector<Region> driver_regions() {
  auto& space = the<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  std::vector<Region> regions;
  regions.reserve(space.allocations.size() + space.reservations.size());
  for (const auto& [begin, range] : space.allocations) regions.push_back({"an allocation", range, true, {range}});
  for (const auto& [begin, range] : space.reservations)
    regions.push_back({"a reservation", range, true, mapped_parts(space, range)});
  return regions;
}

std::vector<Region> regions_shared_with_host() {
  auto& space = the<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  std::vector<Region> regions;
  regions.reserve(space.shared_with_host.size());
  for (const auto& [begin, range] : space.shared_with_host) regions.push_back({"pinned memory", range, true, {range}});
  return regions;
}

void check_fits_in_memory(U64 bytes) {
  const U64 installed = static_cast<U64>(sysconf(_SC_PHYS_PAGES)) * static_cast<U64>(sysconf(_SC_PAGESIZE));
  if (bytes > installed) fault(CUDA_ERROR_OUT_OF_MEMORY, "{} bytes are more than the host's {}", bytes, installed);
}

void add_memory_functions(Driver& driver) {
  driver.memory_allocate = entry_point<allocate>;
  driver.memory_free = entry_point<deallocate>;
  driver.host_allocate = entry_point<allocate_pinned>;
  driver.host_register = entry_point<register_pinned>;
  driver.host_device_address = entry_point<find_device_address>;
  driver.host_free = entry_point<free_pinned>;
}

}  // namespace kernelgen::sim
