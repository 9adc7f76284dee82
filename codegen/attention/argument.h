#pragma once

#include <cstdint>

#include "codegen/argument_builder.h"
#include "codegen/attention/batch.h"
#include "templates/hopper/params.cuh"

namespace kernelgen {

// Byte offsets in the workspace of the arrays of kg::attention::Parts.
struct PartsLayout {
  std::uint64_t statistics;
  std::uint64_t outputs;
  std::uint64_t bytes;

  PartsLayout(const AttentionSpec& spec, std::uint64_t records, std::uint64_t rows);
};

// What the arguments of attention and MLA have in common.
template <class Params>
class TiledArgument : public ArgumentBuilder<Params> {
 public:
  // The kernels take the first `bytes`.
  TiledArgument(const CallView& call, const BatchSizes& batch, std::size_t bytes = sizeof(Params))
      : ArgumentBuilder<Params>(call), bytes_(bytes) {
    Params& params = this->params();
    this->bind_heads(params.q, "q");
    this->bind_heads(params.out, "out");
    this->bind_heads(params.lse, "lse");
    this->bind(params.cu_seqlens_q, "cu_seqlens_q");
    params.sequence_count = static_cast<int>(batch.sequences);
    params.token_count = static_cast<int>(batch.tokens);
    params.key_capacity = static_cast<int>(batch.key_capacity);
  }

  void bind_parts(const PartsLayout& layout) {
    kg::attention::Parts& parts = this->params().parts;
    this->bind_workspace(parts.records, 0);
    this->bind_workspace(parts.statistics, layout.statistics);
    this->bind_workspace(parts.outputs, layout.outputs);
  }

  void pack_whole() { bytes_ = sizeof(Params); }

  template <class Kernel>
  KernelLaunch launch_of(Kernel kernel, std::int64_t blocks) const {
    return {static_cast<std::uint32_t>(kernel), static_cast<std::uint32_t>(blocks), this->packed(bytes_)};
  }

 protected:
  void bind_dense_table() {
    Params& params = this->params();
    this->bind(params.kv_extents, "seq_lens");
    params.block_table_stride = this->bind(params.block_table, "block_table").byte_stride(0);
  }

 private:
  std::size_t bytes_;
};

class AttentionArgument : public TiledArgument<kg::hopper::Params> {
 public:
  AttentionArgument(const AttentionSpec& spec, const CallView& call, const BatchSizes& batch);

 private:
  void bind_keys(const AttentionSpec& spec);
  void bind_variants(const AttentionSpec& spec, const CallView& call);
};

}  // namespace kernelgen
