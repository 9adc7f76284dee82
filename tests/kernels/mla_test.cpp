// MLA, dense and sparse, in both cache formats.

#include "tests/kernels/batch_routes.h"
#include "tests/kernels/garbage.h"
#include "tests/kernels/placements.h"
#include "tests/kernels/rows.h"
#include "tests/support/helpers.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/formats.h"
#include "tools/reference/operators.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::StagedCall;
using harness::TensorSet;
using testing::ElementsAre;

constexpr std::string_view kFp8 = R"(, "kv_dtype": "fp8_block")";
constexpr std::string_view kSparseFp8 = R"(, "kv_dtype": "fp8_block", "topk": 2048)";

constexpr std::string_view kMixed = "q=21,kv=70+q=0,kv=5+q=3,kv=131+kv=1+q=4,kv=2+kv=0,pad=2";
constexpr std::string_view kDecodes = "kv=700+kv=33+kv=64+kv=0";

TEST(Mla, EveryRouteIsRightInBothFormats) {
  for (const std::string_view format : {std::string_view(), kFp8}) {
    const Rig rig(mla_shard(format), {.sm_count = 4});
    const Outcome mixed = rig.check(kMixed, {.max_q_len = 21});
    const Outcome drafts = rig.check("q=4,kv=300+q=2,kv=40");
    const Outcome decodes = rig.check(kDecodes);
    EXPECT_THAT(decodes.kernels, ElementsAre("mla_decode", "mla_combine"));
    EXPECT_THAT(drafts.kernels, ElementsAre("mla_extend", "mla_combine"));
    if (!testing_on_gpu()) {
      EXPECT_THAT(mixed.kernels, ElementsAre("mla_prefill", "mla_extend", "mla_combine"));
    }
    EXPECT_THAT(rig.check("q=0,kv=9").kernels, testing::IsEmpty());
  }
}

TEST(Mla, TakesAnyHeadCountAndLatentSize) {
  for (const auto& [json, target] : {
           std::pair{small_mla(), "sm_90a"},
           {small_sparse_mla(), "sm_90a"},
           {R"({"op": "mla", "num_heads": 1, "scale": -0.2, "page_size": 1, "kv_lora_rank": 16, "rope_dim": 0})",
            "sm_80"},
           {R"({"op": "mla", "num_heads": 37, "scale": 0.1, "page_size": 5, "kv_lora_rank": 80, "topk": 9})", "sm_86"},
           {mla_shard(R"(, "rope_dim": 128, "kv_dtype": "fp8_block", "topk": 33)", 3), "sm_120"},
       }) {
    const Rig rig(json, {.target = target, .sm_count = 4});
    rig.check(kMixed);
    rig.check(kDecodes);
  }
}

// On sm_90a these have wgmma in every kernel.
TEST(Mla, ManyHeadsAreRightOnEveryRoute) {
  for (const std::string& json : {
           mla_shard("", 128),
           mla_shard(kSparseFp8, 128),
           mla_shard(R"(, "dtype": "fp16", "kv_dtype": "fp8_block", "rope_dim": 48, "topk": 200)", 33),
           mla_shard(R"(, "kv_lora_rank": 384, "rope_dim": 0, "topk": 130)", 70),
       }) {
    const Rig rig(json, {.sm_count = 3});
    rig.check("q=9,kv=70+q=0,kv=5+q=2,kv=131+q=2,kv=1,pad=1", {.max_q_len = 9, .max_kv_len = 1});
    check_reversed(rig, kDecodes);
    for (const char* name : {"seq_lens", "block_table"}) run_with_garbage(rig, name, kNoRaces, "kv=200+q=2,kv=9", 2);
  }
}

// TMA takes eight tokens at a time from these pages, unless their strides are negative.
TEST(Mla, HoppersPrefillTakesPagesSmallerThanATile) {
  const Rig rig(R"({"op": "mla", "num_heads": 5, "scale": 0.1, "page_size": 24, "kv_lora_rank": 256, "rope_dim": 16})",
                {.sm_count = 2});
  const Outcome outcome = rig.check("q=70,kv=270");
  if (!testing_on_gpu()) {
    EXPECT_THAT(outcome.kernels, ElementsAre("mla_prefill"));
  }
  check_reversed(rig, "q=70,kv=270");
}

TEST(Mla, TakesAnyStridesAndFarPages) {
  for (const std::string& json : {small_mla(), small_sparse_mla()}) {
    const Rig rig(json, {.sm_count = 4});
    for (const std::string_view workload : {kMixed, kDecodes}) {
      check_reversed(rig, workload);
      check_with_far_pages(rig, workload, 12 * 164, 12);
    }
  }
}

// In the cache, both as an fp8 value times its scale and as bf16, 65,504 is 65,536.
TEST(Mla, TheLargestFp16ValuesSurviveTheFp8Cache) {
  const Rig rig(small_mla());
  TensorSet inputs = rig.random_inputs("kv=1");
  std::vector<double> key(144, 1000);
  key[5] = key[130] = 65504;
  key[6] = key[131] = -65504;
  const std::int64_t slot = inputs.at("block_table").get_integer(0) * 12;
  harness::write_latent(std::get<MlaSpec>(rig.spec().op), inputs.at("kv_cache"), slot, key);
  const HostTensor out = rig.run(inputs).tensors.at("out");
  EXPECT_EQ(out.get(4), 1024);
  EXPECT_EQ(out.get(5), 65504);
  EXPECT_EQ(out.get(6), -65504);
}

TEST(Mla, AGraphCapturedAtLengthOneReplaysAtAnyLength) {
  const Rig rig(small_mla());
  TensorSet inputs = rig.random_inputs("kv=9000+kv=300");
  TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
  StagedCall staged = rig.stage(tensors, {1, 1});
  const CapturedGraph graph(staged.stream(), [&] { staged.launch(); });
  for (const HostTensor& lengths : {int32s({1, 1}), int32s({9000, 300}), int32s({129, 0})}) {
    inputs.at("seq_lens") = lengths;
    upload(staged, "seq_lens", lengths);
    graph.replay();
    staged.finish();
    rig.expect_right(inputs, tensors);
  }
}

TEST(Mla, GarbageInTheMetadataNeverStrays) {
  for (const std::string& json : {small_mla(), small_sparse_mla()}) {
    const Rig rig(json, {.sm_count = 4});
    run_with_garbage(rig, "seq_lens", kNoRaces, kMixed, 5);
    run_with_garbage(rig, "block_table", kNoRaces, kMixed, 5);
    run_with_garbage(rig, "cu_seqlens_q", "out|lse", kMixed, 5);
  }
}

TEST(SparseMla, EqualsDenseWhenEveryPositionIsListed) {
  const Rig dense(mla_shard(kFp8));
  const Rig sparse(mla_shard(kSparseFp8));
  const Rig indexer(R"({"op": "dsa_index", "num_heads": 32, "topk": 2048, "page_size": 64})");
  constexpr std::string_view kShort = "q=2,kv=2048+q=3,kv=40";
  TensorSet inputs = dense.random_inputs(kShort);
  const auto expected = harness::reference(dense.spec(), inputs);
  expect_agreement(expected, dense.run(inputs).tensors);
  inputs.emplace("indices", indexer.check(kShort).tensors.at("indices"));
  expect_agreement(expected, sparse.run(inputs).tensors);
}

TEST(SparseMla, ARowMayListNothingOrRepeatsOrLaterPositions) {
  const Rig rig(small_sparse_mla());
  TensorSet inputs = Rig(small_mla()).random_inputs("q=4,kv=50");
  HostTensor& indices = inputs.emplace("indices", HostTensor(DType::kInt32, {4, 70})).first->second;
  indices.poison();
  indices.set(0 * 70 + 69, 49);
  for (int entry = 0; entry < 70; ++entry) indices.set(2 * 70 + entry, entry % 3 * 20);
  indices.set(3 * 70 + 5, -2147483648.0);
  rig.check(inputs);
}

// The slots past a sequence's end hold NaN, so a read of one would show.
TEST(SparseMla, AnIndexPastItsSequenceIsNeverRead) {
  const Rig rig(small_sparse_mla());
  TensorSet inputs = rig.random_inputs("q=2,kv=50+kv=200");
  TensorSet wrong = inputs;
  for (const auto& [entry, position] : {std::pair{0, 50.0}, {3, 59.0}, {71, 199.0}, {75, 2147483647.0}, {209, 200.0}}) {
    inputs.at("indices").set(entry, -1);
    wrong.at("indices").set(entry, position);
  }
  rig.expect_right(inputs, rig.run(wrong).tensors);
  EXPECT_EQ(error_message(ErrorKind::kBadInput, [&] { harness::check_inputs(rig.spec(), wrong); }),
            "indices[0, 0] is 50, but the row's sequence has 50 tokens (seq_lens[0])");
}

class MlaSpills : public testing::TestWithParam<const char*> {};

TEST_P(MlaSpills, NoneAtDeepSeeksSizes) {
  expect_no_spills(mla_shard(), GetParam());
  expect_no_spills(mla_shard(kSparseFp8, 128), GetParam());
  if (std::string_view(GetParam()) == "sm_90a") expect_no_spills(mla_shard(kFp8), GetParam());
}

INSTANTIATE_TEST_SUITE_P(Targets, MlaSpills, testing::Values("sm_80", "sm_86", "sm_90a", "sm_120"),
                         [](const auto& target) { return target.param; });

class MlaWork : public testing::Test {
 protected:
  void SetUp() override {
    if (testing_on_gpu()) GTEST_SKIP() << "only the simulator counts work";
  }
};

TEST_F(MlaWork, DecodeReadsEachTokenOnceWithFewBankConflicts) {
  for (const auto& [format, token_bytes] : {std::pair{std::string_view(), 1152}, {kFp8, 656}}) {
    // A sixteenth of the SMs and of the keys of 4 x 16,384 on an H100.
    const sim::Counters work = Rig(mla_shard(format), {.sm_count = 8}).check("kv=4096").counters.value();
    EXPECT_LE(work.global_read_bytes, 1.25 * 4096 * token_bytes) << format;
    EXPECT_LE(work.bank_conflict_ratio(), 1.10) << format;
    EXPECT_EQ(work.mma_flops, 2 * 16 * 4096 * (576 + 512)) << format;
  }
}

// Eleven tokens nearly fill two waves of six pairs of blocks. Row n lists n positions, each in a tile of its own.
TEST_F(MlaWork, SparseSkipsEmptyTilesAndPrefersWholeRowsToPartials) {
  const Rig rig(mla_shard(kSparseFp8, 128), {.sm_count = 12});
  TensorSet inputs = rig.random_inputs("q=11,kv=50");
  HostTensor& indices = inputs.at("indices");
  for (int entry = 0; entry < 11 * 2048; ++entry) indices.set(entry, -1);
  for (int row = 0; row < 11; ++row) {
    for (int listed = 0; listed < row; ++listed) indices.set(row * 2048 + (row + listed * 331) % 2048, row + listed);
  }
  const sim::Counters work = rig.check(inputs).counters.value();
  EXPECT_EQ(work.mma_flops, 2LL * 128 * 55 * 64 * (576 + 512));
  EXPECT_LE(work.global_write_bytes, 1.1 * 11 * 128 * 512 * 2);
}

TEST_F(MlaWork, SparseReadsDoNotGrowWithTheContext) {
  const Rig rig(mla_shard(kSparseFp8));
  const auto near = static_cast<double>(rig.check("kv=4k").counters.value().global_read_bytes);
  const auto far = static_cast<double>(rig.check("kv=12k").counters.value().global_read_bytes);
  EXPECT_NEAR(far / near, 1, 0.05);
}

}  // namespace
}  // namespace kernelgen
