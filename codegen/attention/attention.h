#pragma once

#include <cstdint>
#include <string>

#include "codegen/attention/plan.h"

// What every implementation of attention shares: the constants of its Config, and its argument.
namespace kernelgen {

class Attention : public Implementation {
 public:
  SizeBucket bucket(const CallView& call) const final { return BatchSizes::of(spec_, call).bucket(spec_); }

  // The tiles that are multiplied or skipped as one, by the kernel that the plan gives a sequence of `q_len` new
  // tokens.
  virtual kg::attention::Tiling mask_tiling(const Machine& machine, const CallView& call, std::int64_t q_len) const = 0;

 protected:
  explicit Attention(AttentionSpec spec) : spec_(std::move(spec)) {}

  const AttentionSpec& spec() const { return spec_; }

 private:
  AttentionSpec spec_;
};

// Wide tiles would overhang a query's keys by much when it sees fewer than these.
inline constexpr int kFewKeys = 1024;

inline bool has_short_window(const AttentionSpec& spec) { return spec.sliding_window.value_or(kFewKeys) < kFewKeys; }

inline kg::attention::Band band_of(const AttentionSpec& spec) {
  return {spec.causal, spec.sliding_window.value_or(0), spec.tree_mask};
}

// Stubs with the constants of the concepts in templates/attention/config.cuh.
KernelStub batch_config(const AttentionSpec& spec);
KernelStub epilogue_config(const AttentionSpec& spec);
KernelStub loop_config(const AttentionSpec& spec, const kg::attention::Tiling& tiling);

// As a stub spells it, after the constants kHeadDim and kValueDim.
std::string initialiser(const kg::attention::Tiling& tiling);
std::string in_words(const kg::attention::Tiling& tiling);

// A spec with no `inputs` copies only kg::attention::Params at each launch.
inline const char* argument_type(const AttentionSpec& spec) {
  return spec.inputs().empty() ? "Params" : "ParamsWithInputs";
}

class AttentionArgument : public TiledArgument<kg::attention::ParamsWithInputs> {
 public:
  AttentionArgument(const AttentionSpec& spec, const CallView& call, const BatchSizes& batch);

 private:
  void bind_keys(const AttentionSpec& spec);
  void bind_variants(const AttentionSpec& spec, const CallView& call);
};

}  // namespace kernelgen
