// Release and acquire, the read-only cache, and the order in which blocks and warps run.

#include <algorithm>
#include <set>

#include "tests/runtime/sim/planted.h"
#include "tests/support/helpers.h"

namespace kernelgen::sim {
namespace {

using testing::HasSubstr;

const std::string kUnreleased = "which another block wrote\n";
const std::string kUnacquired = "wrote and released, but this thread has not acquired it";

// Each thread has its word of `out`, and there are two flags after them. %p1 holds in thread 0.
const std::string kWrite = "st.global.u32 [%my_out], 1;";
const std::string kRead = "ld.global.u32 %r0, [%my_out];";
const std::string kSignal = "@%p1 st.relaxed.gpu.global.u32 [%out+2048], 1;";
const std::string kCheck = "@%p1 ld.relaxed.gpu.global.u32 %r1, [%out+2048];";
const std::string kFence = "fence.acq_rel.gpu;";
const std::string kBarrier = "bar.sync 0;";

// Block n runs the nth part.
Planted handover(const std::string& name, const std::vector<std::string>& parts, const std::string& faulty,
                 const std::string& mended, const std::string& story, U32 threads = 1) {
  std::string body = "setp.eq.u32 %p1, %t, 0;";
  for (std::size_t block = 0; block < parts.size(); ++block)
    body += formatted("setp.ne.u32 %p0, %block, {0}; @%p0 bra after{0}; {1} ret; after{0}:", block, parts[block]);
  return {name, body, faulty, mended, kRace, story, threads, static_cast<U32>(parts.size())};
}

const std::string kRelease = kWrite + kFence + kSignal;
const std::string kAcquire = kCheck + kFence + kRead;

TEST(SimHandover, NeedsAReleaseAndAnAcquire) {
  expect_caught({
      handover("no release", {kWrite + "?" + kSignal, kAcquire}, "", kFence, kUnreleased),
      handover("no acquire", {kRelease, kCheck + "?" + kRead}, "", kFence, kUnacquired),
      handover("release after the flag", {kWrite + "?", kAcquire}, kSignal + kFence, kFence + kSignal, kUnreleased),
      handover("acquire before the flag", {kRelease, "?" + kRead}, kFence + kCheck, kCheck + kFence, kUnacquired),
      handover("the wrong half", {kWrite + "fence.?.gpu;" + kSignal, kAcquire}, "acquire", "release", kUnreleased),
      handover("the other wrong half", {kRelease, kCheck + "fence.?.gpu;" + kRead}, "release", "acquire", kUnacquired),
      handover("a block's fence", {kRelease, kCheck + "fence.sc.?;" + kRead}, "cta", "sys", kUnacquired),
      handover("st.release", {kWrite + "st.?.gpu.global.u32 [%out+2048], 1;", kAcquire}, "relaxed", "release",
               kUnreleased),
      handover("ld.acquire", {kRelease, "ld.?.gpu.global.u32 %r1, [%out+2048];" + kRead}, "relaxed", "acquire",
               kUnacquired),
      handover("red reads nothing", {kRelease, "? [%out+2048], 1;" + kFence + kRead}, "red.global.add.u32",
               "atom.global.add.u32 %r1,", kUnacquired),
      handover("overwriting what was read", {kRead + kFence + kSignal, kCheck + "?" + kWrite}, "", kFence,
               "read and released"),
      handover("a block's atomic", {"red.?.global.add.u32 [%out], 1;", "red.global.add.u32 [%out], 1;"}, "cta", "sys",
               kUnreleased),
  });
}

TEST(SimHandover, GoesThroughOneFlag) {
  const std::string second_flag = "st.relaxed.gpu.global.u32 [%out+2052], 1;";
  const std::string from_second_flag = "ld.acquire.gpu.global.u32 %r1, [%out+2052];" + kRead;
  expect_caught({
      handover("another flag", {kRelease + "?", from_second_flag}, "", second_flag, kUnacquired),
      handover("a later release", {kFence + second_flag + kRelease + "?", from_second_flag}, "", second_flag,
               kUnacquired),
      handover("a store ends the sequence", {kRelease, "?.u32 [%out+2048], 1;", kAcquire}, "st.relaxed.gpu.global",
               "red.global.add", kUnacquired),
      handover("passing it on", {kRelease, "?" + kFence + second_flag, from_second_flag}, "", kCheck, kUnacquired),
      handover("resetting a counter", {"red.global.add.u32 [%out], 1;", "? [%out], 1; st.global.u32 [%out], 0;"},
               "red.global.add.u32", "atom.global.add.u32 %r1,", kUnreleased),
  });
}

TEST(SimHandover, ReachesOtherThreadsThroughBarriers) {
  const std::string release = kWrite + kBarrier + kFence + kSignal;
  const std::string acquire = kCheck + kFence + kBarrier + kRead;
  const std::string warp_sync = "bar.warp.sync -1;";
  expect_caught({
      handover("a writer's warp", {kWrite + "?" + kFence + kSignal, acquire}, warp_sync, kBarrier, kUnreleased, 64),
      handover("a writer's lane", {kWrite + "? membar.gl;" + kSignal, acquire}, "", warp_sync, kUnreleased, 32),
      handover("a reader's warp", {release, kCheck + kFence + "?" + kRead}, warp_sync, kBarrier, kUnacquired, 64),
      handover("a reader's lane", {release, kCheck + "membar.gl; ?" + kRead}, "", warp_sync, kUnacquired, 32),
      handover("each writer's own fence", {kWrite + "fence.?.gpu;" + kBarrier + kSignal, acquire}, "acq_rel", "sc",
               kUnreleased, 64),
      handover("each reader's own fence", {release, kCheck + kBarrier + "fence.?.gpu;" + kRead}, "acq_rel", "sc",
               kUnacquired, 64),
  });
}

// As a record of the first fault is written.
TEST(SimHandover, ManyBlocksMayContendForOneRecord) {
  const Outcome outcome = run({.body = R"(atom.sys.global.cas.b32 %r0, [%out], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 ret;
                                          st.global.u32 [%out+4], 7; membar.sys; st.volatile.global.u32 [%out], 2;)",
                               .threads = 64,
                               .blocks = 300});
  EXPECT_EQ(outcome.fault, "");
  EXPECT_EQ(outcome.out[0] + outcome.out[1], 9U);
}

TEST(SimNonCoherentLoads, CannotReadWhatTheLaunchWrites) {
  const std::string story = "non-coherent load of written memory";
  expect_caught({
      {"after", "st.global.u16 [%out], 1; ld.global.nc.u8 %r0, [%out+?];", "1", "2", kRace, story, 1},
      {"before", "ld.global.nc.u16 %r0, [%out]; st.global.u8 [%out+?], 1;", "1", "2", kRace, "read with ld.global.nc",
       1},
      {"an atomic", "red.global.add.u32 [%out], 1; ?.global.u32 %r0, [%out];", "ldu", "ld", kRace, story, 1},
      handover("handed over", {kRelease, kCheck + kFence + "ld.global?.u32 %r0, [%out];"}, ".nc", "", story),
  });
}

TEST(SimNonCoherentLoads, CannotReadWhatAnEarlierKernelOfTheCallWrote) {
  const ScopedDevice device;
  const std::vector<U32> out(kWarpSize);
  std::array buffers = {buffer_of("out", out, DeclaredBuffer::Use::kWrite)};
  std::array<void*, 2> arguments = {&buffers[0].address, &buffers[0].address};
  const auto launch = [&](const Snippet& snippet) {
    return snippet.launch(load_function(snippet.ptx()), nullptr, arguments.data());
  };
  const Snippet reader{"ld.global.nc.u32 %r0, [%my_out];"};
  driver().declare_buffers(buffers);
  must(launch({kWrite}));
  EXPECT_EQ(launch(reader), kRace);
  EXPECT_THAT(driver().describe_fault(), HasSubstr("which this call wrote"));
  driver().declare_buffers(buffers);
  EXPECT_EQ(launch(reader), CUDA_SUCCESS);
}

// The value of `who` in each of the first eight warps to run.
std::vector<U32> arrivals(const char* seed, std::string_view who, U32 threads, U32 blocks) {
  const ScopedVariable order("KERNELGEN_SIM_SEED", seed);
  Outcome outcome =
      run({.body = formatted(R"(and.b32 %r0, %t, 31; setp.ne.u32 %p0, %r0, 0; @%p0 ret; shr.u32 %r2, %t, 5;
                                              atom.global.add.u32 %r0, [%out+64], 4; mad.wide.u32 %d0, %r0, 1, %out;
                                              st.global.u32 [%d0], {};)",
                             who),
           .threads = threads,
           .blocks = blocks});
  EXPECT_EQ(outcome.fault, "");
  outcome.out.resize(8);
  return outcome.out;
}

TEST(SimSchedule, ASeedShufflesBlocksAndWarps) {
  const std::vector<U32> in_order = for_threads(8, [](U32 index) { return index; });
  for (const auto& [who, threads, blocks] : {std::tuple{"%block", 1U, 8U}, {"%r2", 256U, 1U}}) {
    EXPECT_EQ(arrivals("", who, threads, blocks), in_order);
    std::set orders = {in_order};
    for (const char* seed : {"0", "1", "18446744073709551615"}) {
      const std::vector<U32> order = arrivals(seed, who, threads, blocks);
      EXPECT_TRUE(std::ranges::is_permutation(order, in_order));
      EXPECT_EQ(arrivals(seed, who, threads, blocks), order);
      EXPECT_TRUE(orders.insert(order).second);
    }
  }
}

TEST(SimSchedule, FindsABlockThatTrustsTheOrder) {
  const Snippet trusting{.body = handover("", {kRelease, kAcquire}, "", "", "").body, .threads = 1, .blocks = 2};
  std::set<CUresult> results;
  for (int seed = 0; seed < 8; ++seed) {
    const ScopedVariable order("KERNELGEN_SIM_SEED", std::to_string(seed));
    results.insert(run(trusting).result);
  }
  EXPECT_THAT(results, testing::ElementsAre(CUDA_SUCCESS, kRace));
}

TEST(SimSchedule, RefusesASeedThatIsNoNumber) {
  for (const char* seed : {"-1", "7x", "18446744073709551616"}) {
    const ScopedVariable order("KERNELGEN_SIM_SEED", seed);
    EXPECT_THAT(run({}).fault, HasSubstr(formatted("KERNELGEN_SIM_SEED is \"{}\"", seed)));
  }
}

}  // namespace
}  // namespace kernelgen::sim
