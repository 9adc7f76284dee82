#include "tests/runtime/sim/planted.h"

namespace kernelgen::sim {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(SimCluster, EachBlockIsAClusterOfItsOwn) {
  const auto in_each_block = [](std::string_view name) {
    const Outcome outcome =
        run({.body = formatted("mov.u32 %r0, {}; mad.wide.u32 %d0, %block, 4, %out; st.global.u32 [%d0], %r0;", name),
             .threads = 1,
             .blocks = 3,
             .target = "sm_90"});
    must(outcome.result);
    return std::vector(outcome.out.begin(), outcome.out.begin() + 3);
  };
  EXPECT_THAT(in_each_block("%clusterid.x"), ElementsAre(0, 1, 2));
  EXPECT_THAT(in_each_block("%nclusterid.x"), Each(3));
  for (const char* name : {"%cluster_ctarank", "%cluster_ctaid.x", "%cluster_ctaid.y", "%cluster_ctaid.z",
                           "%clusterid.y", "%clusterid.z"}) {
    EXPECT_THAT(in_each_block(name), Each(0)) << name;
  }
  for (const char* name : {"%cluster_nctarank", "%cluster_nctaid.x", "%cluster_nctaid.y", "%cluster_nctaid.z",
                           "%nclusterid.y", "%nclusterid.z"}) {
    EXPECT_THAT(in_each_block(name), Each(1)) << name;
  }
}

TEST(SimCluster, AMappedAddressIsTheBlocksOwn) {
  const std::vector<U32> own = for_threads(32, [](U32 thread) { return thread; });
  EXPECT_EQ(results_of({.body = "mapa.shared::cluster.u32 %r1, %my_s, 0; st.shared::cluster.u32 [%r1], %t;"
                                "ld.shared.u32 %r0, [%my_s];",
                        .target = "sm_90"}),
            own);
  EXPECT_EQ(results_of({.body = "cvt.u64.u32 %d0, %my_s; cvta.shared.u64 %d0, %d0; mapa.u64 %d1, %d0, 0;"
                                "st.u32 [%d1], %t; ld.shared::cluster.u32 %r0, [%my_s];",
                        .target = "sm_90"}),
            own);
  EXPECT_THAT(results_of({.body = "getctarank.shared::cluster.u32 %r0, %my_s;", .target = "sm_90"}), Each(0));
}

TEST(SimCluster, ThereIsNoOtherRank) {
  expect_caught({{"rank", "mapa.shared::cluster.u32 %r0, %s, ?;", "1", "0", kAddress, "out-of-bounds rank 1"}},
                {.target = "sm_90"});
}

TEST(SimCluster, NeedsHopper) {
  EXPECT_THAT(run({.body = "mapa.shared::cluster.u32 %r0, %s, 0;"}).fault, HasSubstr("needs sm_90"));
  EXPECT_EQ(run({.body = "ld.shared::cluster.u32 %r0, [%s];"}).result, kInvalid);
}

TEST(SimCluster, AKernelMayNotRequireALargerOne) {
  const auto fault_with = [](const char* directives) {
    return run({.target = "sm_90", .directives = directives}).fault;
  };
  EXPECT_EQ(fault_with(".maxclusterrank 8"), "");
  EXPECT_EQ(fault_with(".explicitcluster .reqnctapercluster 1, 1, 1"), "");
  EXPECT_THAT(fault_with(".reqnctapercluster 1, 2"), HasSubstr("the cluster is (1, 2, 1), but only"));
}

TEST(SimCluster, ALaunchMayNotAskForALargerOne) {
  const ScopedDevice device("sm_90");
  CUfunction function = load_function(Snippet{.target = "sm_90"}.ptx());
  const auto launch_in_clusters_of = [&](U32 blocks) {
    U64 unused = 0;
    std::array<void*, 2> arguments = {&unused, &unused};
    CUlaunchAttribute attribute{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
    attribute.value.clusterDim = {blocks, 1, 1};
    const CUlaunchConfig config{2, 1, 1, 32, 1, 1, 0, nullptr, &attribute, 1};
    return driver().launch_kernel_ex(&config, function, arguments.data(), nullptr);
  };
  EXPECT_EQ(launch_in_clusters_of(1), CUDA_SUCCESS);
  EXPECT_EQ(launch_in_clusters_of(2), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_THAT(driver().describe_fault(), HasSubstr("the cluster is (2, 1, 1), but only"));
}

}  // namespace
}  // namespace kernelgen::sim
