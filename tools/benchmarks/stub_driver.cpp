// A CUDA driver that shows one H100 and does nothing, so that a launch through it costs only kernelgen's own work.

#include <map>
#include <string_view>
#include <type_traits>

#include "runtime/driver/driver.h"

// launch-cost splits its profile where this function starts, so no other may share its code.
extern "C" [[gnu::visibility("default"), gnu::noinline]] CUresult stub_launch_kernel(
    CUfunction function, unsigned /*grid_x*/, unsigned /*grid_y*/, unsigned /*grid_z*/, unsigned /*block_x*/,
    unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared_bytes*/, CUstream /*stream*/, void** /*arguments*/,
    void** /*extra*/) {
  return function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

namespace kernelgen {
namespace {

template <class Value>
CUresult answer(Value* place, std::type_identity_t<Value> value) {
  *place = value;
  return CUDA_SUCCESS;
}

CUresult get_attribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return answer(value, 9);
  return answer(value, attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : 0);
}

// The runtime zeroes what it asks for, and zero serves for the other answers: device 0, context 0, no capture.
Driver stub_driver() {
  Driver driver;
#define KERNELGEN_DO_NOTHING(member, symbol, version) driver.member = [](auto...) { return CUDA_SUCCESS; };
  KERNELGEN_DRIVER_FUNCTIONS(KERNELGEN_DO_NOTHING)
#undef KERNELGEN_DO_NOTHING
  driver.driver_get_version = [](int* version) { return answer(version, CUDA_VERSION); };
  driver.device_get_attribute = get_attribute;
  driver.module_get_function = [](CUfunction* function, CUmodule, const char*) {
    static char handle;
    return answer(function, reinterpret_cast<CUfunction>(&handle));
  };
  driver.mapping_granularity = [](std::size_t* bytes, auto...) { return answer(bytes, 2 << 20); };
  driver.memory_allocate = [](CUdeviceptr* address, std::size_t) { return answer(address, CUdeviceptr{1} << 36); };
  driver.host_allocate = [](void** memory, std::size_t bytes, unsigned) {
    return answer(memory, ::operator new(bytes));
  };
  driver.host_free = [](void* memory) {
    ::operator delete(memory);
    return CUDA_SUCCESS;
  };
  driver.address_reserve = [](CUdeviceptr* address, auto...) { return answer(address, CUdeviceptr{1} << 44); };
  driver.launch_kernel = stub_launch_kernel;
  driver.launch_kernel_ex = [](const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
    return stub_launch_kernel(function, config->gridDimX, 1, 1, config->blockDimX, 1, 1, config->sharedMemBytes,
                              config->hStream, arguments, extra);
  };
  return driver;
}

void* find_function(std::string_view name) {
  static const Driver driver = stub_driver();
#define KERNELGEN_ENTRY(member, symbol, version) {#symbol, reinterpret_cast<void*>(driver.member)},
  static const std::map<std::string_view, void*> functions = {KERNELGEN_DRIVER_FUNCTIONS(KERNELGEN_ENTRY)};
#undef KERNELGEN_ENTRY
  const auto found = functions.find(name);
  return found != functions.end() ? found->second : nullptr;
}

}  // namespace
}  // namespace kernelgen

// NOLINTNEXTLINE(readability-*): cuda.h fixes the names.
extern "C" [[gnu::visibility("default")]] CUresult cuGetProcAddress_v2(const char* symbol, void** function, int,
                                                                       cuuint64_t, CUdriverProcAddressQueryResult*) {
  return kernelgen::answer(function, kernelgen::find_function(symbol));
}
