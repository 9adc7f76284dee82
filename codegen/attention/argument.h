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
  TiledArgument(std::string_view op, const CallView& call, const BatchSizes& batch, std::size_t bytes = sizeof(Params))
      : ArgumentBuilder<Params>(call), op_(op), bytes_(bytes), audit_work_{batch.sequences} {
    Params& params = this->params();
    this->bind_heads(params.q, "q");
    output_ = &this->bind_heads(params.out, "out");
    params.audit.zeroes_lse = this->bind_heads(params.lse, "lse").zero_padding;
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

  // Makes the next launch audit the call, and gives the blocks of so many threads to add to its grid.
  int add_audit(int threads, const Machine& machine) {
    constexpr std::int64_t kWarpLseRows = 64;
    Params& params = this->params();
    AuditWork work = audit_work_;
    if (params.audit.zeroes_lse != 0) work.segments = std::max(work.segments, params.token_count / kWarpLseRows);
    return this->bind_audit(params.audit, op_, *output_, work, threads, machine.sm_count);
  }

  // For a batch of no sequences, all of whose rows are padding.
  template <class Kernel>
  LaunchBlock zeroing_alone(Kernel kernel, int threads, const Machine& machine) {
    if (!output_->zero_padding && this->params().audit.zeroes_lse == 0) return {};
    const int blocks = add_audit(threads, machine);
    return {{launch_of(kernel, blocks)}};
  }

 protected:
  void audit_rows(std::int64_t rows, std::int64_t entries) {
    audit_work_.segments = rows * kg::ceil_div<std::int64_t>(entries, kg::kAuditSegment);
  }

  void bind_dense_table() {
    Params& params = this->params();
    this->bind(params.kv_extents, "seq_lens");
    const TensorLayout& table = this->bind(params.block_table, "block_table");
    params.block_table_stride = table.byte_stride(0);
    audit_rows(table.sizes[0], table.sizes[1]);
  }

 private:
  std::string_view op_;
  std::size_t bytes_;
  const TensorLayout* output_;
  AuditWork audit_work_;
};

class AttentionArgument : public TiledArgument<kg::hopper::Params> {
 public:
  AttentionArgument(const AttentionSpec& spec, const CallView& call, const BatchSizes& batch);

 private:
  void bind_keys(const AttentionSpec& spec);
  void bind_variants(const AttentionSpec& spec, const CallView& call);
};

}  // namespace kernelgen
