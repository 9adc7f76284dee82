#include "specs/shape_check.h"
#include "tests/specs/shapes.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Spec kda_with(std::string_view fields) {
  return parse_spec(formatted(R"({{"op": "kda", "num_heads": 2, "head_dim": 64, "state_layout": "vk", {}}})", fields));
}

TEST(KdaSpec, EqualSpecsAreOne) {
  const std::pair<const char*, const char*> pairs[] = {
      {"", R"("num_v_heads": 2, "v_head_dim": 64, "state_dtype": "torch.float32", "scale": 0.125, "qk_l2norm": true)"},
      {"", R"("gate": "softplus", "decay": "channel", "beta": "SIGMOID", "speculative": false)"},
      {"", R"("conv_width": null, "output_norm": null, "lower_bound": -5, "norm_eps": 1e-5)"},
      {R"("gate": "bounded")", R"("gate": "bounded", "lower_bound": -5.0)"},
      {R"("output_norm": "silu")", R"("output_norm": "silu", "norm_eps": 0.00001)"},
  };
  for (const auto& [one, other] : pairs) EXPECT_EQ(kda_with(one).canonical, kda_with(other).canonical) << other;
}

TEST(KdaSpec, WithoutAStateLayoutHasBothChoicesExplained) {
  EXPECT_THAT(
      error_message(ErrorKind::kBadInput, [] { parse_spec(R"({"op": "kda", "num_heads": 2, "head_dim": 64})"); }),
      AllOf(HasSubstr(R"("state_layout" is missing)"), HasSubstr(R"("vk" for states of [N, Hv, Dv, D])"),
            HasSubstr(R"("kv" for [N, Hv, D, Dv])")));
}

TEST(KdaSpec, NamesTheActualAndTheExpectedValue) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("num_v_heads": 3)", R"("num_v_heads" is 3, but must be a multiple of "num_heads", which is 2)"},
      {R"("v_head_dim": 96)", R"("v_head_dim" is 96, but must be a power of two from 32 to 256)"},
      {R"("conv_width": 5)", R"("conv_width" is 5, but must be an integer from 2 to 4)"},
      {R"("state_dtype": "fp16")", R"("state_dtype" is "fp16", but must be one of "fp32", "bf16")"},
      {R"("gate": "bounded", "lower_bound": 1)", R"("lower_bound" is 1, but a log decay must be 0 or less)"},
      {R"("lower_bound": -3)", R"("lower_bound" is -3, but has no effect without "gate": "bounded")"},
      {R"("checkpoint_tokens": 96)", R"("checkpoint_tokens" is 96, but must be a multiple of 64)"},
      {R"("checkpoint_tokens": 64, "speculative": true)", R"("checkpoint_tokens" does not go with "speculative")"},
      {R"("norm_eps": 0.5)", R"("norm_eps" is 0.5, but has no effect without "output_norm")"},
      {R"("output_norm": "silu", "norm_eps": -1)", R"("norm_eps" is -1, but cannot be negative)"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { kda_with(bad.first); }), HasSubstr(bad.second));
  }
}

constexpr std::string_view kWholeLayer = R"("v_head_dim": 32, "conv_width": 3, "output_norm": "silu")";

CallShape small_shape(const Spec& spec) {
  return dense_shape(spec, {{"T", 5}, {"B", 2}, {"N", 6}, {"S", 3}, {"C", 2}});
}

TEST(KdaCall, OnlyHasStateAndWriteIndicesMayBeLeftOut) {
  const Spec spec = kda_with(kWholeLayer);
  for (const TensorSignature& declared : spec.signature) {
    CallShape shape = small_shape(spec);
    layout_in(shape, spec, declared.name) = {};
    const auto check = [&] { check_shape({spec.signature, shape}); };
    if (declared.name == "has_state" || declared.name == "write_indices") {
      EXPECT_NO_THROW(check());
    } else {
      EXPECT_THAT(error_message(ErrorKind::kBadInput, check), HasSubstr(formatted("{}: is missing", declared.name)));
    }
  }
}

TEST(KdaCall, AStateInTheOtherLayoutIsRefusedWhereItsShapeShowsIt) {
  const Spec spec = kda_with(kWholeLayer);
  CallShape shape = small_shape(spec);
  layout_in(shape, spec, "state").sizes = {6, 2, 64, 32};
  EXPECT_EQ(error_message(ErrorKind::kBadInput, [&] { check_shape({spec.signature, shape}); }),
            "state: dimension 2 is 64, but the spec's v_head_dim is 32");
}

using Metadata = std::map<std::string_view, std::vector<std::int32_t>>;

// Empty if the values pass.
std::string verdict_on(const Spec& spec, Metadata values, std::int64_t tokens = 5) {
  values.insert({"cu_seqlens", {0, 2, 5}});
  std::vector<const std::byte*> data;
  for (const TensorSignature& declared : spec.signature) {
    data.push_back(reinterpret_cast<const std::byte*>(values[declared.name].data()));
  }
  CallShape shape = small_shape(spec);
  layout_in(shape, spec, "q").sizes[0] = tokens;
  for (const TensorSignature& declared : spec.signature) {
    if (declared.optional && values.at(declared.name).empty()) layout_in(shape, spec, declared.name) = {};
  }
  try {
    spec.check_metadata({{spec.signature, shape}, data});
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::kBadInput);
    return error.what();
  }
  return "";
}

// `changes` replaces some of a set of valid values.
std::string plain_verdict(Metadata changes) {
  changes.insert({"state_indices", {5, 0}});
  return verdict_on(kda_with(""), changes);
}

std::string draft_verdict(Metadata changes) {
  changes.insert({{"state_indices", {0, 1, 2, 3, 4, 5}}, {"num_accepted", {3, 1}}});
  return verdict_on(kda_with(R"("speculative": true)"), changes);
}

TEST(KdaMetadata, MayHavePaddingAndEmptySequences) {
  EXPECT_EQ(plain_verdict({}), "");
  EXPECT_EQ(plain_verdict({{"state_indices", {-1, -1}}}), "");
  EXPECT_EQ(plain_verdict({{"cu_seqlens", {1, 1, 4}}, {"state_indices", {3, 3}}}), "");
  EXPECT_EQ(draft_verdict({}), "");
  EXPECT_EQ(draft_verdict({{"state_indices", {-1, -1, 2, 3, -1, 3}}}), "");
  EXPECT_EQ(draft_verdict({{"cu_seqlens", {0, 0, 3}}, {"num_accepted", {0, 1}}}), "");
}

TEST(KdaMetadata, NamesAWrongOffset) {
  EXPECT_EQ(plain_verdict({{"cu_seqlens", {0, 3, 2}}}),
            "cu_seqlens[2] is 2, but the offset before it is 3; offsets cannot decrease");
  EXPECT_EQ(plain_verdict({{"cu_seqlens", {0, 3, 6}}}), "cu_seqlens[2] is 6, but q has 5 rows");
}

TEST(KdaMetadata, NamesASlotThatIsOutOfRangeOrUsedTwice) {
  EXPECT_EQ(plain_verdict({{"state_indices", {0, 6}}}), "state_indices[1] is 6, but state has 6 slots");
  EXPECT_EQ(plain_verdict({{"state_indices", {4, 4}}}), "state_indices[1] is 4, but sequence 0 uses that slot too");
  EXPECT_EQ(draft_verdict({{"state_indices", {0, 1, 2, 3, 4, 9}}}), "state_indices[1, 2] is 9, but state has 6 slots");
  // Sequence 0 only reads slot 2, but would race with its writer all the same.
  EXPECT_EQ(draft_verdict({{"state_indices", {0, 1, 2, 3, 2, 5}}}),
            "state_indices[1, 1] is 2, but sequence 0 uses that slot too");
}

TEST(KdaMetadata, LetsSequencesShareASlotThatNoneWrites) {
  const auto verdict = [](const std::vector<int>& read, const std::vector<int>& written) {
    return plain_verdict({{"state_indices", read}, {"write_indices", written}});
  };
  EXPECT_EQ(verdict({4, 4}, {0, -1}), "");
  EXPECT_EQ(verdict({4, -1}, {4, 9}), "");
  EXPECT_EQ(draft_verdict({{"state_indices", {0, 1, 2, 3, 4, 2}}, {"cu_seqlens", {0, 2, 4}}, {"num_accepted", {3, 3}}}),
            "");
  EXPECT_EQ(verdict({4, 4}, {4, 0}), "state_indices[1] is 4, but sequence 0 uses that slot too");
  EXPECT_EQ(verdict({4, 4}, {0, 4}), "write_indices[1] is 4, but sequence 0 uses that slot too");
  EXPECT_EQ(verdict({4, 5}, {0, 0}), "write_indices[1] is 0, but sequence 0 uses that slot too");
  EXPECT_EQ(verdict({4, 5}, {0, 6}), "write_indices[1] is 6, but state has 6 slots");
}

TEST(KdaMetadata, GivesEachCheckpointThatIsReachedASlotOfItsOwn) {
  const auto verdict = [](const std::vector<int>& checkpoints) {
    return verdict_on(kda_with(R"("checkpoint_tokens": 64)"),
                      {{"cu_seqlens", {0, 200, 327}},
                       {"state_indices", {0, 0}},
                       {"write_indices", {1, 2}},
                       {"checkpoint_indices", checkpoints}},
                      327);
  };
  EXPECT_EQ(verdict({3, 4, 5, 99}), "");
  EXPECT_EQ(verdict({-1, -1, -1, 0}), "");
  EXPECT_EQ(verdict({3, 6, 5, -1}), "checkpoint_indices[0, 1] is 6, but state has 6 slots");
  EXPECT_EQ(verdict({3, 0, 5, -1}), "checkpoint_indices[0, 1] is 0, but the sequence starts from that slot");
  EXPECT_EQ(verdict({1, 4, 5, -1}), "checkpoint_indices[0, 0] is 1, but the sequence writes that slot twice");
  EXPECT_EQ(verdict({3, 4, 4, -1}), "checkpoint_indices[1, 0] is 4, but sequence 0 uses that slot too");
}

TEST(KdaMetadata, NamesAWrongDraft) {
  for (const int accepted : {-1, 0, 4}) {
    EXPECT_EQ(draft_verdict({{"num_accepted", {1, accepted}}}),
              formatted("num_accepted[1] is {}, but must be from 1 to 3, the width of state_indices", accepted));
  }
  EXPECT_EQ(draft_verdict({{"cu_seqlens", {0, 1, 5}}}),
            "cu_seqlens gives sequence 1 4 tokens, but a row of state_indices has 3 slots");
}

}  // namespace
}  // namespace kernelgen
