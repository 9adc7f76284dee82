#include "tests/runtime/kv/fixture.h"

#include <cstring>
#include <map>

#include "tests/kernels/rig.h"

namespace kernelgen {
namespace {

Taps& the_taps() {
  static Taps taps;
  return taps;
}

// A rig knows which device is under test.
Device untapped() {
  static const Device device = [] {
    const Rig rig(R"({"op": "kv_copy_pages", "page_bytes": 64})", {.target = default_target().name, .sm_count = 4});
    return rig.engine().device_for(rig.device());
  }();
  return device;
}

// Its ends, by its starts.
std::map<const std::byte*, const std::byte*>& pinned_memory() {
  static auto* const pieces = new std::map<const std::byte*, const std::byte*>;
  return *pieces;
}

bool is_pinned(const void* memory, std::size_t bytes) {
  const auto* const start = static_cast<const std::byte*>(memory);
  const auto after = pinned_memory().upper_bound(start);
  return after != pinned_memory().begin() && start + bytes <= std::prev(after)->second;
}

template <auto kFunction, Tap Taps::* kTap>
void install_tap(Driver& driver) {
  driver.*kFunction = [](auto... arguments) {
    Tap& tap = the_taps().*kTap;
    return tap.calls++ == tap.failing_call ? tap.failure : (untapped().driver->*kFunction)(arguments...);
  };
}

Driver tapped_driver() {
  Driver driver = *untapped().driver;
  install_tap<&Driver::physical_create, &Taps::create>(driver);
  install_tap<&Driver::memory_map, &Taps::map>(driver);
  install_tap<&Driver::memory_set_access, &Taps::access>(driver);
  install_tap<&Driver::memory_unmap, &Taps::unmap>(driver);
  install_tap<&Driver::copy_on_device_async, &Taps::device_copy>(driver);
  install_tap<&Driver::launch_kernel, &Taps::launch>(driver);
  install_tap<&Driver::stream_synchronize, &Taps::stream_wait>(driver);
  install_tap<&Driver::context_synchronize, &Taps::context_wait>(driver);
  install_tap<&Driver::memory_allocate, &Taps::allocate>(driver);
  install_tap<&Driver::launch_kernel_ex, &Taps::launch>(driver);
  driver.host_allocate = [](void** memory, std::size_t bytes, unsigned flags) {
    const CUresult result = untapped().driver->host_allocate(memory, bytes, flags);
    if (result == CUDA_SUCCESS)
      pinned_memory()[static_cast<std::byte*>(*memory)] = static_cast<std::byte*>(*memory) + bytes;
    return result;
  };
  driver.host_free = [](void* memory) {
    pinned_memory().erase(static_cast<std::byte*>(memory));
    return untapped().driver->host_free(memory);
  };
  driver.copy_to_device_async = [](CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
    Tap& tap = the_taps().upload;
    the_taps().uploaded_bytes += bytes;
    if (!is_pinned(from, bytes)) the_taps().unpinned_bytes += bytes;
    return tap.calls++ == tap.failing_call ? tap.failure
                                           : untapped().driver->copy_to_device_async(to, from, bytes, stream);
  };
  return driver;
}

}  // namespace

KvTest::KvTest() : device(cuda_device(untapped().ordinal)) {
  static const Driver driver = tapped_driver();
  taps() = {};
  context.get()->engine =
      std::make_shared<Engine>(EngineOptions{.cache = {.folder = shared_test_cache()}, .gpu_driver = &driver});
}

Taps& KvTest::taps() { return the_taps(); }

kernelgen_kv_layer KvTest::paged(std::int64_t page_size, std::int64_t window, std::int64_t page_bytes) {
  constexpr std::int64_t kValueBytes = 128;  // with their padding
  auto& [sizes, tensors] = *formats_.emplace_back(std::make_unique<Formats>());
  sizes = {page_size, (page_bytes - kValueBytes) / 4};
  tensors = {{{"value", kInt32, 1, sizes.data()}, {"ballast", kInt32, 1, &sizes[1]}}};
  return {.tensors = tensors.data(), .tensor_count = tensors.size(), .kind = KERNELGEN_KV_PAGED, .window = window};
}

kernelgen_kv_layer KvTest::recurrent(std::int64_t page_bytes) {
  kernelgen_kv_layer layer = paged(1, 0, page_bytes);
  layer.kind = KERNELGEN_KV_RECURRENT;
  return layer;
}

void read_device(void* to, const void* from, std::size_t bytes) {
  const Driver& driver = *untapped().driver;
  if (driver.is_simulator()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const DeviceScope scope(untapped());
  driver.check(driver.copy_to_host_async(to, reinterpret_cast<CUdeviceptr>(from), bytes, nullptr), "reading");
  driver.check(driver.stream_synchronize(nullptr), "reading");
}

void write_device(void* to, const void* from, std::size_t bytes) {
  const Driver& driver = *untapped().driver;
  if (driver.is_simulator()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const DeviceScope scope(untapped());
  driver.check(driver.copy_to_device_async(reinterpret_cast<CUdeviceptr>(to), from, bytes, nullptr), "writing");
  driver.check(driver.stream_synchronize(nullptr), "writing");
}

std::vector<std::int32_t> values_of(const kernelgen_tensor* vector) {
  std::vector<std::int32_t> values(vector->shape[0]);
  if (!values.empty()) read_device(values.data(), vector->data, std::span(values).size_bytes());
  return values;
}

std::vector<std::int64_t> figures_of(const kernelgen_kv_usage& usage) {
  return {usage.used_pages,   usage.shared_pages, usage.mapped_pages, usage.used_bytes,
          usage.mapped_bytes, usage.growths,      usage.free_pages,   usage.evictable_pages};
}

}  // namespace kernelgen
