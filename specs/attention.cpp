#include "specs/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "specs/spec_fields.h"
#include "support/error.h"

namespace kernelgen {
namespace {

void check_page_table(const HostMetadata& metadata, std::int64_t page_size, std::optional<int> window) {
  const IndexTensor lengths = metadata["seq_lens"];
  const IndexTensor table = metadata["block_table"];
  const IndexTensor query_offsets = metadata["cu_seqlens_q"];
  const std::int64_t pages = metadata.call()["k_cache"].sizes[0];
  for (std::int64_t sequence = 0; sequence < lengths.size(); ++sequence) {
    const std::int64_t length = lengths.at(sequence);
    if (length < 0) refuse("seq_lens[{}] is {}, but a length cannot be negative", sequence, length);
    if (length > table.size(1) * page_size) {
      refuse("seq_lens[{}] is {}, but a row of block_table holds {} tokens ({} pages of {})", sequence, length,
             table.size(1) * page_size, table.size(1), page_size);
    }
    // Nothing reads the pages of a sequence that has no queries.
    const std::int64_t queries = query_offsets.at(sequence + 1) - query_offsets.at(sequence);
    if (queries == 0) continue;
    const std::int64_t first_key = window ? std::max<std::int64_t>(length - queries - *window + 1, 0) : 0;
    for (std::int64_t entry = first_key / page_size; entry * page_size < length; ++entry) {
      const std::int64_t page = table.at(sequence, entry);
      if (page < 0 || page >= pages) {
        refuse("block_table[{}, {}] is {}, but k_cache has {} pages and the sequence's {} tokens need this entry",
               sequence, entry, page, pages, length);
      }
    }
  }
}

}  // namespace

AttentionSpec AttentionSpec::read(SpecFields& fields) {
  fields.allow_only({"num_heads", "num_kv_heads", "head_dim", "v_head_dim", "scale", "causal", "page_size",
                     "page_table", "kv_dtype", "sliding_window", "softcap", "alibi", "sinks", "tree_mask", "score",
                     "mask", "inputs", "batch_invariant"});
  fields.refuse_if_set({"softcap", "alibi", "sinks", "tree_mask", "score", "mask", "inputs", "batch_invariant"});
  const int num_heads = fields.integer("num_heads", {1, kMostHeads});
  AttentionSpec spec{CacheFormat::read(fields, num_heads), num_heads};
  spec.scale = fields.real("scale", 1 / std::sqrt(spec.head_dim));
  spec.causal = fields.boolean("causal", true);
  spec.sliding_window = fields.optional_integer("sliding_window", {1, std::numeric_limits<int>::max()});
  fields.choice("page_table", {"dense"}, 0);
  if (spec.num_heads % spec.num_kv_heads != 0) {
    fields.refuse_spec(formatted("\"num_heads\" is {}, but must be a multiple of \"num_kv_heads\", which is {}",
                                 spec.num_heads, spec.num_kv_heads));
  }
  return spec;
}

Signature AttentionSpec::signature() const {
  using enum TensorRole;
  const Extent tokens = Extent::free("T");
  const Extent offsets = Extent::free("B", 1);
  const Extent heads = Extent::fixed("num_heads", num_heads);
  const Extent key_size = Extent::fixed("head_dim", head_dim);
  const Extent value_size = Extent::fixed("v_head_dim", v_head_dim);

  Signature tensors = {{"q", kInput, dtype, {tokens, heads, key_size}, kVectorAlignment},
                       {"cu_seqlens_q", kMetadata, DType::kInt32, {offsets}}};
  if (page_size) {
    add_caches(tensors, kInput);
    tensors.push_back({"block_table", kMetadata, DType::kInt32, {Extent::free("B"), Extent::free("max_pages")}});
    tensors.push_back({"seq_lens", kMetadata, DType::kInt32, {Extent::free("B")}});
    add_scales(tensors);
  } else {
    add_rows(tensors, kInput, Extent::free("Tk"));
    tensors.push_back({"cu_seqlens_k", kMetadata, DType::kInt32, {offsets}});
  }
  tensors.push_back({"out", kOutput, dtype, {tokens, heads, value_size}, kVectorAlignment});
  tensors.push_back(
      {.name = "lse", .role = kOutput, .dtype = DType::kFp32, .extents = {tokens, heads}, .optional = true});
  return tensors;
}

void AttentionSpec::check_metadata(const HostMetadata& metadata) const {
  metadata.check_offsets("cu_seqlens_q", "q");
  if (page_size) {
    check_page_table(metadata, *page_size, sliding_window);
  } else {
    metadata.check_offsets("cu_seqlens_k", "k");
  }
}

}  // namespace kernelgen
