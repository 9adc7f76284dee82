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

// A valid call, for each test to spoil.
class CheckedCall : public testing::Test {
 protected:
  explicit CheckedCall(std::string_view json = kPaged) : spec(parse_spec(json)) { reset(); }

  void reset() { shape = dense_shape(spec, {{"T", 5}, {"B", 2}, {"P", 6}, {"max_pages", 3}, {"Tk", 9}}); }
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

}  // namespace
}  // namespace kernelgen
