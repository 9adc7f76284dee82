#include "codegen/attention/kernels.h"

#include "codegen/expression/emit.h"
#include "codegen/expression/simplify.h"
#include "codegen/hopper/prefill.h"
#include "support/format.h"
#include "templates/attention/params.cuh"

namespace kernelgen {
namespace {

static_assert(expression::kMostInputs == kg::attention::kMostInputs);
static_assert(AttentionSpec::kMostTreeTokens == kg::attention::kMostTreeTokens);

// What it takes to finish a row and to audit the batch, which is all that the combine kernel knows.
KernelStub output_constants(const AttentionSpec& spec) {
  KernelStub stub;
  stub.element_type("Element", spec.dtype);
  stub.constant("kGroupSize", spec.group_size());
  stub.constant("kValueDim", spec.v_head_dim);
  stub.constant("kScale", spec.scale);
  stub.constant("kSoftcap", spec.softcap.value_or(0));
  stub.constant("kHasScore", spec.score.has_value());
  stub.constant("kSinks", spec.sinks);
  stub.constant("kTree", spec.tree_mask);
  add_batch_constants(stub, spec);
  return stub;
}

void add_expression(KernelStub& stub, const std::optional<expression::Expression>& parsed, std::string_view name,
                    std::string_view is_long_name) {
  if (!parsed) return;
  const expression::Expression simplified = expression::simplified(*parsed);
  stub.constant(is_long_name, expression::is_long(simplified));
  stub.function(expression::emit_function(name, simplified));
}

KernelStub loop_constants(const AttentionSpec& spec) {
  KernelStub stub = output_constants(spec);
  stub.constant("kHeadDim", spec.head_dim);
  stub.constant("kAlibi", spec.alibi);
  stub.constant("kBatchInvariant", spec.batch_invariant);
  stub.constant("kHasInputs", !spec.inputs().empty());
  add_expression(stub, spec.mask, "mask", "kLongMask");
  add_expression(stub, spec.score, "score", "kLongScore");
  return stub;
}

}  // namespace

void add_batch_constants(KernelStub& stub, const AttentionSpec& spec) {
  stub.constant("kKvHeads", spec.num_kv_heads);
  stub.constant("kPageSize", spec.page_size.value_or(0));
  stub.constant("kListedKeys", 0);
  stub.constant("kCsr", spec.csr_table);
  stub.constant("kg::attention::Band", "kBand",
                formatted("{{.causal = {}, .window = {}}}", spec.causal, spec.sliding_window.value_or(0)));
}

std::string initialiser(const kg::attention::Tiling& tiling) {
  return formatted(
      "{{\n      .head_dim = kHeadDim, .value_dim = kValueDim, .row_warps = {}, .warp_rows = {},\n"
      "      .key_warps = {}, .warp_keys = {}, .value_warps = {}, .stages = {}, .fp8 = {}, .lists_tiles = {}}}",
      tiling.row_warps, tiling.warp_rows, tiling.key_warps, tiling.warp_keys, tiling.value_warps, tiling.stages,
      tiling.fp8, tiling.lists_tiles);
}

std::string in_words(const kg::attention::Tiling& tiling) {
  return formatted("{} rows x {} keys, {} x {} a warp, {} stage{}", tiling.rows(), tiling.keys(), tiling.warp_rows,
                   tiling.warp_keys, tiling.stages, tiling.stages == 1 ? "" : "s");
}

std::vector<GeneratedKernel> kernels_for(const AttentionSpec& spec, const Target& target) {
  return kernels_with(spec, choose_tilings(spec, target));
}

std::vector<GeneratedKernel> kernels_with(const AttentionSpec& spec, const AttentionTilings& tilings) {
  const KernelStub loop = loop_constants(spec);
  const std::string_view argument = spec.inputs().empty() ? "Params" : "ParamsWithInputs";
  const auto tiled = [&](std::string_view body, std::string_view name, const AttentionTiling& chosen) {
    KernelStub stub = loop;
    stub.constant("kg::attention::Tiling", "kTiling", initialiser(chosen.tiling));
    return stub.finish({"attention", body, name, chosen.tiling.threads(), chosen.blocks_per_sm,
                        chosen.tiling.shared_bytes(), in_words(chosen.tiling), argument});
  };
  const auto combine = [&](std::string_view body, const char* tiles) {
    KernelStub stub = output_constants(spec);
    return stub.finish({"attention", body, "attention_combine", kg::attention::kCombineThreads, 1, 0, tiles, argument});
  };

  const GeneratedKernel prefill = tilings.hopper ? hopper_prefill_kernel(loop, *tilings.hopper)
                                                 : tiled("prefill", "attention_prefill", tilings.prefill);
  if (spec.batch_invariant) {
    return {prefill, tiled("strand_split", "attention_decode", tilings.decode),
            combine("strand_combine", "1 row a warp")};
  }
  std::vector kernels = {prefill, tiled("split", "attention_decode", tilings.decode),
                         tiled("split", "attention_extend", tilings.extend),
                         combine("combine", "a share of a split tile")};
  if (tilings.hopper) kernels.push_back(hopper_schedule_kernel(spec, *tilings.hopper));
  return kernels;
}

}  // namespace kernelgen
