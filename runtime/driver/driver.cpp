#include "runtime/driver/driver.h"

#include <vector>

#include "support/environment.h"
#include "support/error.h"
#include "support/shared_library.h"

namespace kernelgen {
namespace {

constexpr std::string_view kAdvice =
    "Install NVIDIA's GPU driver (one for CUDA 12.0 or later), or set KERNELGEN_DRIVER to its libcuda.so.1. "
    "Without a GPU, kernels can still be compiled, and run on the simulator.";

std::vector<std::string> places_to_look() {
  if (const auto chosen = environment_value("KERNELGEN_DRIVER")) return {*chosen};
  // The second is where WSL mounts it, and the third where some container runtimes do.
  return {"libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1", "/usr/local/nvidia/lib64/libcuda.so.1"};
}

std::string error_text(const Driver& driver, CUresult result) {
  const char* text = nullptr;
  const bool known = driver.get_error_string(result, &text) == CUDA_SUCCESS && text != nullptr;
  return formatted("{} (CUDA error {})", known ? text : "unknown error", static_cast<int>(result));
}

void* find_function(const SharedLibrary& library, const char* name, int version) {
  const auto look_up = reinterpret_cast<PFN_cuGetProcAddress_v12000>(library.symbol("cuGetProcAddress_v2"));
  void* function = nullptr;
  // The lookup can succeed and still give a null pointer.
  if (look_up == nullptr ||
      look_up(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) != CUDA_SUCCESS ||
      function == nullptr) {
    fail(ErrorKind::kUnavailable, "the CUDA driver at {} is too old: it lacks {}. {}", library.path(),
         look_up == nullptr ? "cuGetProcAddress_v2" : name, kAdvice);
  }
  return function;
}

}  // namespace

Driver open_cuda_driver() {
  const SharedLibrary library = SharedLibrary::open_first(places_to_look(), "the CUDA driver", kAdvice);
  Driver driver;
#define KERNELGEN_FIND(member, symbol, version) \
  driver.member = reinterpret_cast<decltype(driver.member)>(find_function(library, #symbol, version));
  KERNELGEN_DRIVER_FUNCTIONS(KERNELGEN_FIND)
#undef KERNELGEN_FIND
  if (const CUresult result = driver.init(0); result != CUDA_SUCCESS) {
    fail(ErrorKind::kUnavailable, "the CUDA driver at {} did not start: {}", library.path(),
         error_text(driver, result));
  }
  return driver;
}

bool Driver::is_capturing(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  check(stream_is_capturing(stream, &status), "asking whether the stream is being captured");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void Driver::report_failure(CUresult result, std::string_view action) const {
  fail(ErrorKind::kDevice, "{} failed: {}", action,
       describe_fault != nullptr ? describe_fault() : error_text(*this, result));
}

const Driver& cuda_driver() {
  static const Driver driver = open_cuda_driver();
  return driver;
}

}  // namespace kernelgen
