#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "codegen/attention/tiling.h"
#include "codegen/kernel_stub.h"
#include "templates/attention/tiling.cuh"

namespace kernelgen {

// Positions in the kernel set.
enum class AttentionKernel : std::uint8_t { kPrefill, kDecode, kExtend, kCombine, kSchedule };
enum class InvariantKernel : std::uint8_t { kPrefill, kDecode, kCombine };

// What it takes to read a batch's metadata.
void add_batch_constants(KernelStub& stub, const AttentionSpec& spec);

// As a stub spells it, after the constants kHeadDim and kValueDim.
std::string initialiser(const kg::attention::Tiling& tiling);
std::string in_words(const kg::attention::Tiling& tiling);

std::vector<GeneratedKernel> kernels_for(const AttentionSpec& spec, const Target& target);
std::vector<GeneratedKernel> kernels_with(const AttentionSpec& spec, const AttentionTilings& tilings);

}  // namespace kernelgen
