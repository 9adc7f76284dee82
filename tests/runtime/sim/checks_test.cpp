// Each check sees a planted fault, and lets its mended twin pass.

#include "tests/runtime/sim/planted.h"

namespace kernelgen::sim {
namespace {

using testing::HasSubstr;

// %r1 becomes the shared address of the word of thread %t ^ distance.
std::string partner(int distance) { return formatted("xor.b32 %r1, %t, {}; mad.lo.u32 %r1, %r1, 4, %s;", distance); }

std::string in_second_warp(const std::string& instruction) { return "setp.ge.u32 %p0, %t, 32; @%p0 " + instruction; }

TEST(SimChecks, Addresses) {
  expect_caught({
      {"global past the end", "ld.global.u32 %r0, [%my_in+?];", "3972", "3968", kAddress,
       "offset 4096 of in (4096 bytes)"},
      {"global before the start", "st.global.u32 [%my_out+?], 1;", "-4", "0", kAddress, "offset -4 of out"},
      {"read-only", "st.global.u32 [?], 1;", "%my_in", "%my_out", kAddress, "read-only buffer: write of 4 bytes"},
      {"read-only atomic", "red.global.add.u32 [?], 1;", "%in", "%out", kAddress, "read-only buffer: atomic update"},
      {"shared", "st.shared.u32 [%my_s+?], 1;", "8068", "8064", kAddress, "shared write of 4 bytes at offset 8192"},
      {"shared null", "ld.shared.u32 %r0, [?];", "0", "tile", kAddress, "out-of-bounds shared read"},
      {"generic", "cvta.shared.u64 %d0, tile; ld.u32 %r0, [%d0+?];", "8192", "8188", kAddress, "out-of-bounds shared"},
      {"local", ".local .align 4 .b8 own[16]; st.local.u32 [own+?], 1;", "16", "12", kAddress, "out-of-bounds local"},
      {"param", "ld.param.u32 %r0, [out+?];", "8", "4", kAddress, "out-of-bounds param"},
      {"param write", "cvta.param.u64 %d0, in; ?", "st.u32 [%d0], 1;", "ld.u32 %r0, [%d0];", kAddress,
       "read-only arguments"},
      {"global alignment", "ld.global.v2.u32 {%r0, %r1}, [%in+?];", "4", "8", kMisaligned,
       "misaligned global read of 8"},
      {"shared alignment", "st.shared.u16 [%my_s+?], 1;", "1", "2", kMisaligned, "misaligned shared write of 2"},
      {"local alignment", ".local .align 8 .b8 own[16]; ld.local.u64 %d0, [own+?];", "4", "8", kMisaligned,
       "misaligned local"},
      {"param alignment", "ld.param.u32 %r0, [in+?];", "2", "4", kMisaligned, "misaligned param"},
      {"ldmatrix alignment", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+?];", "8", "16", kMisaligned,
       "of 16 bytes"},
      {"unset register", "? ld.global.u32 %r0, [%d0];", "", "mov.b64 %d0, %in;", kMisaligned, "never written"},
      {"cp.async source", "cp.async.ca.shared.global [%my_s], [%my_in+4096], 4, ?;", "1", "0", kAddress,
       "read of 1 bytes"},
      {"cp.async source size", "cp.async.ca.shared.global [%my_s], [%my_in], 4, ?;", "5", "4", kMisuse,
       "size 5 exceeds"},
  });
}

TEST(SimChecks, SharedRaces) {
  const std::string write = "st.shared.u32 [%my_s], %t;";
  const std::string read = "ld.shared.u32 %r0, [%r1];";
  const std::string barrier = "bar.sync 0;";
  const std::string warp_sync = "bar.warp.sync -1;";
  const std::string halves = "setp.lt.u32 %p0, %t, 16; selp.b32 %r2, 0xffff, 0xffff0000, %p0; bar.warp.sync %r2;";
  const std::string load_tile = "mad.lo.u32 %r1, %t, 16, %s; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r1];";
  const std::string pairs = "shr.u32 %r2, %t, 6; add.u32 %r2, %r2, 1; bar.sync %r2, 64;";
  expect_caught({
      {"read after write", partner(32) + write + "?" + read, warp_sync, barrier, kRace, "with no barrier", 64},
      {"write after read", partner(32) + read + "?" + in_second_warp(write), warp_sync, barrier, kRace,
       "read with no barrier", 64},
      {"write after write", partner(32) + write + "? st.shared.u32 [%r1], %t;", warp_sync, barrier, kRace,
       "wrote with no barrier", 64},
      {"lanes", partner(1) + write + "?" + read, "", warp_sync, kRace, "thread (1, 0, 0) wrote with no warp sync"},
      {"lanes, write after read", partner(1) + read + "?" + write, "", warp_sync, kRace, "read with no warp sync"},
      {"a shuffle orders nothing", partner(1) + write + "?" + read, "shfl.sync.bfly.b32 %r3, %t, 1, 31, -1;", warp_sync,
       kRace, "no warp sync"},
      {"half-warp syncs", "?" + write + halves + read, partner(16), partner(8), kRace, "no warp sync"},
      {"named barriers", "?" + write + pairs + read, partner(64), partner(32), kRace, "no barrier", 128},
      {"same value", "st.shared.u32 [%s], ?;", "%t", "7", kRace, "race in shared memory", 64},
      {"neighbouring bytes", "add.u32 %r1, %s, %t; st.shared.u8 [%r1], %t; ld.shared.u8 %r0, [?];", "%r1+1", "%r1",
       kRace, "reads 1 bytes", 64},
      {"atomics", "red.shared.add.u32 [%s], 1; ? ld.shared.u32 %r0, [%s];", warp_sync, barrier, kRace, "no barrier",
       64},
      {"ldmatrix", write + "?" + load_tile, "", warp_sync, kRace, "this warp reads 16 bytes"},
      {"overwriting ldmatrix's tile", load_tile + "?" + in_second_warp("st.shared.u32 [%s], 1;"), "", barrier, kRace,
       "which warp 0 read", 64},
      {"an arrival waits for nobody",
       partner(32) + write + "setp.lt.u32 %p0, %t, 32; @%p0 bar.arrive 1, 64; @!%p0 bar.sync 1, 64; @?" + read, "%p0 ",
       "!%p0 ", kRace, "no barrier", 64},
      {"one of many readers", "ld.shared.u32 %r0, [%s]; setp.eq.u32 %p0, %t, 95; ? @%p0 st.shared.u32 [%s], 1;",
       "setp.ge.u32 %p1, %t, 32; @%p1 bar.sync 1, 64;", barrier, kRace, "thread (0, 0, 0) read", 96},
  });
}

TEST(SimChecks, AsyncCopies) {
  const std::string copy = "cp.async.ca.shared.global [%my_s], [%my_in], 4;";
  const std::string commit = "cp.async.commit_group;";
  const std::string read = "ld.shared.u32 %r0, [%my_s];";
  const std::string read_partner = "ld.shared.u32 %r0, [%r1];";
  const std::string wait = "cp.async.wait_all;";
  expect_caught({
      {"no wait", copy + commit + "?" + read, "bar.sync 0;", wait, kRace, "missing wait: this thread reads"},
      {"no commit", copy + "? cp.async.wait_group 0;" + read, "", commit, kRace, "missing wait"},
      {"too few groups", copy + commit + commit + "cp.async.wait_group ?;" + read, "2", "1", kRace, "missing wait"},
      {"store", copy + "? st.shared.u32 [%my_s], 1;", "", wait, kRace, "this thread overwrites"},
      {"second copy", copy + "? cp.async.ca.shared.global [%my_s], [%my_in+4], 4;", "", wait, kRace,
       "this thread overwrites"},
      {"another lane's", partner(1) + copy + wait + "?" + read_partner, "", "bar.warp.sync -1;", kRace, "no warp sync"},
      {"barrier before the wait", partner(32) + copy + "?" + read_partner, "bar.sync 0;" + wait, wait + "bar.sync 0;",
       kRace, "missing wait", 64},
      {"over bytes still being read", partner(32) + read_partner + "?" + in_second_warp(copy), "", "bar.sync 0;", kRace,
       "read with no barrier", 64},
  });
}

TEST(SimChecks, GlobalRaces) {
  const std::string own_byte = "cvt.u64.u32 %d0, %block; add.u64 %d0, %d0, %out;";
  const std::string first = "setp.eq.u32 %p0, %block, 0;";
  const std::string last_block_reads =
      "atom.acquire.gpu.global.add.u32 %r0, [%out+64], 1; setp.eq.u32 %p0, %r0, 2; @%p0 ld.global.u32 %r0, [%out];";
  expect_caught({
      {"write and write", own_byte + "st.global.u8 [?], 1;", "%out", "%d0", kRace, "which another block wrote", 1, 2},
      {"write and read", first + "@%p0 st.global.u16 [%out], 1; @!%p0 ld.global.u8 %r0, [%out+?];", "1", "2", kRace,
       "block (0, 0, 0) in st.global.u16", 1, 2},
      {"read and write", first + "@%p0 ld.global.u16 %r0, [%out]; @!%p0 st.global.u8 [%out+?], 1;", "1", "2", kRace,
       "which another block read", 1, 2},
      {"atomic and plain", "red.global.add.u32 [%out], 1; ld?.global.u32 %r0, [%out];", "", ".relaxed.gpu", kRace,
       "race between blocks", 1, 2},
      {"handing on without a fence", own_byte + "st.global.u8 [%d0], 1; ?" + last_block_reads, "membar.cta;",
       "membar.gl;", kRace, "race between blocks", 1, 3},
      {"a write after the fence", own_byte + "membar.gl; st.global.u8 [%d0], 1; ?" + last_block_reads, "", "membar.gl;",
       kRace, "race between blocks", 1, 3},
  });
}

TEST(SimChecks, Synchronisation) {
  const std::string low_half = "setp.lt.u32 %p0, %t, 16;";
  const std::string mma =
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r0,%r1,%r2,%r3}, {%t,%t}, {%t}, {0,0,0,0};";
  expect_caught({
      {"lanes at two barriers", low_half + "@%p0 bra other; barrier.sync 0; ret; other: ? 0;", "bar.sync",
       "barrier.sync", kMisuse, "divergent barrier"},
      {"warps at two barriers", "setp.lt.u32 %p0, %t, ?; @%p0 bra other; bar.sync 0; ret; other: bar.sync 0;", "32",
       "64", kMisuse, "the whole block must reach the same one", 64},
      {"two counts", "setp.lt.u32 %p0, %t, 32; selp.b32 %r0, 64, ?, %p0; bar.sync 1, %r0;", "96", "64", kMisuse,
       "thread count of 96", 64},
      {"barrier number", "bar.sync ?;", "16", "15", kMisuse, "numbered 0 to 15"},
      {"mma under a condition", low_half + "?" + mma, "@%p0 ", "", kMisuse, "missing lanes: lanes 0x0000ffff arrived"},
      {"mma after an exit", low_half + "?" + mma, "@%p0 ret;", "", kMisuse, "lanes 0x0000ffff have exited"},
      {"shuffle mask", low_half + "@%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, ?; bar.sync 0;", "-1", "0xffff", kMisuse,
       "missing lanes"},
      {"shuffle source", low_half + "@%p0 shfl.sync.bfly.b32 %r0, %t, ?, 31, 0xffff;", "16", "8", kMisuse,
       "shuffle from outside the mask: lane 0 reads lane 16"},
      {"shuffle from the other half",
       low_half + "selp.b32 %r1, 0xffff, 0xffff0000, %p0; shfl.sync.down.b32 %r0, %t, 1, ?, %r1;", "31", "0x101f",
       kMisuse, "lane 15 reads lane 16, which is not in 0x0000ffff"},
      {"bra.uni", "setp.lt.u32 %p0, %t, ?; @%p0 bra.uni end; end:", "40", "32", kMisuse,
       "divergent branch: it is .uni, but lanes 0x000000ff go one way", 64},
      {"bra.uni among diverged lanes",
       low_half + "@!%p0 bra end; setp.lt.u32 %p1, %t, ?; @%p1 bra.uni end; mov.u32 %r0, 1; end:", "8", "16", kMisuse,
       "divergent branch"},
      {"brx.uni", "and.b32 %r0, %t, ?; list: .branchtargets one, end; brx.idx.uni %r0, list; one: ret; end:", "1", "0",
       kMisuse, "divergent branch"},
      {"own lane", "bar.warp.sync ?;", "0x7fffffff", "-1", kMisuse, "lane 31 is not in its own member mask"},
      {"deadlock", "shr.u32 %r0, %t, ?; bar.sync %r0, 64;", "5", "6", kStuck,
       "barrier 1, which 1 of 2 warps have reached", 64},
      {"waiting for a later block",
       "setp.eq.u32 %p0, %block, ?; @%p0 st.volatile.global.u32 [%out], 1;"
       "poll: ld.volatile.global.u32 %r0, [%out]; setp.eq.u32 %p1, %r0, 0; @%p1 bra poll;",
       "1", "0", kStuck, "spins", 1, 2},
      {"branch table", "list: .branchtargets end; brx.idx ?, list; end:", "%t", "0", CUDA_ERROR_INVALID_PC,
       "index 1 is outside"},
      {"trap", "setp.eq.u32 %p0, %t, ?; @%p0 trap;", "5", "32", CUDA_ERROR_LAUNCH_FAILED, "thread (5, 0, 0), in trap"},
  });
}

TEST(SimChecks, InvalidPtx) {
  expect_caught({
      {"opcode", "\n?.u32 %r0, %t, 1;", "blend", "add", kInvalid, "PTX line 3: blend.u32: unknown instruction"},
      {"modifier", "add?.f32 %r0, %t, %t;", ".fast", ".ftz", kInvalid,
       "PTX line 2: add.fast.f32: unknown modifier .fast"},
      {"width", "add.u32 %r0, %t, ?;", "%in", "%t", kInvalid, "%in has 64 bits, but the operand needs 32"},
      {"register", "mov.u32 %r0, ?;", "%r16", "%r15", kInvalid, "unknown operand \"%r16\""},
      {"scope", "{ .reg .b32 inner; } mov.u32 ?, 1;", "inner", "%r0", kInvalid, "\"inner\" is not a declared register"},
      {"label", "bra ?; end:", "nowhere", "end", kInvalid, "unknown label \"nowhere\""},
      {"operands", "add.u32 %r0, %t?;", "", ", 1", kInvalid, "too few operands"},
      {"vector", "ld.global.v2.u32 {%r0, %r1?}, [%in];", ", %r2", "", kInvalid, "of 2 elements, but found 3"},
      {"syntax", "mov.u32 %r0 ? 1;", "", ",", kInvalid, "expected \",\", but found \"1\""},
      {"copy size", "cp.async.?.shared.global [%my_s], [%my_in], 4;", "cg", "ca", kInvalid, "this one has 4"},
      {"static shared", ".shared .b8 more[?];", "40961", "40960", kInvalid, "49153 bytes of static shared memory"},
  });
}

TEST(SimChecks, InstructionsNeedTheirTarget) {
  struct Case {
    std::string body;
    std::string too_old;
    std::string first;
  };
  for (const Case& each : std::vector<Case>{
           {"cvt.rn.satfinite.e4m3x2.f32 %h0, %t, %t;", "sm_86", "sm_89"},
           {"cvt.rn.f16x2.e4m3x2 %r0, %h0;", "sm_86", "sm_89"},
           {"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%r0,%r1,%r2,%r3}, {0,0,0,0}, {0,0}, {0,0,0,0};",
            "sm_86", "sm_89"},
           {"add.rn.bf16x2 %r0, %t, %t;", "sm_89", "sm_90"},
           {"cvt.rn.bf16.f16 %h0, %h1;", "sm_89", "sm_90"},
           {"max.f32 %r0, %t, %t, %t;", "sm_90a", "sm_100"},
           {"add.f32x2 %d0, %in, %in;", "sm_90a", "sm_100"},
       }) {
    EXPECT_THAT(run({.body = each.body, .target = each.too_old}).fault, HasSubstr("needs " + each.first)) << each.body;
    EXPECT_EQ(run({.body = each.body, .target = each.first}).fault, "");
  }
}

TEST(SimChecks, EveryTruncationOfAModuleIsRefused) {
  const ScopedDevice device;
  const std::string ptx = Snippet{.body = "again: @%p0 bra again; mov.f32 %r0, 1.5e-3; /* end */"}.ptx();
  for (std::size_t length = ptx.find(".entry") + 1; length < ptx.size(); ++length) {
    CUmodule module = nullptr;
    EXPECT_EQ(driver().module_load_data(&module, ptx.substr(0, length).c_str()), kInvalid) << length;
  }
}

TEST(SimChecks, AFaultNamesItsPlace) {
  const Outcome outcome = run({.body = R"(.loc 1 80 3
                                          .loc 2 40 5, function_name $outer, inlined_at 1 80 3
                                          .loc 2 12 7, function_name $inner+4, inlined_at 2 40 5
                                          mul.lo.u32 %r0, %t, %block; setp.eq.u32 %p0, %r0, 74;
                                          @%p0 st.shared.u32 [%s+8192], 0;)",
                               .threads = 64,
                               .blocks = 3,
                               .module_variables = R"(.file 1 "prefill.cuh" .file 2 "tile.cuh", 0, 0)"});
  EXPECT_EQ(outcome.fault,
            "kernel test, block (2, 0, 0), thread (37, 0, 0), in st.shared.u32 (PTX line 6) at tile.cuh:12, "
            "inlined at tile.cuh:40, inlined at prefill.cuh:80:\n"
            "  out-of-bounds shared write of 4 bytes at offset 8192; there are 8192 bytes");
}

TEST(SimChecks, EveryBlockStartsWithPoison) {
  const Outcome outcome = run({.body = R"(.local .align 4 .b8 own[4];
                                          ld.shared.u32 %r0, [%s]; ld.local.u32 %r1, [own];
                                          setp.eq.u32 %p0, %block, 0; @%p0 mov.u32 %r2, 1;
                                          @!%p0 st.global.v4.u32 [%out], {%r0, %r1, %r2, %r3};
                                          st.shared.u32 [%s], 1; st.local.u32 [own], 1; mov.u32 %r3, 1;)",
                               .threads = 1,
                               .blocks = 2});
  EXPECT_EQ(std::vector(outcome.out.begin(), outcome.out.begin() + 4), std::vector<U32>(4, 0x7fff'7fff));
}

}  // namespace
}  // namespace kernelgen::sim
