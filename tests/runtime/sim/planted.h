#pragma once

#include "tests/runtime/sim/rig.h"

namespace kernelgen::sim {

// The body has a hole, written `?`, that takes either the fault or its mend.
struct Planted {
  std::string name;
  std::string body;
  std::string faulty;
  std::string mended;
  CUresult result;
  std::string story;
  std::optional<U32> threads;  // if not the setting's
  U32 blocks = 1;
};

// Each case must fail with its fault and pass with its mend. `setting` gives the target, and a start for each body.
void expect_caught(const std::vector<Planted>& cases, const Snippet& setting = {});

inline constexpr CUresult kAddress = CUDA_ERROR_ILLEGAL_ADDRESS;
inline constexpr CUresult kMisaligned = CUDA_ERROR_MISALIGNED_ADDRESS;
inline constexpr CUresult kRace = CUDA_ERROR_LAUNCH_FAILED;
inline constexpr CUresult kMisuse = CUDA_ERROR_ILLEGAL_INSTRUCTION;
inline constexpr CUresult kStuck = CUDA_ERROR_LAUNCH_TIMEOUT;
inline constexpr CUresult kInvalid = CUDA_ERROR_INVALID_PTX;

}  // namespace kernelgen::sim
