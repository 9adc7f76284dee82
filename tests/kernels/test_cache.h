#pragma once

#include <filesystem>

#include "support/environment.h"

namespace kernelgen {

// Each test runs in a process of its own, so they share their kernels on disk: beside the program's bin/, unless
// KERNELGEN_CACHE_DIR says otherwise.
inline std::filesystem::path shared_test_cache() {
  if (const auto chosen = environment_value("KERNELGEN_CACHE_DIR")) return *chosen;
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "test-cache/kernelgen";
}

}  // namespace kernelgen
