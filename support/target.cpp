#include "support/target.h"

#include <array>
#include <cctype>
#include <ranges>
#include <string>
#include <vector>

#include "support/error.h"

namespace kernelgen {
namespace {

// Ordered so that a later target is the better one for a GPU that runs both.
constexpr std::array kTargets = {
    Target{"sm_80", 80, false, 166'912, 167'936, 108},    // A100
    Target{"sm_86", 86, false, 101'376, 102'400, 84},     // A40
    Target{"sm_87", 87, false, 166'912, 167'936, 16},     // Jetson AGX Orin
    Target{"sm_89", 89, false, 101'376, 102'400, 142},    // L40S
    Target{"sm_90", 90, false, 232'448, 233'472, 132},    // H100
    Target{"sm_90a", 90, true, 232'448, 233'472, 132},    // H100
    Target{"sm_100", 100, false, 232'448, 233'472, 148},  // B200
    Target{"sm_103", 103, false, 232'448, 233'472, 148},  // B300
    Target{"sm_110", 110, false, 232'448, 233'472, 20},   // Jetson AGX Thor
    Target{"sm_120", 120, false, 101'376, 102'400, 170},  // RTX 5090
    Target{"sm_121", 121, false, 101'376, 102'400, 48},   // GB10
};

// Tegra's GPUs share no cubin with any other. Drivers before CUDA 13 call Thor 10.1.
bool is_tegra(int capability) { return capability == 87 || capability == 101 || capability == 110; }

std::string target_names() {
  std::vector<std::string_view> names;
  names.reserve(kTargets.size());
  for (const Target& target : kTargets) names.push_back(target.name);
  return joined(names);
}

std::string bare_number(std::string_view text) {
  std::string bare;
  for (const unsigned char c : text) {
    if (c != '_' && c != '.') bare += static_cast<char>(std::tolower(c));
  }
  return bare.starts_with("sm") ? bare.substr(2) : bare;
}

}  // namespace

bool Target::runs_on(int device_capability) const {
  if (specific || is_tegra(capability) || is_tegra(device_capability)) return device_capability == capability;
  return device_capability / 10 == capability / 10 && device_capability >= capability;
}

std::span<const Target> all_targets() { return kTargets; }

const Target& parse_target(std::string_view text) {
  const std::string wanted = bare_number(text);
  for (const Target& target : kTargets) {
    if (bare_number(target.name) == wanted) return target;
  }
  refuse("unknown architecture \"{}\"; the targets are {}", text, target_names());
}

const Target& target_for_device(int capability) {
  for (const Target& target : std::views::reverse(kTargets)) {
    if (target.runs_on(capability)) return target;
  }
  fail(ErrorKind::kUnavailable, "a GPU of compute capability {}.{} runs none of the targets {}", capability / 10,
       capability % 10, target_names());
}

const Target& default_target() { return parse_target("sm_90a"); }

}  // namespace kernelgen
