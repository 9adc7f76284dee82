#include "tests/runtime/kv/fixture.h"

namespace kernelgen {
namespace {

Taps& the_taps() {
  static Taps taps;
  return taps;
}

template <auto kFunction, Tap Taps::* kTap>
void install_tap(Driver& driver) {
  driver.*kFunction = [](auto... arguments) {
    Tap& tap = the_taps().*kTap;
    return tap.calls++ == tap.failing_call ? tap.failure : (sim::driver().*kFunction)(arguments...);
  };
}

Driver tapped_simulator() {
  Driver driver = sim::driver();
  install_tap<&Driver::physical_create, &Taps::create>(driver);
  install_tap<&Driver::memory_map, &Taps::map>(driver);
  install_tap<&Driver::memory_set_access, &Taps::access>(driver);
  install_tap<&Driver::memory_unmap, &Taps::unmap>(driver);
  install_tap<&Driver::copy_on_device_async, &Taps::device_copy>(driver);
  install_tap<&Driver::launch_kernel, &Taps::launch>(driver);
  install_tap<&Driver::stream_synchronize, &Taps::stream_wait>(driver);
  driver.copy_to_device_async = [](CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
    Tap& tap = the_taps().upload;
    the_taps().uploaded_bytes += bytes;
    return tap.calls++ == tap.failing_call ? tap.failure : sim::driver().copy_to_device_async(to, from, bytes, stream);
  };
  return driver;
}

}  // namespace

KvTest::KvTest() : device(cuda_device(sim::device_ordinal(default_target(), 4))) {
  static const Driver driver = tapped_simulator();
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

std::vector<std::int32_t> values_of(const kernelgen_tensor* vector) {
  const auto* first = static_cast<const std::int32_t*>(vector->data);
  return {first, first + vector->shape[0]};
}

std::vector<std::int64_t> figures_of(const kernelgen_kv_usage& usage) {
  return {usage.used_pages, usage.shared_pages, usage.mapped_pages,
          usage.used_bytes, usage.mapped_bytes, usage.growths};
}

}  // namespace kernelgen
