#pragma once

#include <string>
#include <vector>

namespace kernelgen {

// Where NVRTC may be, best first: the newest major release whose cubins the driver loads, wherever it is, comes before
// an older one. KERNELGEN_NVRTC, a file or its folder, replaces the search.
std::vector<std::string> nvrtc_candidates(int driver_version);

// What to install, or set, when none of them serves.
std::string nvrtc_advice(int driver_version);

}  // namespace kernelgen
