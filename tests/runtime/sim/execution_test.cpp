// Divergence, warp collectives, memory instructions and counters.

#include "tests/runtime/sim/rig.h"

namespace kernelgen::sim {
namespace {

using testing::Each;

template <class Function>
void expect_results(const Snippet& snippet, Function expected) {
  EXPECT_EQ(results_of(snippet), for_threads(snippet.threads, expected)) << snippet.body;
}

TEST(SimDivergence, LanesMeetAgainWhenTheJoinIsLaidOutFirst) {
  EXPECT_THAT(results_of({R"(
      and.b32 %r1, %t, 1; setp.eq.u32 %p0, %r1, 0; @%p0 bra even; bra odd;
      join: activemask.b32 %r0; bra end;
      even: add.u32 %r2, %t, 1; bra join;
      odd: add.u32 %r2, %t, 2; bra join;
      end:)"}),
              Each(kAllLanes));
}

TEST(SimDivergence, LanesMeetAgainAfterLoopsOfDifferentLengths) {
  const std::string loop = R"(
      mov.u32 %r1, 0; mov.u32 %r2, 0; bra head;
      after: activemask.b32 %r3; bra end;
      head: setp.ge.u32 %p0, %r1, %t; @%p0 bra after; add.u32 %r2, %r2, %r1; add.u32 %r1, %r1, 1; bra head;
      end:)";
  EXPECT_THAT(results_of({loop + "mov.u32 %r0, %r3;"}), Each(kAllLanes));
  expect_results({loop + "mov.u32 %r0, %r2;"}, [](U32 t) { return t * (t - 1) / 2; });
}

TEST(SimDivergence, LanesThatContinueEarlyWaitForTheNextIteration) {
  EXPECT_THAT(results_of({R"(
      mov.u32 %r0, -1; mov.u32 %r1, 0; setp.lt.u32 %p1, %t, 7;
      head: activemask.b32 %r2; and.b32 %r0, %r0, %r2; add.u32 %r1, %r1, 1; setp.gt.u32 %p0, %r1, 3; @%p0 bra end;
      @%p1 bra head; add.u32 %r3, %r1, 1; bra head;
      end:)"}),
              Each(kAllLanes));
}

TEST(SimDivergence, BranchTables) {
  expect_results({R"(rem.u32 %r1, %t, 3; list: .branchtargets zero, one, two; brx.idx %r1, list;
                     two: mov.u32 %r0, 12; bra end; zero: mov.u32 %r0, 10; bra end; one: mov.u32 %r0, 11; end:)"},
                 [](U32 t) { return 10 + t % 3; });
}

TEST(SimDivergence, BarriersAndVotesDoNotWaitForThreadsThatExited) {
  expect_results({.body = R"(setp.ge.u32 %p0, %t, 40; @%p0 ret; bar.red.popc.u32 %r1, 0, !%p0;
                             vote.sync.ballot.b32 %r2, !%p0, -1; popc.b32 %r2, %r2; mad.lo.u32 %r0, %r1, 100, %r2;)",
                  .threads = 100},
                 [](U32 t) { return t < 32 ? 4032 : (t < 40 ? 4008 : 0); });
}

TEST(SimDivergence, ShufflesMeetAcrossBranches) {
  expect_results({R"(setp.lt.u32 %p0, %t, 16; @%p0 bra low;
                     add.u32 %r1, %t, 100; shfl.sync.bfly.b32 %r2, %r1, 16, 31, -1; mov.u32 %r0, %r2; bra end;
                     low: shfl.sync.bfly.b32 %r0, %t, 16, 31, -1; end:)"},
                 [](U32 t) { return t < 16 ? t + 116 : t - 16; });
}

TEST(SimDivergence, PollingThreadsGiveWay) {
  for (const int setter : {31, 63}) {
    const std::string body = formatted(R"(setp.eq.u32 %p0, %t, {}; @%p0 bra set;
        poll: ld.volatile.global.u32 %r0, [%out+1024]; setp.eq.u32 %p1, %r0, 0; @%p1 bra poll;
        set: mov.u32 %r0, 9; st.volatile.global.u32 [%out+1024], %r0;)",
                                       setter);
    EXPECT_THAT(results_of({.body = body, .threads = 64}), Each(9U));
  }
}

TEST(SimDivergence, ALongLoopIsNoDeadlock) {
  EXPECT_THAT(results_of({"mov.u32 %r0, 0; again: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 200000; @%p0 bra again;"}),
              Each(200000U));
}

TEST(SimCollectives, Shuffles) {
  expect_results({"shfl.sync.up.b32 %r0, %t, 3, 0, -1;"}, [](U32 t) { return t < 3 ? t : t - 3; });
  expect_results({"shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;"}, [](U32 t) { return t % 8 < 3 ? t : t - 3; });
  expect_results({"shfl.sync.down.b32 %r0, %t, 3, 0x181f, -1;"}, [](U32 t) { return t % 8 > 4 ? t : t + 3; });
  expect_results({"shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;"}, [](U32 t) { return t ^ 5; });
  expect_results({"shfl.sync.idx.b32 %r0, %t, 6, 0x1c1f, -1;"}, [](U32 t) { return t / 4 * 4 + 2; });
  expect_results({"shfl.sync.down.b32 %r1|%p0, %t, 2, 31, -1; selp.u32 %r0, 1, 0, %p0;"}, [](U32 t) { return t < 30; });
  expect_results({.body = "shfl.sync.idx.b32 %r0, %t, 20, 31, -1;", .threads = 20}, [](U32) { return 0x7fff'7fff; });
}

TEST(SimCollectives, VotesMatchesAndReductions) {
  const std::string halves = "setp.lt.u32 %p0, %t, 16; selp.b32 %r1, 0xffff, 0xffff0000, %p0; setp.lt.u32 %p1, %t, 20;";
  const std::string flag = "selp.u32 %r0, 1, 0, %p2;";
  expect_results({halves + "vote.sync.ballot.b32 %r0, %p1, %r1;"}, [](U32 t) { return t < 16 ? 0xffff : 0xf0000; });
  expect_results({halves + "vote.sync.all.pred %p2, %p1, %r1;" + flag}, [](U32 t) { return t < 16; });
  expect_results({halves + "vote.sync.any.pred %p2, !%p1, %r1;" + flag}, [](U32 t) { return t >= 16; });
  expect_results({halves + "vote.sync.uni.pred %p2, !%p1, %r1;" + flag}, [](U32 t) { return t < 16; });
  expect_results({halves + "redux.sync.add.u32 %r0, %t, %r1;"}, [](U32 t) { return t < 16 ? 120 : 376; });
  expect_results({"sub.s32 %r1, %t, 5; redux.sync.min.s32 %r0, %r1, -1;"}, [](U32) { return -5; });
  expect_results({"sub.s32 %r1, %t, 5; redux.sync.max.u32 %r0, %r1, -1;"}, [](U32) { return -1; });
  expect_results({"and.b32 %r1, %t, 3; match.any.sync.b32 %r0, %r1, -1;"}, [](U32 t) { return 0x11111111U << t % 4; });
  expect_results({halves + "selp.b32 %r2, 1, 2, %p1; match.all.sync.b32 %r0|%p2, %r2, %r1;"},
                 [](U32 t) { return t < 16 ? 0xffff : 0; });
  expect_results({.body = "setp.eq.u32 %p0, %t, 50; bar.red.or.pred %p2, 0, %p0;" + flag, .threads = 64},
                 [](U32) { return 1; });
  expect_results({.body = "setp.ne.u32 %p0, %t, 50; bar.red.and.pred %p2, 0, %p0;" + flag, .threads = 64},
                 [](U32) { return 0; });
}

TEST(SimCollectives, MovmatrixTransposes) {
  // Element (row, column) holds 8 * row + column.
  expect_results({"mad.lo.u32 %r1, %t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1;"}, [](U32 t) {
    const U32 first = t % 4 * 16 + t / 4;
    return first | (first + 8) << 16;
  });
}

TEST(SimMemory, NarrowLoadsExtendByTheirType) {
  const std::string stored = "st.shared.u32 [%my_s], 0x8180ff7f;";
  EXPECT_THAT(results_of({stored + "ld.shared.s8 %r0, [%my_s+1];"}), Each(0xffffffffU));
  EXPECT_THAT(results_of({stored + "ld.shared.u16 %r0, [%my_s+2];"}), Each(0x8180U));
  EXPECT_THAT(results_of({stored + "ld.shared.s32 %d0, [%my_s]; mov.b64 {_, %r0}, %d0;"}), Each(0xffffffffU));
  EXPECT_THAT(results_of({stored + "ld.shared.v4.u8 {%h0, %h1, %h2, %h3}, [%my_s]; mov.b32 %r0, {%h3, %h0};"}),
              Each(0x7f0081U));
}

TEST(SimMemory, OneGenericLoadReachesEverySpace) {
  expect_results({.body = R"(.local .align 4 .b8 own[4]; st.local.u32 [own], 100; st.shared.u32 [%my_s], 200;
                             cvta.local.u64 %d0, own; cvt.u64.u32 %d1, %my_s; cvta.shared.u64 %d1, %d1;
                             cvta.const.u64 %d2, table+4;
                             setp.ge.u32 %p0, %t, 8; @%p0 mov.b64 %d0, %d1;
                             setp.ge.u32 %p0, %t, 16; @%p0 mov.b64 %d0, %d2;
                             setp.ge.u32 %p0, %t, 24; @%p0 mov.b64 %d0, %my_in;
                             ld.u32 %r0, [%d0];)",
                  .module_variables = ".const .align 4 .u32 table[3] = {7, 300};"},
                 [](U32 t) { return t < 24 ? 100 * (1 + t / 8) : t; });
}

TEST(SimMemory, AsyncCopiesFillWithZeros) {
  const std::string read = "cp.async.wait_all; ld.shared.u32 %r0, [%my_s];";
  expect_results({"and.b32 %r1, %t, 1; cp.async.ca.shared.global.L2::128B [%my_s], [%my_in+1024], 4, %r1;" + read},
                 [](U32 t) { return t % 2 * t; });
  expect_results(
      {"setp.lt.u32 %p0, %t, 9; @!%p0 mov.b64 %d0, %my_in; cp.async.ca.shared.global [%my_s], [%d0], 4, %p0;" + read},
      [](U32 t) { return t < 9 ? 0 : t; });
}

TEST(SimMemory, Atomics) {
  const auto after = [](const std::string& body) { return run({.body = body, .threads = 64, .blocks = 2}).out[0]; };
  EXPECT_EQ(after("red.global.add.u32 [%out], %t;"), 2 * 2016U);
  EXPECT_EQ(after("red.global.add.f32 [%out], 0.5;"), std::bit_cast<U32>(64.0F));
  EXPECT_EQ(after("red.global.add.noftz.f16x2 [%out], 0x3c004000;"), 0x5800'5c00U);
  EXPECT_EQ(after("sub.s32 %r1, %t, 9; red.relaxed.gpu.global.min.s32 [%out], %r1;"), -9U);
  EXPECT_EQ(after("sub.s32 %r1, %t, 9; red.global.max.u32 [%out], %r1;"), -1U);
  EXPECT_EQ(after("atom.global.inc.u32 %r0, [%out], 9;"), 8U);
  EXPECT_EQ(after("atom.global.dec.u32 %r0, [%out], 9;"), 2U);
  EXPECT_EQ(after("add.u32 %r1, %t, 5; atom.global.cas.b32 %r0, [%out], 0, %r1;"), 5U);
  expect_results({"st.shared.u32 [%s], 3; bar.sync 0; atom.shared.add.u32 %r0, [%s], 2;"},
                 [](U32 t) { return 3 + 2 * t; });
}

TEST(SimCounters, Wavefronts) {
  struct Case {
    U32 stride;  // in bytes between lanes
    std::string access;
    U64 wavefronts;
    U64 ideal;
  };
  const std::string load_tiles = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2, %r3, %r4, %r5}, [%r1];";
  for (const Case& each : std::vector<Case>{
           {4, "ld.shared.u32 %r0, [%r1];", 1, 1},
           {0, "ld.shared.u32 %r0, [%r1];", 1, 1},
           {1, "st.shared.u8 [%r1], 0;", 1, 1},
           {8, "ld.shared.u32 %r0, [%r1];", 2, 1},
           {128, "st.shared.u32 [%r1], 0;", 32, 1},
           {132, "st.shared.u32 [%r1], 0;", 1, 1},
           {8, "ld.shared.u64 %d0, [%r1];", 2, 2},
           {16, "ld.shared.u64 %d0, [%r1];", 4, 2},
           {16, "ld.shared.v2.u64 {%d0, %d1}, [%r1];", 4, 4},
           {16, "setp.lt.u32 %p0, %t, 9; @%p0 ld.shared.v2.u64 {%d0, %d1}, [%r1];", 2, 2},
           {64, "cp.async.cg.shared.global [%r1], [%in], 16;", 16, 4},
           {128, load_tiles, 32, 4},
           {144, load_tiles, 4, 4},
           {32, "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r2, %r3}, [%r1];", 4, 2},
       }) {
    const Outcome outcome = run({formatted("mad.lo.u32 %r1, %t, {}, %s; {}", each.stride, each.access)});
    EXPECT_EQ(outcome.fault, "");
    EXPECT_EQ(std::pair(outcome.counters.shared_wavefronts, outcome.counters.ideal_shared_wavefronts),
              std::pair(each.wavefronts, each.ideal))
        << each.access << " with stride " << each.stride;
  }
}

TEST(SimCounters, Sectors) {
  // %d0 is a multiple of 32 within `out`.
  const auto traffic = [](int stride, const std::string& access) {
    const Outcome outcome = run({formatted(
        "add.u64 %d0, %out, 2048; and.b64 %d0, %d0, -32; mad.wide.s32 %d0, %t, {}, %d0; {}", stride, access)});
    EXPECT_EQ(outcome.fault, "");
    return std::pair<int, int>(outcome.counters.global_read_bytes, outcome.counters.global_write_bytes);
  };
  EXPECT_EQ(traffic(4, "ld.global.nc.L1::no_allocate.u32 %r0, [%d0];"), std::pair(128, 0));
  EXPECT_EQ(traffic(4, "ld.global.u32 %r0, [%d0+4];"), std::pair(160, 0));
  EXPECT_EQ(traffic(-4, "ld.global.u32 %r0, [%d0+28];"), std::pair(128, 0));
  EXPECT_EQ(traffic(0, "ld.global.u8 %r0, [%d0];"), std::pair(32, 0));
  EXPECT_EQ(traffic(64, "st.global.cs.u8 [%d0], 0;"), std::pair(0, 1024));
  EXPECT_EQ(traffic(0, "red.global.add.u32 [%d0], 1;"), std::pair(32, 32));
  EXPECT_EQ(traffic(4, "cp.async.ca.shared.global [%my_s], [%d0], 4;"), std::pair(128, 0));
  EXPECT_EQ(traffic(4, "cp.async.ca.shared.global [%my_s], [%d0], 4, 0; prefetch.global.L2 [%d0];"), std::pair(0, 0));
}

TEST(SimCounters, InstructionsAndMatrixWork) {
  const Counters counters = run({.body = R"(setp.eq.u32 %p0, %block, 1; @%p0 ret;
      mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r0,%r1,%r2,%r3}, {0,0,0,0}, {0,0}, {0,0,0,0};
      mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r0,%r1,%r2,%r3}, {0,0}, {0}, {0,0,0,0};)",
                                 .threads = 64,
                                 .blocks = 3})
                                .counters;
  EXPECT_EQ(counters.launches, 1U);
  // The prologue has 8 instructions, and running off the end is one more.
  EXPECT_EQ(counters.warp_instructions, 4 * (8 + 4 + 1) + 2 * (8 + 2U));
  EXPECT_EQ(counters.mma_flops, 4 * 2 * 16 * 8 * (16 + 4U));
  EXPECT_EQ(counters.mma_blocks, 2U);
  EXPECT_EQ(take_counters().warp_instructions, 0U);
}

}  // namespace
}  // namespace kernelgen::sim
