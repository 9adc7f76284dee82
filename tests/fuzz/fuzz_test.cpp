// The fuzz targets on seeded edits, so that every build holds the readers to their promises.

#include <gtest/gtest.h>

#include "tests/fuzz/fuzz_target.h"
#include "tests/fuzz/mutation.h"

namespace kernelgen::fuzz {
namespace {

void expect_promises_kept(const FuzzTarget& target) {
  constexpr int kRounds = 1000;
  for (const std::string& seed : target.seeds) ASSERT_TRUE(target.check(seed)) << seed;
  std::mt19937 random(3);
  int taken = 0;
  for (int round = 0; round < kRounds; ++round) {
    const std::string bytes = mutated(target.seeds.at(round % target.seeds.size()), random);
    ASSERT_NO_THROW(taken += target.check(bytes) ? 1 : 0) << testing::PrintToString(bytes);
  }
  EXPECT_GT(taken, 0);
  EXPECT_LT(taken, kRounds);
}

TEST(Fuzz, Bundles) { expect_promises_kept(bundle_target()); }
TEST(Fuzz, KernelEntries) { expect_promises_kept(kernel_target()); }
TEST(Fuzz, LaunchTables) { expect_promises_kept(table_target()); }
TEST(Fuzz, TuningResults) { expect_promises_kept(tuning_target()); }
TEST(Fuzz, Specs) { expect_promises_kept(spec_target()); }
TEST(Fuzz, Configs) { expect_promises_kept(config_target()); }
TEST(Fuzz, Manifests) { expect_promises_kept(manifest_target()); }
TEST(Fuzz, Safetensors) { expect_promises_kept(safetensors_target()); }

}  // namespace
}  // namespace kernelgen::fuzz
