// What attention's kernels cost: registers from the cubins, and work as the simulator counts it.

#include "tests/kernels/attention_specs.h"
#include "tests/kernels/rig.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

constexpr double kHeads = 8;
constexpr double kKvHeads = 2;
constexpr double kHeadDim = 128;

class AttentionSpills : public testing::TestWithParam<const char*> {};

TEST_P(AttentionSpills, NoneAtTheUsualHeadSizes) {
  for (const int head_dim : {64, 128, 256}) {
    const Rig rig(paged_attention(head_dim), {.target = GetParam()});
    for (const KernelReport& report : rig.op().compile(rig.target())) {
      EXPECT_EQ(report.kernel->resources.spill_bytes, 0) << report.kernel->name << " at head size " << head_dim;
      EXPECT_LE(report.shared_bytes, rig.target().max_shared_bytes) << report.kernel->name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, AttentionSpills, testing::Values("sm_80", "sm_86", "sm_90a", "sm_120"),
                         [](const auto& target) { return target.param; });

class AttentionWork : public testing::Test {
 protected:
  void SetUp() override {
    if (testing_on_gpu()) GTEST_SKIP() << "only the simulator counts work";
  }

  static sim::Counters work_of(std::string_view workload, int head_dim = kHeadDim) {
    return Rig(paged_attention(head_dim)).check(workload).counters.value();
  }
};

TEST_F(AttentionWork, SharedMemoryHasFewBankConflicts) {
  for (const int head_dim : {64, 128, 256}) {
    for (const std::string_view workload : kEveryRoute) {
      const sim::Counters work = work_of(workload, head_dim);
      ASSERT_GT(work.ideal_shared_wavefronts, 0);
      EXPECT_LE(work.shared_wavefronts, 1.10 * work.ideal_shared_wavefronts) << workload << ", size " << head_dim;
    }
  }
}

TEST_F(AttentionWork, CausalPrefillSkipsHiddenTiles) {
  const double useful_flops = 2.0 * 2048 * 2048 * kHeadDim * kHeads;
  EXPECT_THAT(work_of("q=2048").mma_flops / useful_flops, testing::AllOf(testing::Ge(1), testing::Le(1.15)));
}

// With all of Llama 3 8B's heads: what a wave of blocks reads besides the cache does not shrink with fewer.
TEST_F(AttentionWork, DecodeReadsTheCacheOnce) {
  const Rig rig(attention_spec(R"("num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "page_size": 16)"));
  const double cache_bytes = 4 * 2048 * 8 * 2 * kHeadDim * bytes_of(DType::kBf16);
  EXPECT_THAT(rig.check("batch=4,kv=2048").counters.value().global_read_bytes / cache_bytes,
              testing::AllOf(testing::Ge(1), testing::Le(1.10)));
}

TEST_F(AttentionWork, AnFp8CacheHalvesTheBytes) {
  const sim::Counters work = Rig(fp8_attention()).check("batch=4,kv=8k").counters.value();
  EXPECT_LE(work.global_read_bytes, 0.58 * work_of("batch=4,kv=8k").global_read_bytes);
  EXPECT_LE(work.shared_wavefronts, 1.10 * work.ideal_shared_wavefronts);
}

TEST_F(AttentionWork, AWindowReadsAndMultipliesLittleMoreThanItself) {
  const Rig rig(windowed_attention());
  const double window_bytes = 256 * kKvHeads * 2 * kHeadDim * bytes_of(DType::kBf16);
  EXPECT_LE(rig.check("kv=8k").counters.value().global_read_bytes, 1.6 * window_bytes);
  const double window_flops = 4.0 * 512 * 256 * kHeadDim * kHeads;
  EXPECT_LE(rig.check("q=512,kv=2k").counters.value().mma_flops, 1.4 * window_flops);
}

TEST_F(AttentionWork, OneLongSequenceIsSpreadOverTheSms) {
  const Rig rig(paged_attention(kHeadDim));
  EXPECT_GE(rig.check("kv=32k").counters.value().mma_blocks, 0.9 * rig.target().usual_sm_count);
}

TEST_F(AttentionWork, AShortSequenceInAMixedBatchPaysForSixteenRowsAtMost) {
  const double flops_of_16_rows = 2 * 16 * 512 * 2 * kHeadDim * kKvHeads;
  const std::uint64_t alone = work_of("q=256").mma_flops;
  const std::uint64_t mixed = work_of("q=256+kv=512").mma_flops;
  EXPECT_GT(mixed, alone);
  EXPECT_LE(mixed - alone, flops_of_16_rows);
}

}  // namespace
}  // namespace kernelgen
