#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "specs/metadata.h"
#include "specs/signature.h"

namespace kernelgen {

// Kimi Delta Attention, from a layer's input projections to its normed output. With one decay a head it is Gated
// DeltaNet.
struct KdaSpec {
  static constexpr std::string_view kOp = "kda";

  // In the order of their spellings in kda.cpp.
  enum class Gate : std::uint8_t { kSoftplus, kBounded, kGiven };
  enum class Beta : std::uint8_t { kSigmoid, kDoubleSigmoid, kGiven };
  enum class OutputNorm : std::uint8_t { kSigmoid, kSilu };

  DType dtype;
  int num_heads;
  int num_v_heads;
  int head_dim;
  int v_head_dim;
  bool state_by_value;  // `vk`: a state's rows are value channels
  DType state_dtype;
  float scale;
  bool qk_l2norm;
  Gate gate;
  float lower_bound;  // 0 unless the gate is bounded
  bool decay_by_head;
  Beta beta;
  std::optional<int> conv_width;
  std::optional<OutputNorm> output_norm;
  float norm_eps;  // 0 without an output norm
  bool speculative;
  std::optional<int> checkpoint_tokens;

  static FieldTable field_table();
  static KdaSpec read(const SpecFields& fields);

  // The value heads that share a query and key head.
  int group_size() const { return num_v_heads / num_heads; }
  int conv_channels() const { return 2 * num_heads * head_dim + num_v_heads * v_head_dim; }
  std::int64_t checkpoints_in(std::int64_t tokens) const { return checkpoint_tokens ? tokens / *checkpoint_tokens : 0; }

  Signature signature() const;
  void check_metadata(const HostMetadata& metadata) const;
  Caches caches() const {
    Caches states{
        {"state"}, std::nullopt, {.recurrent = true}, {"state_layout", state_by_value}, checkpoint_tokens.value_or(0)};
    if (conv_width) states.tensors.emplace_back("conv_state");
    return states;
  }
};

}  // namespace kernelgen
