#include "runtime/kv/mapped_range.h"

#include "runtime/kv/basics.h"

namespace kernelgen::kv {
namespace {

CUmemAllocationProp memory_on(int ordinal) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = ordinal;
  return properties;
}

}  // namespace

std::int64_t MappedRange::granularity(Device device) {
  const CUmemAllocationProp properties = memory_on(device.ordinal);
  std::size_t bytes = 0;
  device.driver->check(device.driver->mapping_granularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
                       "asking for the granularity of virtual memory");
  return static_cast<std::int64_t>(bytes);
}

MappedRange::MappedRange(Device device, std::int64_t chunk_bytes, std::int64_t most_chunks)
    : driver_(*device.driver),
      ordinal_(device.ordinal),
      chunk_bytes_(chunk_bytes),
      reserved_bytes_(chunk_bytes * most_chunks) {
  check_allocation(driver_, driver_.address_reserve(&address_, reserved_bytes_, 0, 0, 0),
                   formatted("reserving {} bytes of addresses", reserved_bytes_));
}

MappedRange::~MappedRange() {
  shrink_to(0);
  driver_.address_free(address_, reserved_bytes_);
}

void MappedRange::grow_to(std::int64_t chunks) {
  while (chunks_ < chunks) map_next_chunk();
}

void MappedRange::shrink_to(std::int64_t chunks) noexcept {
  while (chunks_ > chunks) {
    --chunks_;
    driver_.memory_unmap(address_ + mapped_bytes(), chunk_bytes_);
  }
}

void MappedRange::map_next_chunk() {
  constexpr std::string_view kAction = "growing the KV pool";
  const CUmemAllocationProp properties = memory_on(ordinal_);
  const CUdeviceptr start = address_ + mapped_bytes();
  CUmemGenericAllocationHandle memory = 0;
  check_allocation(driver_, driver_.physical_create(&memory, chunk_bytes_, &properties, 0), kAction);
  const CUresult mapped = driver_.memory_map(start, chunk_bytes_, 0, memory, 0);
  driver_.physical_release(memory);  // the mapping keeps it alive
  check_allocation(driver_, mapped, kAction);

  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUresult opened = driver_.memory_set_access(start, chunk_bytes_, &access, 1);
  if (opened != CUDA_SUCCESS) driver_.memory_unmap(start, chunk_bytes_);
  check_allocation(driver_, opened, kAction);
  ++chunks_;
}

}  // namespace kernelgen::kv
