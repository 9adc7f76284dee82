#include "codegen/attention/attention.h"

#include "codegen/expression/emit.h"
#include "codegen/expression/simplify.h"

namespace kernelgen {
namespace {

static_assert(expression::kMostInputs == kg::attention::kMostInputs);
static_assert(AttentionSpec::kMostTreeTokens == kg::attention::kMostTreeTokens);

void add_expression(KernelStub& stub, const std::optional<expression::Expression>& parsed, std::string_view name,
                    std::string_view is_long_name) {
  if (!parsed) return;
  const expression::Expression simplified = expression::simplified(*parsed);
  stub.constant(is_long_name, expression::is_long(simplified));
  stub.function(expression::emit_function(name, simplified));
}

}  // namespace

KernelStub batch_config(const AttentionSpec& spec) {
  const kg::attention::Band band = band_of(spec);
  KernelStub stub;
  stub.constant("kGroupSize", spec.group_size());
  stub.constant("kKvHeads", spec.num_kv_heads);
  stub.constant("kPageSize", spec.page_size.value_or(0));
  stub.constant("kListedKeys", 0);
  stub.constant("kCsr", spec.csr_table);
  stub.constant("kg::attention::Band", "kBand",
                formatted("{{.causal = {}, .window = {}, .tree = {}}}", band.causal, band.window, band.tree));
  return stub;
}

KernelStub epilogue_config(const AttentionSpec& spec) {
  KernelStub stub = batch_config(spec);
  stub.element_type("Element", spec.dtype);
  stub.constant("kValueDim", spec.v_head_dim);
  stub.constant("kScale", spec.scale);
  stub.constant("kSoftcap", spec.softcap.value_or(0));
  stub.constant("kHasScore", spec.score.has_value());
  stub.constant("kHasValueScale", spec.kv_format.has_head_scales);
  stub.constant("kSinks", spec.sinks);
  return stub;
}

KernelStub loop_config(const AttentionSpec& spec, const kg::attention::Tiling& tiling) {
  KernelStub stub = epilogue_config(spec);
  stub.kv_format(spec.kv_format);
  stub.constant("kHeadDim", spec.head_dim);
  stub.constant("kAlibi", spec.alibi);
  stub.constant("kg::attention::Tiling", "kTiling", initialiser(tiling));
  stub.constant("kHasInputs", !spec.inputs().empty());
  add_expression(stub, spec.mask, "mask", "kLongMask");
  add_expression(stub, spec.score, "score", "kLongScore");
  return stub;
}

std::string initialiser(const kg::attention::Tiling& tiling) {
  return formatted(
      "{{\n      .head_dim = kHeadDim, .value_dim = kValueDim, .row_warps = {}, .warp_rows = {},\n"
      "      .key_warps = {}, .warp_keys = {}, .value_warps = {}, .stages = {}, .kv_bits = {}, .lists_tiles = {},\n"
      "      .dequantises_fragments = {}, .fp16_values = {}}}",
      tiling.row_warps, tiling.warp_rows, tiling.key_warps, tiling.warp_keys, tiling.value_warps, tiling.stages,
      tiling.kv_bits, tiling.lists_tiles, tiling.dequantises_fragments, tiling.fp16_values);
}

std::string in_words(const kg::attention::Tiling& tiling) {
  return formatted("{} rows x {} keys, {} x {} a warp, {} stage{}", tiling.rows(), tiling.keys(), tiling.warp_rows,
                   tiling.warp_keys, tiling.stages, tiling.stages == 1 ? "" : "s");
}

AttentionArgument::AttentionArgument(const AttentionSpec& spec, const CallView& call, const BatchSizes& batch)
    : TiledArgument(AttentionSpec::kOp, call, batch,
                    spec.inputs().empty() ? sizeof(kg::attention::Params) : sizeof(kg::attention::ParamsWithInputs)) {
  bind_keys(spec);
  bind_variants(spec, call);
}

void AttentionArgument::bind_keys(const AttentionSpec& spec) {
  if (!spec.page_size) {
    bind_heads(params().k.first_page, "k");
    bind_heads(params().v.first_page, "v");
    bind(params().kv_extents, "cu_seqlens_k");
    return;
  }
  params().page_count = static_cast<int>(bind_pages(params().k, "k_cache").sizes[0]);
  bind_pages(params().v, "v_cache");
  if (spec.csr_table) {
    bind(params().kv_extents, "kv_indptr");
    params().table_entries = static_cast<int>(bind(params().block_table, "kv_indices").sizes[0]);
    bind(params().last_page_lengths, "kv_last_page_len");
    audit_rows(1, params().table_entries + std::int64_t{params().sequence_count} * kg::kAuditSegment);
  } else {
    bind_dense_table();
  }
  bind_scales(params().scales, spec.kv_format);
}

void AttentionArgument::bind_variants(const AttentionSpec& spec, const CallView& call) {
  if (spec.alibi) bind(params().alibi_slopes, "alibi_slopes");
  if (spec.sinks) bind(params().sinks, "sinks");
  if (spec.tree_mask) bind(params().tree_mask, "tree_mask");
  for (std::size_t position = 0; position < spec.inputs().size(); ++position) {
    kg::attention::InputTensor& input = params().inputs[position];
    const std::string_view name = spec.inputs()[position].name;
    input.size = static_cast<std::uint32_t>(call[name].sizes[0]);
    bind(input.address, input.size != 0 ? name : "cu_seqlens_q");
  }
}

}  // namespace kernelgen
