#include "tests/kernels/rig.h"

#include "tests/runtime/stub_fixture.h"

namespace kernelgen {
namespace {

using RigOnAGpu = OnStubDriver;

TEST_F(RigOnAGpu, GivesThePortableKernelsToATestThatNamesAPortableTarget) {
  gpu.gpus[0].capability = 90;
  const ScopedVariable device("KERNELGEN_TEST_DEVICE", "cuda:0");
  const ScopedVariable arch("KERNELGEN_TEST_ARCH", std::nullopt);
  const auto target_for = [](std::string_view named) {
    return Rig(paged_attention(), {.target = named}).target().name;
  };
  EXPECT_EQ(target_for("sm_90a"), "sm_90a");
  for (const char* named : {"sm_80", "sm_90", "sm_120"}) EXPECT_EQ(target_for(named), "sm_90") << named;
}

}  // namespace
}  // namespace kernelgen
