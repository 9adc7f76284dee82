// kv_append, kv_gather, kv_copy_pages and kv_pack: one kernel each.

#include "codegen/kv/token_argument.h"
#include "codegen/registry.h"
#include "templates/kv/pack_tables.cuh"

namespace kernelgen {
namespace {

using kg::kv::TokenTiling;

TokenTiling tiling_of(const CacheFormat& format, int q_heads = 0) {
  return {q_heads, format.num_kv_heads, format.head_dim, format.v_head_dim};
}

std::string in_words(const TokenTiling& tiling) {
  return formatted("{} of a token's {} head vectors", tiling.block_heads(), tiling.heads());
}

KernelStub cache_config(const CacheFormat& format, const TokenTiling& tiling) {
  KernelStub stub;
  stub.element_type("Element", format.dtype);
  stub.kv_format(format.kv_format);
  stub.constant("kPageSize", format.page_size.value_or(0));
  stub.constant("kg::kv::TokenTiling", "kTiling",
                formatted("{{.q_heads = {}, .kv_heads = {}, .head_dim = {}, .value_dim = {}}}", tiling.q_heads,
                          tiling.kv_heads, tiling.head_dim, tiling.value_dim));
  return stub;
}

class KvArgument : public TokenArgument<kg::kv::Params> {
 public:
  KvArgument(std::string_view op, const CallView& call) : TokenArgument(call) { bind_faults(params().faults, op); }

  void bind_cache(const CacheFormat& format) {
    bind_heads(params().k, "k");
    bind_heads(params().v, "v");
    params().page_count = static_cast<int>(bind_pages(params().k_cache, "k_cache").sizes[0]);
    bind_pages(params().v_cache, "v_cache");
    bind_indices(params().slots, "slot_mapping");
    bind_scales(params().scales, format.kv_format);
  }

  void bind_rope() {
    bind_heads(params().q, "q");
    bind_heads(params().q_out, "q_out");
    bind_indices(params().positions, "positions");
    params().position_count = static_cast<int>(bind_matrix(params().cos_sin, "cos_sin", 0).sizes[0]);
  }
};

}  // namespace

ImplementationPtr kv_append(const KvAppendSpec& spec, const Target& /*target*/, const Choices& /*choices*/) {
  const TokenTiling tiling = tiling_of(spec, spec.rope ? spec.rope->num_heads : 0);
  const auto emit = [=] {
    KernelStub stub = cache_config(spec, tiling);
    stub.constant("kRopeDim", spec.rope ? spec.rope->dim : 0);
    stub.constant("kRopeInterleaved", spec.rope && spec.rope->interleaved);
    return stub.finish({"kv/append_gather.cuh", "append", "kv_append", tiling.threads(), 1, 0, in_words(tiling)});
  };
  return single_kernel(emit, [=](const Machine&, const CallView& call) {
    KvArgument argument(KvAppendSpec::kOp, call);
    argument.bind_cache(spec);
    if (spec.rope) argument.bind_rope();
    return argument.launch(call, "slot_mapping", {.blocks = tiling.blocks()});
  });
}

ImplementationPtr kv_gather(const KvGatherSpec& spec, const Target& /*target*/, const Choices& /*choices*/) {
  const TokenTiling tiling = tiling_of(spec);
  const auto emit = [=] {
    return cache_config(spec, tiling)
        .finish({"kv/append_gather.cuh", "gather", "kv_gather", tiling.threads(), 1, 0, in_words(tiling)});
  };
  return single_kernel(emit, [=](const Machine&, const CallView& call) {
    KvArgument argument(KvGatherSpec::kOp, call);
    argument.bind_cache(spec);
    return argument.launch(call, "slot_mapping", {.blocks = tiling.blocks()});
  });
}

ImplementationPtr kv_copy_pages(const KvCopyPagesSpec& spec, const Target& /*target*/, const Choices& /*choices*/) {
  const auto emit = [=] {
    KernelStub stub;
    stub.constant("kPageBytes", spec.page_bytes);
    const std::string tiles = formatted("{} bytes of a page", kg::smaller(spec.page_bytes, kg::kv::kCopyBlockBytes));
    return stub.finish({"kv/copy_pages.cuh", "copy_pages", "kv_copy_pages", kg::kv::kCopyThreads, 1, 0, tiles});
  };
  return single_kernel(emit, [=](const Machine&, const CallView& call) {
    KvArgument argument(KvCopyPagesSpec::kOp, call);
    argument.params().page_count = static_cast<int>(argument.bind_pages(argument.params().k_cache, "pages").sizes[0]);
    argument.bind(argument.params().sources, "src");
    argument.bind(argument.params().targets, "dst");
    return argument.launch(call, "src", {.blocks = kg::ceil_div(spec.page_bytes, kg::kv::kCopyBlockBytes)});
  });
}

ImplementationPtr kv_pack(const KvPackSpec& /*spec*/, const Target& /*target*/, const Choices& /*choices*/) {
  constexpr int kBlockBytes = kg::kv::kPackBlockVecs * kg::kv::kPackVecBytes;
  const auto emit = [] {
    const std::string tiles = formatted("{} packed bytes", int{kBlockBytes});
    return KernelStub().finish({"kv/pack.cuh", "pack", "kv_pack", kg::kv::kPackThreads, 1, 0, tiles, "PackParams"});
  };
  return single_kernel(emit, [](const Machine&, const CallView& call) {
    TokenArgument<kg::kv::PackParams> argument(call);
    kg::kv::PackParams& params = argument.params();
    const TensorLayout& pages = argument.bind_matrix(params.pages, "pages", 0);
    params.page_count = static_cast<int>(pages.sizes[0]);
    params.page_bytes = pages.sizes[1];
    params.entry_count = static_cast<int>(argument.bind_matrix(params.entries, "entries", 0).sizes[0]);
    params.part_count = static_cast<int>(argument.bind_matrix(params.parts, "parts", 0).sizes[0]);
    params.packed_vecs = static_cast<int>(argument.bind(params.packed, "packed").sizes[0] / kg::kv::kPackVecBytes);
    argument.bind(params.task, "task");
    argument.bind(params.checksum, "checksum");
    argument.bind_faults(params.faults, KvPackSpec::kOp);
    return argument.launch(call, "packed", {.entries = kBlockBytes});
  });
}

}  // namespace kernelgen
