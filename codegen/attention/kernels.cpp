#include "codegen/attention/kernels.h"

#include "codegen/attention/tiling.h"
#include "codegen/kernel_stub.h"
#include "support/format.h"
#include "templates/attention/params.cuh"

namespace kernelgen {
namespace {

// What it takes to finish a row, which is all that the combine kernel knows.
KernelStub output_constants(const AttentionSpec& spec) {
  KernelStub stub;
  stub.element_type("Element", spec.dtype);
  stub.constant("kGroupSize", spec.group_size());
  stub.constant("kValueDim", spec.v_head_dim);
  stub.constant("kScale", spec.scale);
  return stub;
}

std::string initialiser(const kg::attention::Tiling& tiling) {
  return formatted(
      "{{\n      .head_dim = kHeadDim, .value_dim = kValueDim, .row_warps = {}, .warp_rows = {},\n"
      "      .key_warps = {}, .warp_keys = {}, .value_warps = {}, .stages = {}, .fp8 = {}}}",
      tiling.row_warps, tiling.warp_rows, tiling.key_warps, tiling.warp_keys, tiling.value_warps, tiling.stages,
      tiling.fp8);
}

GeneratedKernel tiled_kernel(const AttentionSpec& spec, std::string_view body, std::string_view name,
                             const AttentionTiling& chosen) {
  KernelStub stub = output_constants(spec);
  stub.constant("kHeadDim", spec.head_dim);
  stub.constant("kKvHeads", spec.num_kv_heads);
  stub.constant("kPageSize", spec.page_size.value_or(0));
  stub.constant("kCausal", spec.causal);
  stub.constant("kWindow", spec.sliding_window.value_or(0));
  stub.constant("kg::attention::Tiling", "kTiling", initialiser(chosen.tiling));
  return stub.finish(
      {"attention", body, name, chosen.tiling.threads(), chosen.blocks_per_sm, chosen.tiling.shared_bytes()});
}

}  // namespace

std::vector<GeneratedKernel> kernels_for(const AttentionSpec& spec, const Target& target) {
  const AttentionTilings tilings = choose_tilings(spec, target);
  return {
      tiled_kernel(spec, "prefill", "attention_prefill", tilings.prefill),
      tiled_kernel(spec, "split", "attention_decode", tilings.decode),
      tiled_kernel(spec, "split", "attention_extend", tilings.extend),
      output_constants(spec).finish(
          {"attention", "combine", "attention_combine", kg::attention::kCombineThreads, 1, 0}),
  };
}

}  // namespace kernelgen
