// The indexer: its scores against the reference, and its selection against a sort.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "tests/kernels/batch_routes.h"
#include "tests/kernels/garbage.h"
#include "tests/kernels/placements.h"
#include "tests/kernels/rows.h"
#include "tests/support/helpers.h"
#include "tools/reference/call_tensors.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::StagedCall;
using harness::TensorSet;
using std::int64_t;
using testing::ElementsAre;

constexpr std::string_view kGlm = R"({"op": "dsa_index", "num_heads": 32, "topk": 2048, "page_size": 64})";
constexpr std::string_view kDeepSeek = R"({"op": "dsa_index", "num_heads": 64, "topk": 2048, "page_size": 64})";
constexpr std::string_view kMixed = "q=30,kv=37+q=0,kv=50+q=3,kv=700+kv=21+kv=20+q=2,kv=300+q=4,kv=2,pad=2";

TEST(DsaIndex, AgreesWithTheReference) {
  for (const auto& [json, target] :
       {std::pair{kSmallIndexer, "sm_90a"},
        {kSmallIndexer, "sm_80"},
        {kSmallIndexer, "sm_120"},
        {R"({"op": "dsa_index", "num_heads": 70, "topk": 1, "page_size": 16, "hadamard": false})", "sm_89"}}) {
    const Rig rig(json, {.target = target});
    EXPECT_THAT(rig.check(kMixed).kernels, ElementsAre("dsa_score", "dsa_select"));
    EXPECT_THAT(rig.check("q=0,kv=90").kernels, testing::IsEmpty());
  }
  // Tiles of 1, 2, 3 and 8 tokens each have a layout of their own on Hopper.
  Rig(kDeepSeek).check("q=5,kv=2050+kv=2300+q=11,kv=2060");
}

TEST(DsaIndex, FoldsAnOddNumberOfTilesThatSeeUnequallyManyKeys) {
  Rig(kSmallIndexer, {.target = "sm_80", .sm_count = 7}).check("q=66,kv=290");
}

TEST(DsaIndex, TakesAnyStridesAndFarPages) {
  const Rig rig(kSmallIndexer);
  check_reversed(rig, kMixed);
  check_with_far_pages(rig, kMixed, 5 * 132, 5);
}

// On one SM, a block also takes all the slices of its row.
TEST(DsaIndex, GoesInPiecesWithinItsWorkspace) {
  const Rig rig(kSmallIndexer, {.sm_count = 1});
  const TensorSet inputs = rig.random_inputs("q=25,kv=60+kv=17000+q=9,kv=500");
  TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
  StagedCall staged = rig.stage(tensors);
  staged.run();
  rig.expect_right(inputs, tensors);
  EXPECT_EQ(staged.report().launches.size(), 6);

  kernelgen_call call = staged.call();
  const std::uint64_t needed = call.workspace_bytes--;
  EXPECT_LE(needed, 1 << 20);
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { rig.op().launch(call); }),
              testing::HasSubstr(std::to_string(needed)));
}

TEST(DsaIndex, AGraphScoresOnlyTheRowsThatOutgrowTopk) {
  const Rig rig(kSmallIndexer);
  TensorSet inputs = rig.random_inputs("kv=33000+kv=300");
  TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
  StagedCall staged = rig.stage(tensors, {1, 1});
  const CapturedGraph graph(staged.stream(), [&] { staged.launch(); });
  for (const HostTensor& lengths : {int32s({20, 1}), int32s({33000, 300}), int32s({32900, 21}), int32s({0, 20})}) {
    inputs.at("seq_lens") = lengths;
    upload(staged, "seq_lens", lengths);
    sim::take_counters();
    graph.replay();
    staged.finish();
    rig.expect_right(inputs, tensors);
    if (testing_on_gpu()) continue;
    EXPECT_EQ(sim::take_counters().mma_flops > 0, lengths.get(0) > 20);
  }
}

TEST(DsaIndex, GarbageInTheMetadataNeverStrays) {
  const Rig rig(kSmallIndexer, {.sm_count = 4});
  constexpr std::string_view kFew = "q=3,kv=170+q=0,kv=5+q=2,kv=21,pad=1";
  run_with_garbage(rig, "seq_lens", kNoRaces, kFew, 12);
  run_with_garbage(rig, "block_table", kNoRaces, kFew, 12);
  run_with_garbage(rig, "cu_seqlens_q", "workspace", kFew, 12);
}

class DsaIndexSpills : public testing::TestWithParam<const char*> {};

TEST_P(DsaIndexSpills, NoneAt64Heads) { expect_no_spills(kDeepSeek, GetParam()); }

INSTANTIATE_TEST_SUITE_P(Targets, DsaIndexSpills, testing::Values("sm_80", "sm_86", "sm_90a", "sm_120"),
                         [](const auto& target) { return target.param; });

TEST(DsaIndex, OneLongRowIsSpreadOverTheGpuAndReadOnce) {
  if (testing_on_gpu()) GTEST_SKIP() << "only the simulator counts work";
  const sim::Counters work = Rig(kGlm, {.sm_count = 8}).check("kv=16k").counters.value();
  EXPECT_GE(work.mma_blocks, 8);
  EXPECT_LE(work.global_read_bytes, 1.25 * 16384 * 132);
}

// One token whose scores are exactly these: each key is its scale times a unit vector, and two heads of opposite signs
// undo the ReLU.
class TopK : public testing::Test {
 protected:
  static constexpr int64_t kPageSize = 64;
  static constexpr int64_t kThreeLevels = 140'000;  // nine slices, of which the last is an only child

  explicit TopK(int64_t topk = 2048) : topk_(topk) {}

  std::vector<double> selected(const std::vector<float>& scores) const {
    const int64_t pages = (std::ssize(scores) + kPageSize - 1) / kPageSize;
    std::vector<double> table(pages);
    std::iota(table.begin(), table.end(), 0);
    TensorSet inputs = {{"q", HostTensor(DType::kBf16, {1, 2, 128})},
                        {"weights", HostTensor(DType::kFp32, {1, 2}, {1, -1})},
                        {"cu_seqlens_q", int32s({0, 1})},
                        {"seq_lens", int32s({static_cast<double>(scores.size())})},
                        {"block_table", HostTensor(DType::kInt32, {1, pages}, table)}};
    inputs.at("q").set(0, 1);
    inputs.at("q").set(128, -1);
    inputs.emplace("index_cache", cache_of(scores, pages));
    const auto result = rig_.run(inputs);
    if (result.counters && std::ssize(scores) >= kThreeLevels) {
      // All that the call reads beside the keys counts against the selection.
      EXPECT_LE(result.counters->global_read_bytes, (132 + 2.2 * sizeof(float)) * scores.size());
    }
    return result.tensors.at("indices").values();
  }

  void expect_exact(const std::vector<float>& scores) const {
    std::vector<int> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::nth_element(order, order.begin() + topk_, {}, [&](int position) {
      const bool is_nan = std::isnan(scores[position]);
      return std::tuple(is_nan, is_nan ? 0 : -scores[position], position);
    });
    order.resize(topk_);
    std::ranges::sort(order);
    EXPECT_EQ(selected(scores), std::vector<double>(order.begin(), order.end()));
  }

  std::vector<float> random_bits(int64_t count, int64_t least, int64_t most) {
    std::vector<float> scores(count);
    for (float& score : scores) score = std::bit_cast<float>(static_cast<std::uint32_t>(random.integer(least, most)));
    return scores;
  }

  harness::Random random{11};

 private:
  static HostTensor cache_of(const std::vector<float>& scores, int64_t pages) {
    constexpr std::byte kCodeOfOne{0x38};
    HostTensor cache(DType::kUint8, {pages, kPageSize * 132});
    for (int64_t position = 0; position < std::ssize(scores); ++position) {
      std::byte* page = cache.data() + position / kPageSize * cache.stride(0);
      page[position % kPageSize * 128] = kCodeOfOne;
      std::memcpy(page + kPageSize * 128 + position % kPageSize * sizeof(float), &scores[position], sizeof(float));
    }
    return cache;
  }

  int64_t topk_;
  Rig rig_{formatted(R"({{"op": "dsa_index", "num_heads": 2, "topk": {}, "page_size": 64, "hadamard": false}})", topk_),
           {.target = "sm_120", .sm_count = 8}};
};

TEST_F(TopK, IsExactAtAMillionRandomScoresAndReadsThemAtMostTwice) {
  std::vector<double> scores((1 << 20) + 5);
  random.fill(scores);
  expect_exact({scores.begin(), scores.end()});
}

TEST_F(TopK, IsExactWhenScoresDifferInTheirLowBits) { expect_exact(random_bits(kThreeLevels, 0x3F800000, 0x3F8000FF)); }

TEST_F(TopK, IsExactWhenScoresSpanAllExponents) { expect_exact(random_bits(20'000, 0x0080'0000, 0x7E00'0000)); }

TEST_F(TopK, IsExactWhenAllScoresAreEqual) { expect_exact(std::vector<float>(kThreeLevels, -2.5F)); }

TEST_F(TopK, IsExactWhenTheBestAreCrowdedIntoOneSlice) {
  std::vector<float> scores(50'001);
  std::iota(scores.begin(), scores.end(), -49'000.0F);
  expect_exact(scores);
  std::ranges::reverse(scores);
  expect_exact(scores);
}

TEST_F(TopK, RanksNanLastAndTheTwoZerosAlike) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  for (const std::vector<float>& values : {std::vector{kNan},
                                           {kNan, -kNan, kNan, -kInfinity},
                                           {0.0F, -0.0F, -1.0F},
                                           {kInfinity, kNan, -kInfinity, 1e-30F, -1e30F}}) {
    for (const int count : {2049, 4100}) {
      std::vector<float> scores(count);
      for (float& score : scores) score = values[random.integer(0, std::ssize(values) - 1)];
      expect_exact(scores);
    }
  }
  expect_exact(std::vector(33'000, kNan));
}

class LargeTopK : public TopK {
 protected:
  LargeTopK() : TopK(5001) {}
};

TEST_F(LargeTopK, IsExactWithAndWithoutTies) {
  expect_exact(random_bits(20'003, 0x3F000000, 0x40000000));
  expect_exact(random_bits(20'003, 0x3F800000, 0x3F800007));
}

}  // namespace
}  // namespace kernelgen
