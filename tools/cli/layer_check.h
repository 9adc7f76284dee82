#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kernelgen::cli {

struct CheckedLayer {
  std::string path;
  std::optional<std::string> problem;
};

// Reads each bundle and folder of KERNELGEN_CACHE_PATH whole, as serving never does.
std::vector<CheckedLayer> check_layers();

}  // namespace kernelgen::cli
