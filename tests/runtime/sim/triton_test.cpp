// Triton's PTX pins the layouts of mma and ldmatrix, and the meaning of cp.async's groups.

#include <random>

#include "runtime/sim/ptx/type.h"
#include "support/files.h"
#include "tests/runtime/sim/rig.h"
#include "tests/support/helpers.h"

namespace kernelgen::sim {
namespace {

using testing::HasSubstr;

constexpr int kSide = 32;
constexpr int kDepth = 320;

struct Product {
  std::string fixture;
  std::string element;
  std::string target;
  bool b_is_transposed;
  std::vector<std::string> instructions;

  std::string ptx() const { return read_file(formatted("{}/{}.ptx", KERNELGEN_FIXTURES, fixture)); }
};

struct Matrix {
  std::vector<double> values;
  std::vector<U8> bytes;

  // Small whole numbers are exact in every type, and so are their sums. Fractions make the rounding matter.
  Matrix(const Type& type, unsigned seed, double unit) {
    std::mt19937 random(seed);
    for (int index = 0; index < kSide * kDepth; ++index) {
      const U64 bits = type.format->encode((static_cast<int>(random() % 17) - 8) * unit);
      values.push_back(type.format->decode(bits));
      for (int byte = 0; byte < type.bytes(); ++byte) bytes.push_back(static_cast<U8>(bits >> (8 * byte)));
    }
  }
};

std::vector<float> simulate(const Product& product, const Matrix& a, const Matrix& b) {
  const ScopedDevice device(product.target);
  const std::string ptx = product.ptx();
  const int shared_bytes = std::stoi(ptx.substr(ptx.find("shared bytes:") + std::strlen("shared bytes:")));
  std::vector<float> c(std::size_t{kSide} * kSide);
  std::array buffers = {buffer_of("a", a.bytes, DeclaredBuffer::Use::kRead),
                        buffer_of("b", b.bytes, DeclaredBuffer::Use::kRead),
                        buffer_of("c", c, DeclaredBuffer::Use::kScratch)};
  int depth = kDepth;
  U64 no_scratch = 0;
  std::array<void*, 6> arguments = {&buffers[0].address, &buffers[1].address, &buffers[2].address, &depth,
                                    &no_scratch,         &no_scratch};
  driver().declare_buffers(buffers);
  take_counters();
  must(driver().launch_kernel(load_function(ptx, "product"), 1, 1, 1, 64, 1, 1, shared_bytes, nullptr, arguments.data(),
                              nullptr));
  return c;
}

std::vector<float> multiply(const Product& product, const Matrix& a, const Matrix& b) {
  std::vector<float> c;
  for (int row = 0; row < kSide; ++row) {
    for (int column = 0; column < kSide; ++column) {
      double sum = 0;
      for (int k = 0; k < kDepth; ++k) {
        sum +=
            a.values[row * kDepth + k] * b.values[product.b_is_transposed ? column * kDepth + k : k * kSide + column];
      }
      c.push_back(static_cast<float>(sum));
    }
  }
  return c;
}

class SimTriton : public testing::TestWithParam<Product> {};

TEST_P(SimTriton, FixtureHasTheInstructionsThatItPins) {
  const std::string ptx = GetParam().ptx();
  for (const std::string& instruction : GetParam().instructions) EXPECT_THAT(ptx, HasSubstr(instruction));
  for (const char* instruction :
       {"ldmatrix.sync.aligned.m8n8.x4.shared", "cp.async.cg", "cp.async.commit_group", "cp.async.wait_group"}) {
    EXPECT_THAT(ptx, HasSubstr(instruction));
  }
}

TEST_P(SimTriton, ProductIsExact) {
  const Matrix a(*find_type(GetParam().element), 1, 1);
  const Matrix b(*find_type(GetParam().element), 2, 1);
  EXPECT_EQ(simulate(GetParam(), a, b), multiply(GetParam(), a, b));
  EXPECT_EQ(take_counters().mma_flops, 2U * kSide * kSide * kDepth);
}

TEST_P(SimTriton, PortableCodeGivesTheSameBits) {
  const Matrix a(*find_type(GetParam().element), 1, 0.37);
  const Matrix b(*find_type(GetParam().element), 2, 1.13);
  const std::vector<float> usual = simulate(GetParam(), a, b);
  const ScopedVariable portable("KERNELGEN_SIM_PORTABLE", "1");
  EXPECT_EQ(simulate(GetParam(), a, b), usual);
}

INSTANTIATE_TEST_SUITE_P(
    Fixtures, SimTriton,
    testing::Values(Product{"f16_nn", "f16", "sm_80", false, {"m16n8k16.row.col.f32.f16.f16.f32", "m8n8.x4.trans"}},
                    Product{"bf16_nt", "bf16", "sm_80", true, {"m16n8k16.row.col.f32.bf16.bf16.f32"}},
                    Product{"tf32_nt", "f32", "sm_80", true, {"m16n8k8.row.col.f32.tf32.tf32.f32"}},
                    Product{"e4m3_nt", "e4m3", "sm_89", true, {"m16n8k32.row.col.f32.e4m3.e4m3.f32"}}),
    [](const auto& each) { return each.param.fixture; });

TEST(SimMatrix, TruncatesByTarget) {
  struct Case {
    std::string type;
    U32 a;  // in every element
    U32 b;
    U32 start;
    U32 on_ampere;
    U32 on_hopper;
  };
  for (const auto& [type, a, b, start, on_ampere, on_hopper] : std::vector<Case>{
           {"f16", 0x0c00, 0x0800, 0x3f80'0000, 0x3f80'0000, 0x3f80'0004},  // 1 + 16 x 2^-25
           {"f16", 0x0e00, 0x8c00, 0x3fc0'0000, 0x3fbf'fff8, 0x3fbf'fff4},  // 1.5 - 16 x 1.5 x 2^-24
           {"f16", 0x3fff, 0x3fff, 0x3fff'ffff, 0x4283'e000, 0x4283'e001},  // a sum beyond 31 bits
           {"bf16", 0x1c80, 0x1c80, 0, 0x2000, 0x2000},                     // 16 x 2^-140 is subnormal
           {"bf16", 0x7e80, 0xbf80, 0, 0xff80'0000, 0xff80'0000},           // 16 x -2^126 overflows
           {"bf16", 0x7f80, 0, 0, 0x7fff'ffff, 0x7fff'ffff},                // infinity x 0
       }) {
    const std::string body = formatted(
        "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32 {{%r0, %r1, %r2, %r3}}, {{{1}, {1}, {1}, {1}}}, {{{2}, "
        "{2}}}, "
        "{{{3}, {3}, {3}, {3}}};",
        type, a * 0x10001, b * 0x10001, start);
    EXPECT_THAT(results_of({.body = body, .target = "sm_80"}), testing::Each(on_ampere)) << body;
    EXPECT_THAT(results_of({.body = body, .target = "sm_90"}), testing::Each(on_hopper)) << body;
  }
}

// This pins the short shape by the long one, which Triton pins.
TEST(SimMatrix, TwoShortStepsEqualOneLongOne) {
  const std::string operands =
      "mad.lo.u32 %r4, %t, 0x70031, 0x3c003800; add.u32 %r5, %r4, 0x1000200;"
      "add.u32 %r6, %r4, 0x3000100; add.u32 %r7, %r4, 0x2000500;";
  const std::string digest = "mad.lo.u32 %r0, %r1, 3, %r0; mad.lo.u32 %r0, %r2, 5, %r0; mad.lo.u32 %r0, %r3, 7, %r0;";
  const std::string types = ".row.col.f32.f16.f16.f32 {%r0, %r1, %r2, %r3}, ";
  const std::string mma = "mma.sync.aligned.m16n8k";
  EXPECT_EQ(results_of({operands + mma + "8" + types + "{%r4, %r5}, {%r7}, {0, 0, 0, 0};" + mma + "8" + types +
                        "{%r6, %r7}, {%r5}, {%r0, %r1, %r2, %r3};" + digest}),
            results_of({operands + mma + "16" + types + "{%r4, %r5, %r6, %r7}, {%r7, %r5}, {0, 0, 0, 0};" + digest}));
}

}  // namespace
}  // namespace kernelgen::sim
