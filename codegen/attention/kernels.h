#pragma once

#include <cstdint>
#include <vector>

#include "codegen/kernel_set.h"

namespace kernelgen {

// Positions in the kernel set.
enum class AttentionKernel : std::uint8_t { kPrefill, kDecode, kExtend, kCombine };
enum class InvariantKernel : std::uint8_t { kPrefill, kDecode, kCombine };

std::vector<GeneratedKernel> kernels_for(const AttentionSpec& spec, const Target& target);

}  // namespace kernelgen
