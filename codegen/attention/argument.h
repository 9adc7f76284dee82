#pragma once

#include <cstdint>

#include "codegen/argument_builder.h"
#include "codegen/attention/batch.h"
#include "templates/attention/params.cuh"

namespace kernelgen {

// Byte offsets in the workspace of the arrays of kg::attention::Parts.
struct PartsLayout {
  std::uint64_t statistics;
  std::uint64_t outputs;
  std::uint64_t bytes;

  PartsLayout(const AttentionSpec& spec, std::uint64_t records, std::uint64_t rows);
};

class AttentionArgument : public ArgumentBuilder<kg::attention::ParamsWithInputs> {
 public:
  AttentionArgument(const AttentionSpec& spec, const CallView& call, const BatchSizes& batch);

  void bind_parts(const PartsLayout& layout);

  template <class Kernel>
  KernelLaunch launch_of(Kernel kernel, std::int64_t blocks) const {
    return {static_cast<std::uint32_t>(kernel), static_cast<std::uint32_t>(blocks), packed(bytes_)};
  }

 private:
  void bind_keys(const AttentionSpec& spec);
  void bind_variants(const AttentionSpec& spec, const CallView& call);

  std::size_t bytes_;
};

}  // namespace kernelgen
