// The virtual-memory calls. A reservation is an inaccessible host mapping, and physical memory is a part of one sparse
// file in memory, so it can be mapped anywhere, and more than once. The host reads these addresses too, from any
// thread, so once a part has been mapped only kernels and copies are ever kept out of it.

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <utility>

#include "runtime/sim/driver/address_space.h"
#include "runtime/sim/driver/entry_points.h"
#include "runtime/sim/driver/streams.h"

namespace kernelgen::sim {
namespace {

constexpr U64 kGranularity = U64{2} << 20;
// Poisoning larger pieces would commit memory that a sparse user never touches.
constexpr U64 kMaxPoisonedBytes = U64{64} << 20;

// A forked child shares its parent's file, so it must neither take parts of that nor free them.
struct BackingFile {
  ForkSafeMutex mutex;
  pid_t owner = 0;
  int descriptor = -1;
  off_t size = 0;
};

struct FilePart {
  pid_t owner;
  int descriptor;
  off_t offset;
};

void check_system_call(bool succeeded, std::string_view action) {
  if (!succeeded) fault(CUDA_ERROR_OUT_OF_MEMORY, "cannot {}: {}", action, std::generic_category().message(errno));
}

FilePart grow_backing_file(U64 bytes) {
  auto& [mutex, owner, descriptor, size] = the<BackingFile>();
  const std::lock_guard lock(mutex);
  if (owner != getpid()) {
    descriptor = memfd_create("kernelgen-sim", MFD_CLOEXEC);
    check_system_call(descriptor >= 0, "create physical memory");
    owner = getpid();
    size = 0;
  }
  const off_t start = size;
  check_system_call(ftruncate(descriptor, start + static_cast<off_t>(bytes)) == 0, "create physical memory");
  size += static_cast<off_t>(bytes);
  return {owner, descriptor, start};
}

}  // namespace

struct PhysicalMemory {
  static constexpr std::string_view kKind = "physical allocation";

  explicit PhysicalMemory(U64 size) : part(grow_backing_file(size)), bytes(size) {}
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory() {
    if (part.owner != getpid()) return;
    fallocate(part.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, part.offset, static_cast<off_t>(bytes));
  }

  bool map(U64 address, U64 size, int sharing) const {
    return mmap(host_pointer(address), size, PROT_READ | PROT_WRITE, sharing | MAP_FIXED | MAP_NORESERVE,
                part.descriptor, part.offset) != MAP_FAILED;
  }

  FilePart part;
  U64 bytes;
  std::atomic<bool> closed_to_kernels = false;
  bool poisoned = false;  // guarded by the address space's mutex
};

namespace {

using PhysicalHandles = HandleTable<CUmemGenericAllocationHandle, PhysicalMemory>;

AddressRange granular_range(U64 address, U64 bytes) {
  if (bytes == 0 || (address | bytes) % kGranularity != 0 || address + bytes < address) {
    fault(CUDA_ERROR_INVALID_VALUE, "{} bytes at {:#x} are not whole multiples of the granularity, {}", bytes, address,
          kGranularity);
  }
  return {address, address + bytes};
}

U64 map_anonymous(void* address, U64 bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address != nullptr ? MAP_FIXED : 0);
  void* mapped = mmap(address, bytes, protection, flags, -1, 0);
  check_system_call(mapped != MAP_FAILED, "reserve addresses");
  return device_address(mapped);
}

bool has_mapping_in(const AddressSpace& space, AddressRange range) {
  const auto after = space.mappings.lower_bound(range.end);
  return after != space.mappings.begin() && std::prev(after)->second.range.overlaps(range);
}

// The first addresses of the mappings that tile `range` exactly.
std::vector<U64> mappings_covering(const AddressSpace& space, AddressRange range) {
  std::vector<U64> starts;
  for (U64 next = range.begin; next != range.end;) {
    const auto found = space.mappings.find(next);
    if (found == space.mappings.end() || found->second.range.end > range.end) {
      fault(CUDA_ERROR_INVALID_VALUE, "the {} bytes at {:#x} are not a run of whole mappings", range.size(),
            range.begin);
    }
    starts.push_back(next);
    next = found->second.range.end;
  }
  return starts;
}

void reserve(CUdeviceptr* address, std::size_t bytes, std::size_t alignment, CUdeviceptr /*hint*/,
             unsigned long long /*flags*/) {
  required(address);
  const U64 slack = std::max<U64>(alignment, kGranularity);
  granular_range(slack, bytes);
  const U64 start = map_anonymous(nullptr, bytes + slack, PROT_NONE);
  const AddressRange range{round_up(start, slack), round_up(start, slack) + bytes};
  if (range.begin != start) munmap(host_pointer(start), range.begin - start);
  munmap(host_pointer(range.end), start + bytes + slack - range.end);
  const std::lock_guard lock(the<AddressSpace>().mutex);
  the<AddressSpace>().reservations[range.begin] = range;
  *address = range.begin;
}

void free_reservation(CUdeviceptr address, std::size_t bytes) {
  auto& space = the<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  const auto found = space.reservations.find(address);
  if (found == space.reservations.end() || found->second.size() != bytes || has_mapping_in(space, found->second)) {
    fault(CUDA_ERROR_INVALID_VALUE, "the {} bytes at {:#x} are not a whole reservation with nothing mapped", bytes,
          address);
  }
  munmap(host_pointer(address), bytes);
  space.reservations.erase(found);
}

void get_granularity(std::size_t* granularity, const CUmemAllocationProp* properties,
                     CUmemAllocationGranularity_flags /*kind*/) {
  required(properties);
  required(granularity) = kGranularity;
}

void create_physical(CUmemGenericAllocationHandle* handle, std::size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  required(properties);
  forbid_during_capture("allocating memory");
  check_fits_in_memory(granular_range(0, bytes).size());
  required(handle) = the<PhysicalHandles>().add(std::make_shared<PhysicalMemory>(bytes));
}

void release_physical(CUmemGenericAllocationHandle handle) { the<PhysicalHandles>().remove(handle); }

void keep_kernels_out(CUmemGenericAllocationHandle handle) {
  the<PhysicalHandles>().get(handle)->closed_to_kernels = true;
}

void map(CUdeviceptr address, std::size_t bytes, std::size_t offset, CUmemGenericAllocationHandle handle,
         unsigned long long /*flags*/) {
  const AddressRange range = granular_range(address, bytes);
  const std::shared_ptr<PhysicalMemory> memory = the<PhysicalHandles>().get(handle);
  if (offset != 0 || bytes > memory->bytes) {
    fault(CUDA_ERROR_INVALID_VALUE, "cannot map {} bytes at offset {}: the offset must be 0, and there are {}", bytes,
          offset, memory->bytes);
  }
  auto& space = the<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  const auto holds_range = [&](const auto& entry) { return entry.second.contains(address, bytes); };
  if (std::ranges::none_of(space.reservations, holds_range) || has_mapping_in(space, range)) {
    fault(CUDA_ERROR_INVALID_VALUE, "the {} bytes at {:#x} are not reserved, or are mapped already", bytes, address);
  }
  check_system_call(memory->map(address, bytes, MAP_SHARED), "map physical memory");
  if (!std::exchange(memory->poisoned, true) && !memory->closed_to_kernels && bytes <= kMaxPoisonedBytes)
    poison(range.bytes());
  space.mappings[address] = {range, memory};
}

void unmap(CUdeviceptr address, std::size_t bytes) {
  auto& space = the<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  for (const U64 start : mappings_covering(space, granular_range(address, bytes))) space.mappings.erase(start);
  map_anonymous(host_pointer(address), bytes, PROT_READ | PROT_WRITE);
}

void set_access(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* descriptions, std::size_t count) {
  if (count != 1 || required(descriptions).flags == CU_MEM_ACCESS_FLAGS_PROT_READ) {
    fault(CUDA_ERROR_NOT_SUPPORTED, "only one device's full access, or none, is simulated");
  }
  const bool accessible = descriptions->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  auto& space = the<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  for (const U64 start : mappings_covering(space, granular_range(address, bytes))) {
    AddressSpace::Mapping& mapping = space.mappings[start];
    mapping.accessible = accessible && !mapping.memory->closed_to_kernels;
  }
}

// What a forked child writes must not reach its parent's memory.
void make_mappings_private() {
  for (const auto& [address, mapping] : the<AddressSpace>().mappings) {
    mapping.memory->map(address, mapping.range.size(), MAP_PRIVATE);
  }
}

}  // namespace

void add_virtual_memory_functions(Driver& driver) {
  pthread_atfork(nullptr, nullptr, make_mappings_private);
  driver.address_reserve = entry_point<reserve>;
  driver.address_free = entry_point<free_reservation>;
  driver.mapping_granularity = entry_point<get_granularity>;
  driver.physical_create = entry_point<create_physical>;
  driver.physical_release = entry_point<release_physical>;
  driver.keep_kernels_out = entry_point<keep_kernels_out>;
  driver.memory_map = entry_point<map>;
  driver.memory_unmap = entry_point<unmap>;
  driver.memory_set_access = entry_point<set_access>;
}

}  // namespace kernelgen::sim
