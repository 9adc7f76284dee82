#include "compiler/nvrtc_library.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "compiler/compiler_build.h"
#include "compiler/nvrtc_search.h"
#include "support/error.h"
#include "support/shared_library.h"

namespace kernelgen {
namespace {

NvrtcLibrary bind_functions(const SharedLibrary& library, const std::string& advice) {
  const auto bind = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(library.symbol(name));
    if (function == nullptr) {
      fail(ErrorKind::kUnavailable, "{} is not NVRTC 12 or newer: it lacks {}. {}", library.path(), name, advice);
    }
  };
  NvrtcLibrary nvrtc{.path = library.path()};
  bind(nvrtc.version, "nvrtcVersion");
  bind(nvrtc.error_string, "nvrtcGetErrorString");
  bind(nvrtc.architecture_count, "nvrtcGetNumSupportedArchs");
  bind(nvrtc.architectures, "nvrtcGetSupportedArchs");
  bind(nvrtc.create_program, "nvrtcCreateProgram");
  bind(nvrtc.destroy_program, "nvrtcDestroyProgram");
  bind(nvrtc.compile_program, "nvrtcCompileProgram");
  bind(nvrtc.log_size, "nvrtcGetProgramLogSize");
  bind(nvrtc.log, "nvrtcGetProgramLog");
  bind(nvrtc.ptx_size, "nvrtcGetPTXSize");
  bind(nvrtc.ptx, "nvrtcGetPTX");
  bind(nvrtc.cubin_size, "nvrtcGetCUBINSize");
  bind(nvrtc.cubin, "nvrtcGetCUBIN");
  return nvrtc;
}

// NVRTC asks the loader for its builtins by bare name, which fails in a folder off the loader's path, such as pip's,
// unless they are loaded already.
void load_builtins(const NvrtcLibrary& nvrtc) {
  namespace fs = std::filesystem;
  const std::string name = formatted("libnvrtc-builtins.so.{}.{}", nvrtc.major, nvrtc.minor);
  std::error_code unresolved;
  const fs::path folder = fs::canonical(nvrtc.path, unresolved).parent_path();
  const std::array<std::string, 2> candidates = {folder / name, name};
  SharedLibrary::open_first(candidates, "NVRTC's builtins",
                            formatted("They come with NVRTC, and belong beside {}.", nvrtc.path));
}

}  // namespace

NvrtcLibrary NvrtcLibrary::open(int driver_version) {
  const std::string advice = nvrtc_advice(driver_version);
  const auto library = SharedLibrary::open_first(nvrtc_candidates(driver_version), "NVRTC", advice);
  NvrtcLibrary nvrtc = bind_functions(library, advice);
  nvrtc.check(nvrtc.version(&nvrtc.major, &nvrtc.minor));
  if (!driver_loads(driver_version, nvrtc.major)) {
    fail(ErrorKind::kUnavailable, "{} is NVRTC {}.{}, whose kernels a driver for CUDA {}.{} cannot load. {}",
         nvrtc.path, nvrtc.major, nvrtc.minor, driver_version / 1000, driver_version % 1000 / 10, advice);
  }
  load_builtins(nvrtc);
  return nvrtc;
}

void NvrtcLibrary::check(Status status) const {
  if (status != kSuccess) fail(ErrorKind::kCompile, "{} failed with {}", path, error_string(status));
}

void NvrtcLibrary::require_target(const Target& target) const {
  int count = 0;
  check(architecture_count(&count));
  std::vector<int> capabilities(count);
  check(architectures(capabilities.data()));
  if (std::ranges::count(capabilities, target.capability) == 0) {
    fail(ErrorKind::kUnavailable, "{} is NVRTC {}.{}, which cannot compile for {}. {}", path, major, minor, target.name,
         nvrtc_advice(0));
  }
}

}  // namespace kernelgen
