#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "tests/support/helpers.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/evaluate.h"
#include "tools/reference/operators.h"

namespace kernelgen::harness {
namespace {

using testing::DoubleEq;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::IsNan;
using testing::Pointwise;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Spec attention(std::string_view fields) {
  return parse_spec(formatted(R"({{"op": "attention", "head_dim": 8, {}}})", fields));
}

// Head vectors that are zero but for their first channel.
HostTensor first_channels(Sizes sizes, const std::vector<double>& values) {
  sizes.push_back(8);
  HostTensor tensor(DType::kBf16, sizes);
  for (std::int64_t vector = 0; vector < std::ssize(values); ++vector) tensor.set(8 * vector, values[vector]);
  return tensor;
}

std::vector<double> first_channels_of(const ExpectedTensor& tensor) {
  std::vector<double> values;
  for (std::size_t index = 0; index < tensor.values.size(); index += 8) values.push_back(tensor.values[index]);
  return values;
}

HostTensor integers(const std::vector<double>& values) { return {DType::kInt32, {std::ssize(values)}, values}; }

// Three queries of 2, on the keys 0 and 1 with the values 4 and 8. At scale 0.5 the logits are 0 and 1.
TensorSet three_queries_on_two_keys() {
  return {{"q", first_channels({3, 1}, {2, 2, 2})},
          {"k", first_channels({2, 1}, {0, 1})},
          {"v", first_channels({2, 1}, {4, 8})},
          {"cu_seqlens_q", integers({0, 3})},
          {"cu_seqlens_k", integers({0, 2})}};
}
constexpr double kBothKeysOut = 6.92423431452002;   // (4 + 8e) / (1 + e)
constexpr double kBothKeysLse = 1.313261687518223;  // log(1 + e)

TEST(AttentionReference, CausalQueriesAreTheLastTokens) {
  const auto outputs = reference(attention(R"("num_heads": 1, "scale": 0.5)"), three_queries_on_two_keys());
  EXPECT_THAT(first_channels_of(outputs[0]), ElementsAre(0, 4, DoubleNear(kBothKeysOut, 1e-14)));
  EXPECT_THAT(outputs[1].values, ElementsAre(-kInfinity, 0, DoubleNear(kBothKeysLse, 1e-14)));
}

TEST(AttentionReference, WithoutAMaskEveryQuerySeesEveryKey) {
  const auto outputs =
      reference(attention(R"("num_heads": 1, "scale": 0.5, "causal": false)"), three_queries_on_two_keys());
  EXPECT_THAT(first_channels_of(outputs[0]), Each(DoubleNear(kBothKeysOut, 1e-14)));
  EXPECT_THAT(outputs[1].values, Each(DoubleNear(kBothKeysLse, 1e-14)));
}

TEST(AttentionReference, FollowsPagesAndGroupsHeads) {
  // Keys and queries of zero weigh the three tokens equally. They lie in page 1, then half of page 0.
  const TensorSet inputs = {{"q", first_channels({2, 4}, {})},
                            {"k_cache", first_channels({2, 2, 2}, {0, 0, NAN, NAN})},
                            {"v_cache", first_channels({2, 2, 2}, {6, 60, NAN, NAN, 1, 10, 2, 20})},
                            {"block_table", HostTensor(DType::kInt32, {1, 3}, {1, 0, -1})},
                            {"seq_lens", integers({3})},
                            {"cu_seqlens_q", integers({0, 2})}};
  const auto outputs = reference(attention(R"("num_heads": 4, "num_kv_heads": 2, "page_size": 2)"), inputs);
  EXPECT_THAT(first_channels_of(outputs[0]), Pointwise(DoubleEq(), {1.5, 1.5, 15.0, 15.0, 3.0, 3.0, 30.0, 30.0}));
  EXPECT_DOUBLE_EQ(outputs[1].values.back(), std::log(3));
}

TEST(AttentionReference, CountsVisiblePairsAndBytesMovedOnce) {
  const Workload workload = parse_workload("q=3,kv=5+q=0,kv=100+q=2,kv=1");
  const UsefulWork causal = useful_work(attention(R"("num_heads": 2, "num_kv_heads": 1)"), workload);
  EXPECT_EQ(causal.flops, (3 + 4 + 5 + 0 + 1) * 2 * 4 * 8);
  EXPECT_EQ(causal.bytes, 5 * 2 * (16 + 16 + 4) + 6 * (16 + 16));
  EXPECT_EQ(useful_work(attention(R"("num_heads": 1, "causal": false)"), workload).flops, (15 + 2) * 4 * 8);
}

// With the fields, the third query gives these logits to the values 4 and 8, and `sink` to a value of 0.
struct LogitCase {
  std::string_view fields;
  double first;
  double second;
  double sink = -kInfinity;
};

TEST(AttentionReference, AppliesSoftcapAlibiAndScoreInTurn) {
  const double capped = 0.48201379003790845;  // 0.5 * tanh(1 / 0.5)
  const LogitCase cases[] = {
      {R"("softcap": 0.5)", 0, capped},
      {R"("alibi": true)", -0.25, 1},
      {R"("sinks": true)", 0, 1, 2},
      {R"("softcap": 0.5, "alibi": true, "sinks": true, "score": "score * 2 + q_len")", 2.5, 2 * capped + 3, 2},
      {R"("score": "kv_pos == 1 ? -1.0 / 0 : score")", 0, -kInfinity},
      {R"("inputs": {"bias": "fp32"}, "score": "bias[kv_pos] + kv_len")", 9, 2},
      {R"("mask": "kv_pos == q_pos")", -kInfinity, 1},
  };
  TensorSet inputs = three_queries_on_two_keys();
  inputs.insert({{"alibi_slopes", {DType::kFp32, {1}, {0.25}}},
                 {"sinks", {DType::kFp32, {1}, {2}}},
                 {"bias", {DType::kFp32, {1}, {7}}}});
  for (const auto& [fields, first, second, sink] : cases) {
    const auto outputs = reference(attention(formatted(R"("num_heads": 1, "scale": 0.5, {})", fields)), inputs);
    const double total = std::exp(first) + std::exp(second) + std::exp(sink);
    EXPECT_NEAR(first_channels_of(outputs[0])[2], (4 * std::exp(first) + 8 * std::exp(second)) / total, 1e-6) << fields;
    EXPECT_NEAR(outputs[1].values[2], std::log(total), 1e-6) << fields;
    // The first query sees no key.
    EXPECT_EQ(first_channels_of(outputs[0])[0], 0) << fields;
    EXPECT_EQ(outputs[1].values[0], sink) << fields;
  }
}

TEST(AttentionReference, FollowsACsrTableAndHidesOnlyNewTokensByTheTree) {
  // One old token, of value 1, then new ones of 2 and 6. The rows see the second new one, and neither.
  const TensorSet inputs = {{"q", first_channels({2, 1}, {})},
                            {"k_cache", first_channels({2, 2, 1}, {})},
                            {"v_cache", first_channels({2, 2, 1}, {6, NAN, 1, 2})},
                            {"kv_indptr", integers({1, 3})},
                            {"kv_indices", integers({-1, 1, 0})},
                            {"kv_last_page_len", integers({1})},
                            {"tree_mask", HostTensor(DType::kInt64, {2}, {2, -4})},
                            {"cu_seqlens_q", integers({0, 2})}};
  const Spec spec =
      attention(R"("num_heads": 1, "page_size": 2, "page_table": "csr", "tree_mask": true, "causal": false)");
  EXPECT_THAT(first_channels_of(reference(spec, inputs)[0]), ElementsAre(3.5, 1));
}

TEST(AttentionReference, PlacesATreesTokensAtTheirDepthsForTheWindowAndAlibi) {
  // Two old tokens, then a root, its two children, and a child of the first.
  TensorSet inputs = {{"q", first_channels({4, 1}, {})},
                      {"k", first_channels({6, 1}, {})},
                      {"v", first_channels({6, 1}, {1, 2, 4, 8, 16, 32})},
                      {"tree_mask", HostTensor(DType::kInt64, {4}, {0b0001, 0b0011, 0b0101, 0b1011})},
                      {"cu_seqlens_q", integers({0, 4})},
                      {"cu_seqlens_k", integers({0, 6})}};
  const auto outputs = [&](std::string_view more) {
    const Spec spec = attention(formatted(R"("num_heads": 1, "tree_mask": true, "sliding_window": 3{})", more));
    return first_channels_of(reference(spec, inputs)[0]);
  };
  const auto near = [](const std::vector<double>& values) {
    return testing::Pointwise(testing::DoubleNear(1e-6), values);
  };
  EXPECT_THAT(outputs(""), near({7 / 3.0, 14 / 3.0, 22 / 3.0, 44 / 3.0}));
  // Each step halves a weight.
  inputs.emplace("alibi_slopes", HostTensor(DType::kFp32, {1}, {std::numbers::ln2}));
  EXPECT_THAT(outputs(R"(, "alibi": true)"), near({21 / 7.0, 42 / 7.0, 74 / 7.0, 148 / 7.0}));
}

TEST(AttentionReference, CountsThePairsOfAMaskAndEstimatesThemInLargeCalls) {
  const auto work = [](std::string_view mask, std::string_view workload) {
    return useful_work(attention(formatted(R"("num_heads": 2, "mask": "{}")", mask)), parse_workload(workload));
  };
  EXPECT_EQ(work("kv_pos >= q_pos - head", "q=3,kv=9").flops, 3 * (1 + 2) * 4 * 8);
  EXPECT_EQ(work("kv_pos >= q_pos - head", "q=3,kv=9").bytes, 3 * 2 * (16 + 16 + 4) + 4 * 2 * (16 + 16));
  const double in_chunks = 64 * (1024 * 1025 / 2.0) * 2 * 4 * 8;
  EXPECT_NEAR(work("q_pos / 1024 == kv_pos / 1024", "q=64k").flops / in_chunks, 1, 0.1);
}

TEST(Evaluator, DefinesEveryOperationForEveryValue) {
  const std::pair<const char*, float> cases[] = {
      {"-7 / 2 * 10 + -7 % 2", -31},
      {"q_pos / 0 + q_pos % 0 + q_pos % -1", 0},
      {"q_pos / -1", -0x1p31F},
      {"abs(q_pos)", -0x1p31F},
      {"q_pos - 1 > 0", 1},
      {"kv_pos * kv_pos", 0},
      {"1 / min(0.0, -score)", -INFINITY},
      {"1 / max(-score, 0.0)", INFINITY},
      {"min(score / 0, 2) + max(3, score / 0)", 5},
      {"(score / 0 != 1) + 2 * (score / 0 >= 1) + 4 * (score / 0 < 1)", 1},
      {"sqrt(kv_pos) + exp(score) + log(1) + tanh(score)", 257},
      {"kv_pos && !score ? 16777216.0 + 1 - 16777216.0 : 5", 0},
  };
  for (const auto& [text, value] : cases) {
    const Spec spec = attention(formatted(R"json("num_heads": 1, "score": "1.0 * ({})")json", text));
    const Evaluator evaluator(std::get<AttentionSpec>(spec.op).score.value(), {});
    EXPECT_EQ(evaluator.value({.q_pos = std::numeric_limits<int>::min(), .kv_pos = 1 << 16}), value) << text;
  }
}

TEST(MergeReference, WeighsPartsByTheirLsesAndSkipsEmptyOnes) {
  const TensorSet inputs = {
      {"parts", first_channels({2, 3, 1}, {4, NAN, NAN, 8, 5, NAN})},
      {"part_lses", HostTensor(DType::kFp32, {2, 3, 1}, {0, kInfinity, -kInfinity, 1, -700, kInfinity})}};
  const auto outputs = reference(parse_spec(R"({"op": "merge_attention", "num_heads": 1, "head_dim": 8})"), inputs);
  EXPECT_THAT(first_channels_of(outputs[0]), ElementsAre(DoubleNear(kBothKeysOut, 1e-14), 5, 0));
  EXPECT_THAT(outputs[1].values, ElementsAre(DoubleNear(kBothKeysLse, 1e-14), -700, -kInfinity));
}

TEST(Workload, ReadsGroupsWithTheirDefaults) {
  const Workload workload = parse_workload("q=5+batch=2,kv=2k,pad=1+kv=9,q=3+pad=2");
  EXPECT_THAT(workload.sequences, ElementsAre(Sequence{5, 5}, Sequence{1, 2048}, Sequence{1, 2048}, Sequence{3, 9}));
  EXPECT_EQ(workload.padding_rows, 3);
}

TEST(Workload, RefusesWhatItCannotRead) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "must be KEY=NUMBER"},
      {"tokens=4", R"("tokens=4" must be KEY=NUMBER)"},
      {"q=-1", R"(q is "-1")"},
      {"kv=4x", R"(kv is "4x")"},
      {"q=k", R"(q is "k")"},
      {"q=4000000k", "must be an integer from 0 to"},
      {"q=1,q=2", "q is given twice"},
      {"batch=100000k", "more than 16777216 sequences"},
      {"batch=4k,kv=1024k", "a call holds at most"},
  };
  for (const auto& wrong : cases) {
    EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { parse_workload(wrong.first); }), HasSubstr(wrong.second));
  }
}

std::int64_t count_nans(const HostTensor& tensor) {
  return std::ranges::count_if(tensor.values(), [](double value) { return std::isnan(value); });
}

TEST(RandomInputs, PoisonAllThatMustNotBeRead) {
  const Spec spec = attention(R"("num_heads": 1, "page_size": 4)");
  const TensorSet inputs = random_inputs(spec, parse_workload("q=2,kv=30+kv=5+pad=3"), 1);
  check_inputs(spec, inputs);
  EXPECT_EQ(count_nans(inputs.at("q")), 3 * 8);
  EXPECT_EQ(count_nans(inputs.at("v_cache")), inputs.at("v_cache").element_count() - 35 * 8);
  const std::vector<double> table = inputs.at("block_table").values();
  EXPECT_EQ(std::ranges::count(table, -1), 8 - 2);
  EXPECT_FALSE(std::is_sorted(table.begin(), table.begin() + 8));
  EXPECT_THAT(reference(spec, inputs)[0].values, Each(testing::Not(IsNan())));
}

TEST(RandomInputs, AreValidForATreeOverACsrTable) {
  const Spec spec = attention(R"("num_heads": 1, "page_size": 4, "page_table": "csr", "tree_mask": true)");
  const DefaultShapes shapes = default_shapes(spec);
  for (const std::string_view shape : {shapes.run, shapes.simulated_bench[0], shapes.timed_bench[0]}) {
    EXPECT_NO_THROW(check_inputs(spec, random_inputs(spec, parse_workload(shape), 1))) << shape;
  }
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { random_inputs(spec, parse_workload("q=65"), 1); }),
              HasSubstr("q is 65, but a tree_mask covers 64 new tokens at most"));
}

TEST(RandomInputs, FollowTheSeedAndHaveUnitVariance) {
  const auto keys = [](int seed) {
    return random_inputs(attention(R"("num_heads": 1)"), parse_workload("kv=2k"), seed).at("k").values();
  };
  EXPECT_EQ(keys(1), keys(1));
  EXPECT_NE(keys(1), keys(2));
  double sum = 0;
  double squares = 0;
  for (const double value : keys(1)) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / (2048 * 8), 0, 0.03);
  EXPECT_NEAR(squares / (2048 * 8), 1, 0.04);
}

TEST(CallTensors, OutputsTakeTheirSizesFromTheInputs) {
  const Spec spec = attention(R"("num_heads": 2, "v_head_dim": 16)");
  const TensorSet outputs =
      written_tensors(spec, with_outputs(spec, random_inputs(spec, parse_workload("q=3,pad=1"), 0)));
  ASSERT_EQ(outputs.size(), 2);
  EXPECT_THAT(outputs.at("out").sizes(), ElementsAre(4, 2, 16));
  EXPECT_THAT(outputs.at("lse").sizes(), ElementsAre(4, 2));
  EXPECT_THAT(outputs.at("out").values(), Each(IsNan()));
}

// The reference's own answer, rounded as a perfect kernel would, for tests to spoil. Row 0 sees no key, and row 201 is
// padding.
class Compare : public testing::Test {
 protected:
  Compare() {
    for (const ExpectedTensor& tensor : expected) outputs.at(tensor.name).write(0, tensor.values);
  }
  std::vector<std::string> faults() const { return compare(expected, outputs).faults(); }
  void scale(std::int64_t first, std::int64_t end, double factor) {
    for (std::int64_t index = first; index < end; ++index) out.set(index, out.get(index) * factor);
  }

  Spec spec = attention(R"("num_heads": 2)");
  TensorSet outputs = with_outputs(spec, random_inputs(spec, parse_workload("q=201,kv=200,pad=1"), 0));
  std::vector<ExpectedTensor> expected = reference(spec, outputs);
  HostTensor& out = outputs.at("out");
  HostTensor& lse = outputs.at("lse");
};

TEST_F(Compare, RoundingAlonePasses) {
  EXPECT_THAT(faults(), IsEmpty());
  EXPECT_NEAR(compare(expected, outputs).tensors[0].error, 1.6e-3, 4e-4);
}

TEST_F(Compare, FindsASmallErrorEverywhere) {
  scale(0, out.element_count(), 1.01);
  EXPECT_THAT(faults(), ElementsAre(HasSubstr("out: the relative RMS error is")));
}

TEST_F(Compare, FindsOneBadRowThatTheAverageHides) {
  scale(150 * 16 + 8, 151 * 16, 1.04);
  EXPECT_THAT(faults(), ElementsAre(HasSubstr("out[150, 1]: this row's relative error")));
}

TEST_F(Compare, FindsAnElementThatWasNotWritten) {
  out.set(7 * 16 + 3, NAN);
  EXPECT_THAT(faults(), ElementsAre(HasSubstr("out[7, 0, 3] is nan, but must be")));
}

TEST_F(Compare, FindsAWrittenPaddingRow) {
  lse.set(201 * 2 + 1, 0);
  EXPECT_THAT(faults(), ElementsAre(HasSubstr("lse[201, 1] is 0, but is in a padding row")));
}

TEST_F(Compare, FindsAWrongLogSumExp) {
  lse.set(20, lse.get(20) + 0.02);
  EXPECT_THAT(faults(), ElementsAre(HasSubstr("lse[10, 0] is")));
}

TEST_F(Compare, FindsAStandInForMinusInfinity) {
  lse.set(0, -5e4);
  lse.set(1, kInfinity);
  EXPECT_THAT(faults(), ElementsAre("lse[0, 0] is -50000, but must be -inf"));
  lse.set(0, -kInfinity);
  EXPECT_THAT(faults(), ElementsAre("lse[0, 1] is inf, but must be -inf"));
}

TEST_F(Compare, FindsAMissingOutput) {
  outputs.erase("lse");
  EXPECT_THAT(faults(), ElementsAre("lse is missing, but must be [202, 2]"));
}

}  // namespace
}  // namespace kernelgen::harness
