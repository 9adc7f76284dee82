// The edge cases of single instructions, worked out from the PTX ISA.

#include <cmath>

#include "runtime/sim/isa/float_math.h"
#include "tests/runtime/sim/rig.h"

namespace kernelgen::sim {
namespace {

// The result is what the last instruction writes: %h0, %r0, %d0 or %p0.
struct Row {
  std::string code;
  U64 expected;
};

std::string widening(const std::string& code) {
  const std::string last = code.substr(code.rfind(';') == std::string::npos ? 0 : code.rfind(';'));
  const char kind = last[last.find('%') + 1];
  if (kind == 'h') return "cvt.u64.u16 %d0, %h0;";
  if (kind == 'r') return "cvt.u64.u32 %d0, %r0;";
  return kind == 'p' ? "selp.u64 %d0, 1, 0, %p0;" : "";
}

void expect_rows(const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    const Outcome outcome =
        run({.body = row.code + ";" + widening(row.code) + "st.global.u64 [%out], %d0;", .target = "sm_100"});
    EXPECT_EQ(outcome.fault, "");
    EXPECT_EQ(formatted("{:#x}", outcome.out[0] | U64{outcome.out[1]} << 32), formatted("{:#x}", row.expected))
        << row.code;
  }
}

TEST(SimInstructions, IntegerArithmetic) {
  expect_rows({
      {"add.s16 %h0, 0x7fff, 1", 0x8000},
      {"add.sat.s32 %r0, 0x7fffffff, 1", 0x7fffffff},
      {"sub.sat.s32 %r0, -2, 0x7fffffff", 0x80000000},
      {"mul.lo.u16 %h0, 0xffff, 0xffff", 1},
      {"mul.hi.s32 %r0, -2, 3", 0xffffffff},
      {"mul.hi.u32 %r0, -2, 3", 2},
      {"mul.hi.u64 %d0, -1, -1", ~U64{1}},
      {"mul.hi.s64 %d0, -1, -1", 0},
      {"mul.wide.s16 %r0, -2, 3", 0xfffffffa},
      {"mad.wide.s32 %d0, -2, 3, 5", ~U64{0}},
      {"mad.wide.u32 %d0, -1, 2, 3", 0x200000001},
      {"mul24.lo.s32 %r0, 0x1ffffff, 5", 0xfffffffb},
      {"mad24.hi.u32 %r0, 0x800000, 0x100, 1", 0x8001},
      {"div.s32 %r0, -7, 2", 0xfffffffd},
      {"rem.s32 %r0, -7, 2", 0xffffffff},
      {"div.s32 %r0, 0x80000000, -1", 0x80000000},
      {"div.u64 %d0, 5, 0", ~U64{0}},
      {"abs.s16 %h0, -5", 5},
      {"neg.s64 %d0, 1", ~U64{0}},
      {"min.s16 %h0, -1, 1", 0xffff},
      {"min.u16 %h0, -1, 1", 1},
      {"max.s32.relu %r0, -1, -2", 0},
      {"sad.s32 %r0, -3, 4, 10", 17},
      {"dp4a.s32.u32 %r0, 0xff020304, 0xff010101, 1000", 754},
      {"add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 6", 12},
      {"add.cc.u64 %d1, -1, 1; addc.cc.u64 %d1, -1, 0; addc.u64 %d0, 0, 0", 1},
      {"sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 1", 3},
      {"mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0", 0xffffffff},
  });
}

TEST(SimInstructions, Bits) {
  expect_rows({
      {"shl.b32 %r0, 1, 32", 0},
      {"shl.b64 %d0, 1, 63", U64{1} << 63},
      {"shr.u32 %r0, -1, 40", 0},
      {"shr.s32 %r0, -8, 40", 0xffffffff},
      {"shr.s16 %h0, 0x8000, 3", 0xf000},
      {"not.b16 %h1, 0; shr.u16 %h0, %h1, 8", 0xff},
      {"shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3},
      {"shf.r.clamp.b32 %r0, 5, 7, 40", 7},
      {"lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a", 0x6a},
      {"cnot.b32 %r0, 0", 1},
      {"bfe.u32 %r0, 0xabcd, 4, 8", 0xbc},
      {"bfe.s32 %r0, 0xabcd, 4, 8", 0xffffffbc},
      {"bfe.s32 %r0, 0x80000000, 40, 4", 0xffffffff},
      {"bfe.s64 %d0, -1, 3, 0", 0},
      {"bfi.b32 %r0, 0xff, 0x12345678, 28, 8", 0xf2345678},
      {"prmt.b32 %r0, 0x33221100, 0x77665544, 0x4071", 0x44007711},
      {"prmt.b32 %r0, 0x80, 0, 0x9808", 0x00ff80ff},
      {"prmt.b32.f4e %r0, 0x33221100, 0x77665544, 3", 0x66554433},
      {"prmt.b32.b4e %r0, 0x33221100, 0x77665544, 1", 0x66770011},
      {"popc.b64 %r0, -1", 64},
      {"clz.b32 %r0, 0", 32},
      {"brev.b32 %r0, 6", 0x60000000},
      {"bfind.u32 %r0, 0", 0xffffffff},
      {"bfind.s32 %r0, -5", 2},
      {"bfind.shiftamt.u64 %r0, 1", 63},
      {"bmsk.clamp.b32 %r0, 28, 40", 0xf0000000},
      {"szext.wrap.s32 %r0, 0x1f0, 8", 0xfffffff0},
      {"mov.b64 %d0, {1, 2, 3, -1}", 0xffff000300020001},
      {"mov.pred %p1, -1; not.pred %p2, %p1; xor.pred %p0, %p1, %p2", 1},
  });
}

TEST(SimInstructions, Floats) {
  expect_rows({
      {"add.rn.f32 %r0, 1.0, 0f33800000", 0x3f800000},
      {"add.rp.f32 %r0, 1.0, 0f33800000", 0x3f800001},
      {"sub.rz.f32 %r0, 1.0, 0f00000001", 0x3f7fffff},
      {"div.rm.f32 %r0, 1.0, 3.0", 0x3eaaaaaa},
      {"div.rp.f64 %d0, 1.0, 3.0", 0x3fd5555555555556},
      {"fma.rn.f32 %r0, 0f3f800001, 0f3f800001, 0fbf800002", 0x28800000},
      {"fma.rm.f32 %r0, 0f3f800001, 0fbf800001, 0.0", 0xbf800003},
      {"mul.f32 %r0, 0f00800000, 0.5", 0x00400000},
      {"mul.ftz.f32 %r0, 0f80800000, 0.5", 0x80000000},
      {"add.sat.f32 %r0, 0.75, 0.75", 0x3f800000},
      {"add.sat.f32 %r0, 0f7fc00000, 0.75", 0},
      {"sub.f32 %r0, 0f7f800000, 0f7f800000", 0x7fffffff},
      {"max.f32 %r0, 0f7fc00000, -1.0", 0xbf800000},
      {"max.f32 %r0, -1.0, 0f7fc00000", 0xbf800000},
      {"max.NaN.f32 %r0, 0f7fc00000, -1.0", 0x7fffffff},
      {"min.f32 %r0, 0.0, -0.0", 0x80000000},
      {"max.f64 %d0, -0.0, 0.0", 0},
      {"min.abs.f32 %r0, -3.0, 4.0, -2.0", 0x40000000},
      {"max.xorsign.abs.f32 %r0, -2.0, 1.0", 0xc0000000},
      {"fma.rn.f32x2 %d0, 0x400000003f800000, 0x4000000040000000, 0x3f80000000000000", 0x40a0000040000000},
      {"copysign.f32 %r0, -1.0, 2.0", 0xc0000000},
      {"ex2.approx.f32 %r0, 0fff800000", 0},
      {"ex2.approx.f32 %r0, -149.0", 1},
      {"ex2.approx.ftz.f32 %r0, -127.0", 0},
      {"ex2.approx.f32 %r0, 128.0", 0x7f800000},
      {"ex2.approx.f32 %r0, 0f7fc00000", 0x7fffffff},
      {"lg2.approx.f32 %r0, 0.0", 0xff800000},
      {"rsqrt.approx.f32 %r0, 4.0", 0x3f000000},
      {"rcp.approx.ftz.f32 %r0, 0f80000001", 0xff800000},
      {"sqrt.rn.f32 %r0, -1.0", 0x7fffffff},
      {"div.approx.f32 %r0, 0f7f000000, 0f7f000000", 0},
      {"div.full.f32 %r0, 0f7f000000, 0f7f000000", 0x3f800000},
      {"tanh.approx.f32 %r0, 0fff800000", 0xbf800000},
      {"cos.approx.f32 %r0, 0.0", 0x3f800000},
      {"testp.subnormal.f32 %p0, 0f00000001", 1},
      {"testp.finite.f64 %p0, 0d7ff0000000000000", 0},
  });
}

TEST(SimInstructions, Halves) {
  expect_rows({
      {"add.f16x2 %r0, 0x3c007bff, 0x3c007bff", 0x40007c00},
      {"mul.f16 %h0, 0x0400, 0x3800", 0x0200},
      {"mul.ftz.f16 %h0, 0x0400, 0x3800", 0},
      {"sub.sat.f16 %h0, 0x3c00, 0x4000", 0},
      {"neg.bf16x2 %r0, 0x00003f80", 0x8000bf80},
      {"fma.rn.relu.bf16 %h0, 0x3f80, 0xbf80, 0", 0},
      // 1.125 * 1.03125 lies midway between two values, so the tiny addend decides.
      {"fma.rn.bf16 %h0, 0x3f90, 0x3f84, 0x0080", 0x3f95},
      {"fma.rn.bf16 %h0, 0x3f90, 0x3f84, 0x8080", 0x3f94},
      {"max.f16x2 %r0, 0x7fff3c00, 0xbc004000", 0xbc004000},
      {"ex2.approx.f16x2 %r0, 0xfc004000", 0x00004400},
  });
}

TEST(SimInstructions, Comparisons) {
  expect_rows({
      {"setp.lt.s32 %p0, -1, 0", 1},
      {"setp.lt.u32 %p0, -1, 0", 0},
      {"setp.ge.s16 %p0, 0x8000, 0", 0},
      {"setp.ne.f32 %p0, 0f7fc00000, 1.0", 0},
      {"setp.neu.f32 %p0, 0f7fc00000, 1.0", 1},
      {"setp.eq.ftz.f32 %p0, 0f00000001, 0.0", 1},
      {"setp.nan.f64 %p0, 1.0, 2.0", 0},
      {"mov.pred %p2, 0; setp.lt.and.u32 %p1|%p2, 2, 1, !%p2; mov.pred %p0, %p2", 1},
      {"setp.lt.f16x2 %p1|%p2, 0x3c004000, 0x40003c00; not.pred %p1, %p1; and.pred %p0, %p1, %p2", 1},
      {"set.lt.u32.f32 %r0, 1.0, 2.0", 0xffffffff},
      {"set.lt.f32.s32 %r0, 1, 2", 0x3f800000},
      {"set.gt.f16x2.f16x2 %r0, 0x40003c00, 0x3c004000", 0x3c000000},
      {"slct.u32.f32 %r0, 1, 2, -0.0", 1},
  });
}

TEST(SimInstructions, Conversions) {
  expect_rows({
      {"cvt.s32.s8 %r0, 0x180", 0xffffff80},
      {"cvt.u64.s32 %d0, -1", ~U64{0}},
      {"cvt.s8.s32 %r0, 0x180", 0xffffff80},
      {"cvt.sat.u8.s32 %r0, -5", 0},
      {"cvt.sat.s16.u32 %h0, -1", 0x7fff},
      {"cvt.rn.f32.u32 %r0, -1", 0x4f800000},
      {"cvt.rz.f32.s64 %r0, 0x7fffffffffffffff", 0x5effffff},
      {"cvt.rni.s32.f32 %r0, 2.5", 2},
      {"cvt.rmi.s32.f32 %r0, -0.25", 0xffffffff},
      {"cvt.rzi.u32.f32 %r0, -3.0", 0},
      {"cvt.rzi.s32.f32 %r0, 3.0e9", 0x7fffffff},
      {"cvt.rzi.s32.f32 %r0, 0f7fc00000", 0},
      {"cvt.rzi.s64.f32 %d0, 0f7fc00000", U64{1} << 63},
      {"cvt.rpi.f32.f32 %r0, -0.5", 0x80000000},
      {"cvt.sat.f32.f32 %r0, 7.0", 0x3f800000},
      {"cvt.rz.f32.f64 %r0, 1.0e300", 0x7f7fffff},
      {"cvt.rn.f16.f32 %h0, 65520.0", 0x7c00},
      {"cvt.rn.satfinite.f16.f32 %h0, 65520.0", 0x7bff},
      {"cvt.rn.f16x2.f32 %r0, 1.0, -2.0", 0x3c00c000},
      {"cvt.rn.relu.bf16x2.f32 %r0, 1.0, -2.0", 0x3f800000},
      {"cvt.rn.bf16.f32 %h0, 0f3f818000", 0x3f82},
      {"cvt.rz.bf16.f32 %h0, 0f3f81ffff", 0x3f81},
      {"cvt.rna.tf32.f32 %r0, 0f3f801000", 0x3f802000},
      {"cvt.rn.tf32.f32 %r0, 0f3f801000", 0x3f800000},
      {"cvt.rn.satfinite.e4m3x2.f32 %h0, 1000.0, -0.001953125", 0x7e81},
      {"cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7fc00000, 17.0", 0x7f58},
      {"cvt.rn.satfinite.e4m3x2.f16x2 %h0, 0x3c00fc00", 0x38fe},
      {"cvt.rn.f16x2.e4m3x2 %r0, 0x7e81", 0x5f009800},
      {"cvt.rn.f16x2.e5m2x2 %r0, 0x7c3c", 0x7c003c00},
  });
}

// The two sets of conversions share no code.
TEST(SimFloatFormats, FastConversionsEqualExactOnes) {
  const auto same = [](float fast, double exact) {
    return std::bit_cast<U32>(canonical(fast)) == kSingle.encode(exact);
  };
  for (U32 bits = 0; bits < 0x10000; ++bits) {
    ASSERT_TRUE(same(half_to_float(bits), kHalf.decode(bits))) << bits;
    ASSERT_TRUE(same(bfloat_to_float(bits), kBfloat.decode(bits))) << bits;
    ASSERT_TRUE(same(e4m3_to_float(bits), kE4m3.decode(bits & 0xff))) << bits;
    for (const U32 low : {0x0U, 0xfffU, 0x1000U, 0x1001U, 0x3000U, 0x7fffU, 0x8000U, 0x8001U}) {
      const auto value = std::bit_cast<float>(bits << 16 | low);
      ASSERT_EQ(float_to_half(value), kHalf.encode(value)) << value;
      ASSERT_EQ(float_to_bfloat(value), kBfloat.encode(value)) << value;
    }
  }
}

TEST(SimFloatFormats, PowerOfTwoIsWithinOneUnit) {
  for (int step = -150'000; step < 128'000; ++step) {
    const float exponent = static_cast<float>(step) / 1000;
    const auto exact = static_cast<float>(std::exp2(static_cast<double>(exponent)));
    ASSERT_LE(std::abs(std::bit_cast<S32>(power_of_two(exponent)) - std::bit_cast<S32>(exact)), 1) << exponent;
  }
}

}  // namespace
}  // namespace kernelgen::sim
