#pragma once

#include <string>

#include "compiler/kernel.h"

namespace kernelgen {

// Both functions open NVRTC, and nothing else does. They take a release whose cubins the driver can load
// (`driver_version` is 12080 for CUDA 12.8; 0 takes any), and otherwise fail as unavailable, saying where they looked
// and what to install.

struct NvrtcInfo {
  std::string path;
  std::string build;  // such as "13.0.88"
};

// Compiles an empty kernel, so success shows that the installation works.
NvrtcInfo probe_nvrtc(int driver_version = 0);

// Thread-safe, and threads compile in parallel. Source that does not compile is a compile error with NVRTC's log.
CompiledKernel compile_kernel(const KernelSource& source, const Target& target, int driver_version = 0);

}  // namespace kernelgen
