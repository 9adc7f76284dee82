#include <limits>

#include "specs/shape_check.h"
#include "tests/specs/shapes.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using testing::HasSubstr;

constexpr std::string_view kPaged =
    R"({"op": "attention", "num_heads": 4, "num_kv_heads": 2, "head_dim": 64, "v_head_dim": 32, "page_size": 16})";
constexpr std::string_view kPacked = R"({"op": "attention", "num_heads": 4, "head_dim": 64})";
constexpr std::string_view kCsr = R"({"op": "attention", "num_heads": 4, "head_dim": 64, "page_size": 16,
    "page_table": "csr", "sinks": true, "tree_mask": true, "inputs": {"T": "int32", "P": "fp32"}})";

// A valid call, for each test to spoil.
class CheckedCall : public testing::Test {
 protected:
  explicit CheckedCall(std::string_view json = kPaged) : spec(parse_spec(json)) { reset(); }

  void reset() {
    shape = dense_shape(spec, {{"T", 5},
                               {"B", 2},
                               {"P", 6},
                               {"max_pages", 3},
                               {"Tk", 9},
                               {"pages_used", 5},
                               {"len(T)", 0},
                               {"len(P)", 7},
                               {"n", 2}});
  }
  TensorLayout& tensor(std::string_view name) { return layout_in(shape, spec, name); }

  // Empty if the call passes.
  template <class Check>
  static std::string verdict_of(Check check) {
    try {
      check();
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kBadInput);
      return error.what();
    }
    return "";
  }

  // Also makes the shape valid again.
  std::string shape_verdict() {
    const std::string verdict = verdict_of([&] { check_shape({spec.signature, shape}); });
    reset();
    return verdict;
  }

  // `changes` replaces some of a set of valid values.
  std::string metadata_verdict(std::map<std::string_view, std::vector<std::int32_t>> changes) {
    changes.insert({{"cu_seqlens_q", {0, 1, 5}},
                    {"cu_seqlens_k", {0, 4, 9}},
                    {"seq_lens", {17, 48}},
                    {"kv_indptr", {0, 2, 5}},
                    {"kv_indices", {5, 0, 1, 2, 3}},
                    {"kv_last_page_len", {1, 16}},
                    {"indices", {16, -1, 47, 47, -7, 0, 1, 2, 3, 4}},
                    {"slot_mapping", {95, -1, 0, -1, 7}},
                    {"block_table", {5, 0, -1, 1, 2, 3}}});
    std::vector<const std::byte*> data;
    for (const TensorSignature& declared : spec.signature) {
      data.push_back(reinterpret_cast<const std::byte*>(changes[declared.name].data()));
    }
    return verdict_of([&] { spec.check_metadata({{spec.signature, shape}, data}); });
  }

  Spec spec;
  CallShape shape;
};

class PackedCall : public CheckedCall {
 protected:
  PackedCall() : CheckedCall(kPacked) {}
};

class CsrCall : public CheckedCall {
 protected:
  CsrCall() : CheckedCall(kCsr) {}

  void use_spec_with(std::string_view fields) {
    spec = parse_spec(
        formatted(R"({{"op": "attention", "num_heads": 4, "head_dim": 64, "page_table": "csr", {}}})", fields));
    reset();
  }
};

TEST_F(CheckedCall, OnlyLseMayBeLeftOut) {
  for (const TensorSignature& declared : spec.signature) {
    tensor(declared.name) = {};
    const std::string missing = formatted("{}: is missing; the spec needs it as {} {}", declared.name,
                                          name_of(declared.dtype), declared.extents_text());
    EXPECT_EQ(shape_verdict(), declared.name == "lse" ? "" : missing);
  }
}

TEST_F(CheckedCall, NamesAWrongDType) {
  tensor("v_cache").dtype = DType::kFp16;
  EXPECT_EQ(shape_verdict(), "v_cache: the dtype is fp16, but must be bf16");
  tensor("seq_lens").dtype = DType::kInt64;
  EXPECT_EQ(shape_verdict(), "seq_lens: the dtype is int64, but must be int32");
}

TEST_F(CheckedCall, NamesAWrongSize) {
  tensor("q").rank = 2;
  EXPECT_EQ(shape_verdict(), "q: the shape is [5, 4], but must have 3 dimensions: [T, 4, 64]");
  tensor("k_cache").sizes[1] = 32;
  EXPECT_EQ(shape_verdict(), "k_cache: dimension 1 is 32, but the spec's page_size is 16");
  tensor("out").sizes[0] = 4;
  EXPECT_EQ(shape_verdict(), "out: dimension 0 is 4, but T is 5 going by q");
  tensor("seq_lens").sizes[0] = 3;
  EXPECT_EQ(shape_verdict(), "seq_lens: dimension 0 is 3, but B is 2 going by cu_seqlens_q");
  tensor("cu_seqlens_q").sizes[0] = 0;
  EXPECT_EQ(shape_verdict(), "cu_seqlens_q: dimension 0 is 0, but B + 1 is at least 1");
  for (const std::int64_t size : {std::int64_t{-1}, kMaxCount + 1}) {
    tensor("q").sizes[0] = size;
    EXPECT_EQ(shape_verdict(), formatted("q: dimension 0 is {}, but must be from 0 to 2147418112", size));
  }
}

TEST_F(CheckedCall, EverySizeButTheTableWidthIsTiedToAnother) {
  for (const TensorSignature& declared : spec.signature) {
    for (std::size_t dimension = 0; dimension < declared.extents.size(); ++dimension) {
      --tensor(declared.name).sizes[dimension];
      const bool is_free = declared.extents[dimension].label == "max_pages";
      EXPECT_EQ(shape_verdict().empty(), is_free) << declared.name << ", dimension " << dimension;
    }
  }
}

TEST_F(CheckedCall, NamesAWrongStride) {
  tensor("q").strides[2] = 2;
  EXPECT_EQ(shape_verdict(), "q: the last dimension has stride 2, but must be contiguous (stride 1)");
  tensor("cu_seqlens_q").strides[0] = 0;
  EXPECT_THAT(shape_verdict(), HasSubstr("cu_seqlens_q: the last dimension has stride 0"));
  tensor("k_cache").strides[2] = 68;
  EXPECT_EQ(shape_verdict(),
            "k_cache: dimension 2 has a stride of 136 bytes, but head vectors must be aligned to 16 bytes");
  for (const std::int64_t stride : {std::numeric_limits<std::int64_t>::min(), std::int64_t{1} << 62}) {
    tensor("out").strides[0] = stride;
    EXPECT_EQ(shape_verdict(), formatted("out: dimension 0 has stride {}, which reaches past any memory", stride));
  }
}

TEST_F(CheckedCall, RefusesAnOutputThatOverlapsItself) {
  tensor("out").strides[0] = 0;
  EXPECT_EQ(shape_verdict(),
            "out: is written, but its elements overlap: dimension 0 has stride 0 and needs at least 1");
  tensor("out").strides[0] = -120;
  EXPECT_THAT(shape_verdict(), HasSubstr("dimension 0 has stride -120 and needs at least 128"));
  tensor("lse").strides[0] = 3;
  EXPECT_THAT(shape_verdict(), HasSubstr("lse: is written, but its elements overlap"));
}

TEST_F(CheckedCall, TakesSlicesPermutationsAndBroadcastInputs) {
  tensor("q").strides = {0, 72, 1};
  tensor("k_cache").strides = {std::int64_t{1} << 40, 64, 1024, 1};
  tensor("block_table").strides = {7, 1};
  tensor("out").strides = {-32, 160, 1};
  tensor("lse").strides = {5, 1};
  EXPECT_EQ(shape_verdict(), "");
}

TEST_F(CheckedCall, TakesAnEmptyBatch) {
  shape = dense_shape(spec, {{"T", 0}, {"B", 0}, {"P", 0}, {"max_pages", 0}});
  EXPECT_EQ(metadata_verdict({}), "");
  EXPECT_EQ(shape_verdict(), "");
}

TEST_F(CheckedCall, TakesValidMetadata) {
  EXPECT_EQ(metadata_verdict({}), "");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {1, 2, 4}}, {"seq_lens", {0, 1}}}), "");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 0, 5}}, {"block_table", {-1, -1, -1, 1, 1, 1}}}), "");
}

TEST_F(CheckedCall, NamesAWrongOffset) {
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {-1, 1, 5}}}),
            "cu_seqlens_q[0] is -1, but an offset cannot be negative");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 1, 6}}}), "cu_seqlens_q[2] is 6, but q has 5 rows");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 3, 2}}}),
            "cu_seqlens_q[2] is 2, but the offset before it is 3; offsets cannot decrease");
}

TEST_F(CheckedCall, NamesAWrongLengthOrPage) {
  EXPECT_EQ(metadata_verdict({{"seq_lens", {-4, 1}}}), "seq_lens[0] is -4, but a length cannot be negative");
  EXPECT_EQ(metadata_verdict({{"seq_lens", {1, 49}}}),
            "seq_lens[1] is 49, but a row of block_table holds 48 tokens (3 pages of 16)");
  EXPECT_EQ(metadata_verdict({{"seq_lens", {33, 1}}}),
            "block_table[0, 2] is -1, but k_cache has 6 pages and the sequence's 33 tokens need this entry");
  EXPECT_THAT(metadata_verdict({{"block_table", {5, 0, -1, 1, 6, 3}}}), HasSubstr("block_table[1, 1] is 6"));
}

TEST_F(CheckedCall, ReadsTheTableByItsStride) {
  tensor("block_table").strides[0] = 4;
  EXPECT_EQ(metadata_verdict({{"block_table", {5, 0, -1, 99, 1, 2, 3}}}), "");
}

TEST_F(PackedCall, ChecksTheKeysAndTheirOffsets) {
  EXPECT_EQ(metadata_verdict({}), "");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_k", {0, 4, 10}}}), "cu_seqlens_k[2] is 10, but k has 9 rows");
  tensor("v").sizes[0] = 8;
  EXPECT_EQ(shape_verdict(), "v: dimension 0 is 8, but Tk is 9 going by k");
  tensor("cu_seqlens_k").sizes[0] = 2;
  EXPECT_EQ(shape_verdict(), "cu_seqlens_k: dimension 0 is 2, but B + 1 is 3 going by cu_seqlens_q");
}

TEST_F(CsrCall, TakesTheVariantsTensorsAndInputsOfAnyLength) {
  std::vector<std::string> tensors;
  for (const TensorSignature& declared : std::span(spec.signature).subspan(4)) {
    tensors.push_back(formatted("{} {} {}", declared.name, name_of(declared.dtype), declared.extents_text()));
  }
  EXPECT_EQ(joined(tensors),
            "kv_indptr int32 [B + 1], kv_indices int32 [pages_used], kv_last_page_len int32 [B], sinks fp32 [4], "
            "tree_mask int64 [T], P fp32 [len(P)], T int32 [len(T)], out bf16 [T, 4, 64], lse fp32 [T, 4]");
  EXPECT_EQ(shape_verdict(), "");
}

TEST_F(CsrCall, IgnoresEntriesThatNothingReads) {
  EXPECT_EQ(metadata_verdict({}), "");
  EXPECT_EQ(
      metadata_verdict({{"kv_indptr", {2, 2, 4}}, {"kv_last_page_len", {0, 1}}, {"kv_indices", {-1, 9, 1, 2, 9}}}), "");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 0, 5}}, {"kv_indices", {-1, -1, 1, 2, 3}}}), "");
  // The second sequence's first query is at 44, so a window of 13 starts with its third page.
  use_spec_with(R"("page_size": 16, "sliding_window": 13)");
  EXPECT_EQ(metadata_verdict({{"kv_indices", {5, 0, -1, -1, 3}}}), "");
  use_spec_with(R"("page_size": 16, "sliding_window": 14)");
  EXPECT_THAT(metadata_verdict({{"kv_indices", {5, 0, -1, -1, 3}}}), HasSubstr("kv_indices[3] is -1"));
}

TEST_F(CsrCall, NamesTheFirstWrongEntry) {
  EXPECT_EQ(metadata_verdict({{"kv_indptr", {0, 2, 6}}}), "kv_indptr[2] is 6, but kv_indices has 5 rows");
  EXPECT_THAT(metadata_verdict({{"kv_indptr", {0, 2, 1}}}), HasSubstr("kv_indptr[2] is 1, but the offset before"));
  EXPECT_EQ(metadata_verdict({{"kv_last_page_len", {0, 17}}}),
            "kv_last_page_len[0] is 0, but must be from 1 to the page_size, 16");
  EXPECT_THAT(metadata_verdict({{"kv_last_page_len", {1, 17}}}), HasSubstr("kv_last_page_len[1] is 17"));
  EXPECT_EQ(metadata_verdict({{"kv_indices", {5, 0, 1, 6, -1}}}),
            "kv_indices[3] is 6, but k_cache has 6 pages and the sequence's 48 tokens need this entry");
  use_spec_with(R"("page_size": 1073741824)");
  EXPECT_EQ(metadata_verdict({}),
            "kv_indptr[2] gives sequence 1 a length of 2147483664 tokens, but the limit is 2147418112");
}

TEST_F(CsrCall, ATreeHasAtMost64Tokens) {
  tensor("q").sizes[0] = 129;
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 64, 128}}}), "");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 64, 129}}}),
            "cu_seqlens_q[2] is 129, so sequence 1 has 65 new tokens, but tree_mask allows 64");
}

class DsaCall : public CheckedCall {
 protected:
  static constexpr const char* kSparse = R"("op": "mla", "num_heads": 2, "scale": 1, "topk": 2)";
  static constexpr const char* kIndex = R"("op": "dsa_index", "num_heads": 2, "topk": 2)";

  void use_spec(std::string_view fields, int page_size = 16) {
    spec = parse_spec(formatted(R"({{{}, "page_size": {}}})", fields, page_size));
    reset();
  }
};

TEST_F(DsaCall, NamesACacheOfAnotherLayout) {
  use_spec(R"("op": "mla_append", "kv_dtype": "fp8_block")");
  tensor("kv_cache").sizes[2] = 576;
  EXPECT_EQ(shape_verdict(), "kv_cache: dimension 2 is 576, but the spec's size of an fp8_block token is 656");
  tensor("kv_cache").dtype = DType::kBf16;
  EXPECT_EQ(shape_verdict(), "kv_cache: the dtype is bf16, but must be uint8");
  use_spec(kIndex);
  tensor("index_cache").sizes[1] = 2048;
  EXPECT_EQ(shape_verdict(), "index_cache: dimension 1 is 2048, but the spec's page_size * 132 is 2112");
}

TEST_F(DsaCall, EveryDenseCacheIsAlignedEnough) {
  for (int size = 1; size <= 4; ++size) {
    use_spec(formatted(R"("op": "mla_append", "kv_dtype": "fp8_block", "kv_lora_rank": {})", 128 * size), size);
    EXPECT_EQ(shape_verdict(), "");
    use_spec(kIndex, size);
    EXPECT_EQ(shape_verdict(), "");
  }
}

TEST_F(DsaCall, NamesAWrongSlot) {
  for (const auto& [op, cache] :
       {std::pair("mla_append", "kv_cache"), {"dsa_append", "index_cache"}, {"dsa_gather", "index_cache"}}) {
    use_spec(formatted(R"("op": "{}")", op));
    EXPECT_EQ(metadata_verdict({}), "");
    EXPECT_EQ(metadata_verdict({{"slot_mapping", {0, 1, 96, 3, 4}}}),
              formatted("slot_mapping[2] is 96, but {} has 96 slots (6 pages of 16)", cache));
    EXPECT_EQ(metadata_verdict({{"slot_mapping", {0, 1, 2, 1, 4}}}),
              std::string_view(op) == "dsa_gather"
                  ? ""
                  : "slot_mapping[3] is 1, but so is slot_mapping[1], and each can be written only once");
  }
}

TEST_F(DsaCall, NamesAWrongOffsetLengthOrPage) {
  for (const auto& [fields, cache] : {std::pair(kSparse, "kv_cache"), {kIndex, "index_cache"}}) {
    use_spec(fields);
    EXPECT_EQ(metadata_verdict({}), "");
    EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 1, 6}}}), "cu_seqlens_q[2] is 6, but q has 5 rows");
    EXPECT_THAT(metadata_verdict({{"seq_lens", {17, 49}}}), HasSubstr("seq_lens[1] is 49"));
    EXPECT_THAT(metadata_verdict({{"block_table", {1, -1, -1, 2, 3, 4}}}),
                HasSubstr(formatted("block_table[0, 1] is -1, but {} has 6 pages", cache)));
  }
}

TEST_F(DsaCall, SparseRowsNeedOnlyThePagesOfTheirPositions) {
  use_spec(kSparse);
  EXPECT_EQ(metadata_verdict({{"seq_lens", {33, 48}}}), "");
  use_spec(kIndex);
  EXPECT_THAT(metadata_verdict({{"seq_lens", {33, 48}}}), HasSubstr("block_table[0, 2] is -1"));
}

TEST_F(DsaCall, NamesAnIndexPastItsSequenceButNotInPadding) {
  use_spec(kSparse);
  EXPECT_EQ(metadata_verdict({{"seq_lens", {16, 48}}}),
            "indices[0, 0] is 16, but the row's sequence has 16 tokens (seq_lens[0])");
  const std::vector wrong_at_both_ends = {99, 0, 0, 0, 0, 0, 0, 0, 0, 48};
  EXPECT_EQ(metadata_verdict({{"indices", wrong_at_both_ends}, {"cu_seqlens_q", {1, 2, 5}}}),
            "indices[4, 1] is 48, but the row's sequence has 48 tokens (seq_lens[1])");
  EXPECT_EQ(metadata_verdict({{"indices", wrong_at_both_ends}, {"cu_seqlens_q", {1, 2, 4}}}), "");
}

TEST_F(DsaCall, SlotsTakeAnyIndexButMustFitInt32) {
  use_spec(R"("op": "dsa_slots", "page_stride": 2147483640)");
  const std::vector table = {1, 2, -1, 0, 0, 0};
  EXPECT_EQ(metadata_verdict({{"block_table", table}, {"indices", {7, 40, 48, 1 << 30, -9, 0, 0, 0, 0, 0}}}), "");
  EXPECT_EQ(metadata_verdict({{"block_table", table}, {"indices", {7, 8, 0, 0, 0, 0, 0, 0, 0, 0}}}),
            "block_table[0, 0] is 1, which gives indices[0, 1] the slot 2147483648, but a slot must fit int32");
  EXPECT_EQ(metadata_verdict({{"cu_seqlens_q", {0, 1, 6}}}), "cu_seqlens_q[2] is 6, but indices has 5 rows");
}

}  // namespace
}  // namespace kernelgen
