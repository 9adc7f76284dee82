#include "runtime/kv/mapped_range.h"

#include <algorithm>

#include "runtime/kv/basics.h"

namespace kernelgen::kv {
namespace {

constexpr std::string_view kAction = "growing the KV pool";

CUmemAllocationProp memory_on(int ordinal) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = ordinal;
  return properties;
}

// A GPU pays for a tile in memory. The host pays only for the part that is touched, so its tiles are larger.
std::int64_t chunks_in_tile(const Driver& driver, std::int64_t chunk_bytes, std::int64_t chunks_in_budget) {
  constexpr std::int64_t kMostTileBytes = std::int64_t{512} << 20;
  const std::int64_t tiles_in_budget = driver.is_simulator() ? 32 : 512;
  return std::min(chunks_in_budget / tiles_in_budget, kMostTileBytes / chunk_bytes);
}

}  // namespace

PhysicalMemory::PhysicalMemory(Device device, std::int64_t bytes) : driver_(*device.driver), bytes_(bytes) {
  const CUmemAllocationProp properties = memory_on(device.ordinal);
  check_allocation(driver_, driver_.physical_create(&handle_, bytes, &properties, 0), kAction);
}

PhysicalMemory::~PhysicalMemory() { driver_.physical_release(handle_); }

Scratch::Scratch(Device device, std::int64_t chunk_bytes, std::int64_t chunks_in_budget) : chunk_(device, chunk_bytes) {
  const Driver& driver = *device.driver;
  if (const std::int64_t chunks = chunks_in_tile(driver, chunk_bytes, chunks_in_budget); chunks > 1) {
    tile_.emplace(device, chunks * chunk_bytes);
  }
  if (!driver.is_simulator()) return;
  for (const PhysicalMemory* memory : {&chunk(), &tile()})
    driver.check(driver.keep_kernels_out(memory->handle()), kAction);
}

std::int64_t MappedRange::granularity(Device device) {
  const CUmemAllocationProp properties = memory_on(device.ordinal);
  std::size_t bytes = 0;
  device.driver->check(device.driver->mapping_granularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
                       "asking for the granularity of virtual memory");
  return static_cast<std::int64_t>(bytes);
}

MappedRange::MappedRange(Device device, const Scratch& scratch, std::int64_t chunks)
    : device_(device),
      scratch_(scratch),
      reserved_bytes_(round_up(chunks * scratch.chunk().bytes(), scratch.tile().bytes())) {
  const std::string action = formatted("reserving {} bytes of addresses", reserved_bytes_);
  check_allocation(*device.driver, device.driver->address_reserve(&address_, reserved_bytes_, 0, 0, 0), action);
  const CUresult filled = fill(0, reserved_bytes_, scratch.tile());
  if (filled != CUDA_SUCCESS) free();
  check_allocation(*device.driver, filled, action);
}

MappedRange::~MappedRange() { free(); }

void MappedRange::back(std::int64_t chunk) {
  const std::int64_t chunk_bytes = scratch_.chunk().bytes();
  const std::int64_t tile_bytes = scratch_.tile().bytes();
  const PhysicalMemory memory(device_, chunk_bytes);
  const auto tile = mappings_.find(chunk * chunk_bytes / tile_bytes * tile_bytes);
  if (tile != mappings_.end() && tile->second > chunk_bytes) replace(tile->first, tile_bytes, scratch_.chunk());
  replace(chunk * chunk_bytes, chunk_bytes, memory);
}

void MappedRange::give_up(std::int64_t chunk) noexcept {
  const std::int64_t bytes = scratch_.chunk().bytes();
  fill(chunk * bytes, bytes, scratch_.chunk());
}

// Maps `memory` over and over, in place of what is there.
CUresult MappedRange::fill(std::int64_t offset, std::int64_t bytes, const PhysicalMemory& memory) {
  const Driver& driver = *device_.driver;
  unmap(offset, bytes);
  for (std::int64_t next = offset; next < offset + bytes; next += memory.bytes()) {
    const CUresult mapped = driver.memory_map(address_ + next, memory.bytes(), 0, memory.handle(), 0);
    if (mapped != CUDA_SUCCESS) return mapped;
    mappings_[next] = memory.bytes();
  }
  const CUmemAccessDesc access{memory_on(device_.ordinal).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return driver.memory_set_access(address_ + offset, bytes, &access, 1);
}

void MappedRange::replace(std::int64_t offset, std::int64_t bytes, const PhysicalMemory& memory) {
  const CUresult filled = fill(offset, bytes, memory);
  if (filled != CUDA_SUCCESS)
    fill(offset, bytes, bytes == scratch_.tile().bytes() ? scratch_.tile() : scratch_.chunk());
  check_allocation(*device_.driver, filled, kAction);
}

void MappedRange::unmap(std::int64_t offset, std::int64_t bytes) noexcept {
  auto mapping = mappings_.lower_bound(offset);
  for (; mapping != mappings_.end() && mapping->first < offset + bytes; mapping = mappings_.erase(mapping)) {
    device_.driver->memory_unmap(address_ + mapping->first, mapping->second);
  }
}

void MappedRange::free() noexcept {
  unmap(0, reserved_bytes_);
  device_.driver->address_free(address_, reserved_bytes_);
}

}  // namespace kernelgen::kv
