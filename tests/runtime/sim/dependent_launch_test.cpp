#include "tests/runtime/sim/rig.h"

namespace kernelgen::sim {
namespace {

using testing::HasSubstr;

const std::string kCopy = "ld.global.u32 %r0, [%my_in]; st.global.u32 [%my_out], %r0;";

Outcome run_dependent(const std::string& body, const std::string& target = "sm_90") {
  return run({.body = body, .threads = 64, .blocks = 1, .target = target, .dependent = true});
}

TEST(SimDependentLaunch, GlobalMemoryOpensAtTheWait) {
  const Outcome outcome =
      run_dependent("st.shared.u32 [%my_s], 1; griddepcontrol.launch_dependents; griddepcontrol.wait;" + kCopy);
  EXPECT_EQ(outcome.fault, "");
  EXPECT_EQ(outcome.out[63], 63U);
}

TEST(SimDependentLaunch, EachThreadMustWaitForItself) {
  EXPECT_THAT(run_dependent(kCopy + "griddepcontrol.wait;").fault, HasSubstr("before its griddepcontrol.wait"));
  EXPECT_THAT(run_dependent("setp.ne.u32 %p0, %t, 37; @%p0 griddepcontrol.wait; bar.sync 0;" + kCopy).fault,
              HasSubstr("thread (37, 0, 0)"));
}

TEST(SimDependentLaunch, SomeThreadMustWait) {
  EXPECT_THAT(run_dependent("griddepcontrol.launch_dependents;").fault, HasSubstr("no thread ran griddepcontrol.wait"));
}

TEST(SimDependentLaunch, APlainLaunchNeedsNoWait) {
  EXPECT_EQ(run({.body = kCopy + "griddepcontrol.wait;", .target = "sm_90"}).fault, "");
}

TEST(SimDependentLaunch, NeedsHopper) {
  EXPECT_EQ(run_dependent("", "sm_89").result, CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_THAT(run({.body = "griddepcontrol.wait;"}).fault, HasSubstr("needs sm_90"));
}

TEST(SimDependentLaunch, AGraphKeepsTheAttribute) {
  const ScopedDevice device("sm_90");
  const Snippet snippet{.target = "sm_90", .dependent = true};
  CUfunction function = load_function(snippet.ptx());
  CUstream stream = nullptr;
  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  U64 unused = 0;
  std::array<void*, 2> arguments = {&unused, &unused};
  must(driver().stream_create(&stream, CU_STREAM_NON_BLOCKING));
  must(driver().stream_begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  must(snippet.launch(function, stream, arguments.data()));
  must(driver().stream_end_capture(stream, &graph));
  must(driver().graph_instantiate(&replay, graph, 0));
  EXPECT_EQ(driver().graph_launch(replay, stream), CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_THAT(driver().describe_fault(), HasSubstr("no thread ran griddepcontrol.wait"));
}

}  // namespace
}  // namespace kernelgen::sim
