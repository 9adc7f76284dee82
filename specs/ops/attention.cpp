#include "specs/ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "specs/paging.h"
#include "specs/shape_check.h"
#include "specs/spec_fields.h"
#include "support/error.h"

namespace kernelgen {
namespace {

using expression::Expression;
using expression::Input;

// Of any attention spec, so that turning a field on never makes an input's name clash.
constexpr auto kTensorNames = std::to_array<std::string_view>(
    {"q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "k_cache", "v_cache", "block_table", "seq_lens", "kv_indptr",
     "kv_indices", "kv_last_page_len", "k_scale", "v_scale", "alibi_slopes", "sinks", "tree_mask", "out", "lse"});
static_assert(kTensorNames.size() - 3 + expression::kMostInputs <= kMaxTensors, "a paged call has no packed tensors");

// A subnormal cap has no finite reciprocal.
constexpr RealRange kSoftcaps{.least = 1.1754943e-38,
                              .objection = "must be a positive number that is normal in fp32, or null for none"};

// What an expression can read that depends on how a sequence is cut into calls.
constexpr std::array kLengths = {expression::Variable::kQLen, expression::Variable::kKvLen};

void check_invariance(const SpecFields& fields, std::string_view name, const std::optional<Expression>& parsed) {
  for (const expression::Variable length : kLengths) {
    if (!parsed || !parsed->reads(length)) continue;
    fields.refuse_spec(
        formatted(R"("batch_invariant" is true, but "{}" reads {}, which depends on how a sequence is cut into calls)",
                  name, expression::kVariableNames[static_cast<int>(length)]));
  }
}

void check_combinations(const SpecFields& fields, const AttentionSpec& spec) {
  if (spec.num_heads % spec.num_kv_heads != 0) {
    fields.refuse_spec(formatted("\"num_heads\" is {}, but must be a multiple of \"num_kv_heads\", which is {}",
                                 spec.num_heads, spec.num_kv_heads));
  }
  if (spec.csr_table && !spec.page_size) {
    fields.refuse_spec(R"("page_table" is "csr", which needs a paged cache, but "page_size" is missing)");
  }
  if (spec.softcap && spec.scale != 0 && !std::isnormal(spec.scale / *spec.softcap)) {
    fields.refuse_spec(formatted(R"("scale" is {} and "softcap" is {}, but their ratio must be normal in fp32)",
                                 spec.scale, *spec.softcap));
  }
  if (spec.batch_invariant) {
    check_invariance(fields, "mask", spec.mask);
    check_invariance(fields, "score", spec.score);
  }
}

void add_page_table(const AttentionSpec& spec, Signature& tensors) {
  using enum TensorRole;
  if (spec.csr_table) {
    tensors.push_back({"kv_indptr", kMetadata, DType::kInt32, {Extent::free("B", 1)}});
    tensors.push_back({"kv_indices", kMetadata, DType::kInt32, {Extent::free("pages_used")}});
    tensors.push_back({"kv_last_page_len", kMetadata, DType::kInt32, {Extent::free("B")}});
  } else {
    tensors.push_back(block_table());
    tensors.push_back(sequence_lengths());
  }
}

void add_variant_tensors(const AttentionSpec& spec, Signature& tensors) {
  using enum TensorRole;
  const Extent heads = Extent::fixed("num_heads", spec.num_heads);
  if (spec.alibi) tensors.push_back({"alibi_slopes", kInput, DType::kFp32, {heads}});
  if (spec.sinks) tensors.push_back({"sinks", kInput, DType::kFp32, {heads}});
  if (spec.tree_mask) tensors.push_back({"tree_mask", kInput, DType::kInt64, {Extent::free("T")}});
  for (const Input& input : spec.inputs()) {
    tensors.push_back({input.name, kInput, input.dtype, {Extent::free(input.length_label)}});
  }
}

std::int64_t span_of(const IndexTensor& offsets, std::int64_t sequence) {
  return offsets.at(sequence + 1) - offsets.at(sequence);
}

std::int64_t checked_csr_length(const HostMetadata& metadata, std::int64_t sequence, std::int64_t page_size) {
  const std::int64_t pages = span_of(metadata["kv_indptr"], sequence);
  if (pages == 0) return 0;
  const std::int64_t last = metadata["kv_last_page_len"].at(sequence);
  if (last < 1 || last > page_size) {
    refuse("kv_last_page_len[{}] is {}, but must be from 1 to the page_size, {}", sequence, last, page_size);
  }
  const std::int64_t length = (pages - 1) * page_size + last;
  if (length > kMaxCount) {
    refuse("kv_indptr[{}] gives sequence {} a length of {} tokens, but the limit is {}", sequence + 1, sequence, length,
           kMaxCount);
  }
  return length;
}

void check_csr_table(const PagedCacheCheck& cache, const HostMetadata& metadata, int page_size) {
  const IndexTensor offsets = metadata["kv_indptr"];
  const IndexTensor pages = metadata["kv_indices"];
  for (std::int64_t sequence = 0; sequence + 1 < offsets.size(); ++sequence) {
    if (!metadata.has_queries(sequence)) continue;
    metadata.check_offsets_of(sequence, "kv_indptr", "kv_indices");
    const std::int64_t first = offsets.at(sequence);
    cache.check_pages(
        sequence, checked_csr_length(metadata, sequence, page_size),
        [&](std::int64_t entry) { return pages.at(first + entry); },
        [&](std::int64_t entry) { return formatted("kv_indices[{}]", first + entry); });
  }
}

void check_tree_sizes(const IndexTensor& offsets) {
  for (std::int64_t sequence = 0; sequence + 1 < offsets.size(); ++sequence) {
    if (span_of(offsets, sequence) <= AttentionSpec::kMostTreeTokens) continue;
    refuse("cu_seqlens_q[{}] is {}, so sequence {} has {} new tokens, but tree_mask allows {}", sequence + 1,
           offsets.at(sequence + 1), sequence, span_of(offsets, sequence), AttentionSpec::kMostTreeTokens);
  }
}

}  // namespace

FieldTable AttentionSpec::field_table() {
  const FieldTable variants = {
      {"scale", RealRange{}, InverseRootOf{"head_dim"}, "Multiplies q.k."},
      {"causal", Boolean{}, true, "A query sees no later key."},
      {"sliding_window", IntegerRange{1, std::numeric_limits<int>::max()}, NoDefault{},
       "A query sees only keys less than this many positions away."},
      {"page_table", Choices{"dense", "csr"}, "dense", "A row of pages a sequence, or one list; csr needs page_size."},
      {"softcap", kSoftcaps, NoDefault{}, "c: a logit s becomes c * tanh(s / c)."},
      {"alibi", Boolean{}, false, "Takes alibi_slopes[head] times the distance to the key from each logit."},
      {"sinks", Boolean{}, false, "Adds a key whose logit is sinks[head] and whose value is 0."},
      {"tree_mask", Boolean{}, false,
       "The bits of tree_mask[t] say which new tokens row t sees. A window and ALiBi count by depth."},
      {"inputs", InputTypes{kTensorNames}, NoDefault{},
       "The 1-D tensors that mask and score may index, each with its type."},
      {"mask", ExpressionText{expression::parse_mask}, NoDefault{},
       "A condition in C syntax; where false, it hides a key."},
      {"score", ExpressionText{expression::parse_score}, NoDefault{},
       "The new logit in C syntax; score is the old one."},
      {"batch_invariant", Boolean{}, false,
       "A row's bits depend neither on the rest of the batch nor on how its sequence is cut up."}};
  return FieldTable{{"num_heads", kHeadCounts, Required{}, "Query heads."}} +
         CacheFormat::field_table(/*of_attention=*/true) + variants;
}

AttentionSpec AttentionSpec::read(const SpecFields& fields) {
  AttentionSpec spec{CacheFormat::read(fields), fields.get<int>("num_heads")};
  spec.scale = fields.get<float>("scale");
  spec.causal = fields.get<bool>("causal");
  spec.sliding_window = fields.find<int>("sliding_window");
  spec.csr_table = fields.get<Choice>("page_table").name == "csr";
  spec.softcap = fields.find<float>("softcap");
  spec.alibi = fields.get<bool>("alibi");
  spec.sinks = fields.get<bool>("sinks");
  spec.tree_mask = fields.get<bool>("tree_mask");
  spec.batch_invariant = fields.get<bool>("batch_invariant");
  spec.mask = fields.find<Expression>("mask");
  spec.score = fields.find<Expression>("score");
  if (const auto inputs = fields.find<std::vector<Input>>("inputs")) {
    spec.declared_inputs = std::make_shared<const std::vector<Input>>(*inputs);
  }
  check_combinations(fields, spec);
  return spec;
}

Signature AttentionSpec::signature() const {
  using enum TensorRole;
  const Extent tokens = Extent::free("T");
  const Extent offsets = Extent::free("B", 1);
  const Extent heads = Extent::fixed("num_heads", num_heads);
  const Extent key_size = Extent::fixed("head_dim", head_dim);
  const Extent value_size = Extent::fixed("v_head_dim", v_head_dim);

  Signature tensors = {{"q", kInput, dtype, {tokens, heads, key_size}, kVectorAlignment}, query_offsets()};
  if (page_size) {
    add_caches(tensors, kInput);
    add_page_table(*this, tensors);
    add_scales(tensors);
  } else {
    add_rows(tensors, kInput, Extent::free("Tk"));
    tensors.push_back({"cu_seqlens_k", kMetadata, DType::kInt32, {offsets}});
  }
  add_variant_tensors(*this, tensors);
  tensors.push_back({"out", kOutput, dtype, {tokens, heads, value_size}, kVectorAlignment});
  tensors.push_back(
      {.name = "lse", .role = kOutput, .dtype = DType::kFp32, .extents = {tokens, heads}, .optional = true});
  return tensors;
}

Caches AttentionSpec::caches() const {
  const bool reads_lengths = std::ranges::any_of(kLengths, [&](expression::Variable length) {
    return (mask && mask->reads(length)) || (score && score->reads(length));
  });
  return {.tensors = CacheFormat::caches().tensors,
          .page_size = page_size,
          .retention = {.window = sliding_window.value_or(0)},
          .looks_ahead = !causal || reads_lengths};
}

void AttentionSpec::check_metadata(const HostMetadata& metadata) const {
  metadata.check_offsets("cu_seqlens_q", "q");
  if (tree_mask) check_tree_sizes(metadata["cu_seqlens_q"]);
  if (!page_size) {
    for (std::int64_t sequence = 0; sequence + 1 < metadata["cu_seqlens_q"].size(); ++sequence) {
      if (metadata.has_queries(sequence)) metadata.check_offsets_of(sequence, "cu_seqlens_k", "k");
    }
    return;
  }
  const PagedCacheCheck cache(metadata, "k_cache", *page_size, sliding_window);
  if (csr_table) {
    check_csr_table(cache, metadata, *page_size);
  } else {
    cache.check_dense_table();
  }
}

}  // namespace kernelgen
