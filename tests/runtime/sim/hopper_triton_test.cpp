// Triton's and CuTe's PTX pins wgmma's fragments and descriptors, TMA's swizzles and stmatrix, and shows that the
// checks let a sound pipeline pass.

#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <sstream>

#include "runtime/sim/ptx/type.h"
#include "support/files.h"
#include "tests/runtime/sim/rig.h"
#include "tests/support/helpers.h"

namespace kernelgen::sim {
namespace {

using testing::HasSubstr;

struct Matrix {
  const Type& type;
  U32 rows;
  U32 columns;
  std::vector<U8> bytes;

  Matrix(std::string_view element, U32 row_count, U32 column_count, double unit)
      : type(*find_type(element)), rows(row_count), columns(column_count) {
    static std::mt19937 random(std::mt19937::default_seed);  // NOLINT(*-msc*, bugprone-random*)
    for (U32 index = 0; index < rows * columns; ++index) {
      const U64 bits = type.format->encode((static_cast<int>(random() % 7) - 3) * unit);
      for (int byte = 0; byte < type.bytes(); ++byte) bytes.push_back(static_cast<U8>(bits >> (8 * byte)));
    }
  }

  double at(U32 row, U32 column) const {
    U64 bits = 0;
    std::memcpy(&bits, &bytes[(std::size_t{row} * columns + column) * type.bytes()], type.bytes());
    return type.format->decode(bits);
  }
};

std::string fixture(const std::string& name) {
  return read_file(formatted("{}/hopper/{}.ptx", KERNELGEN_FIXTURES, name));
}

// The numbers after each of a fixture's comments with this label.
std::vector<std::istringstream> notes(const std::string& ptx, std::string_view label) {
  std::vector<std::istringstream> found;
  for (std::size_t at = ptx.find(label); at != std::string::npos; at = ptx.find(label, at + 1)) {
    found.emplace_back(ptx.substr(at + label.size(), 32));
  }
  return found;
}

CUtensorMap map_of(const Matrix& matrix, std::istringstream& note) {
  int swizzle = 0;
  MapSpec spec{device_address(matrix.bytes.data()),
               {matrix.columns, matrix.rows},
               {U64{matrix.columns} * matrix.type.bytes()},
               {0, 0}};
  note >> swizzle >> spec.box[0] >> spec.box[1];
  spec.swizzle = static_cast<CUtensorMapSwizzle>(swizzle);
  spec.type = matrix.type.bytes() == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  must(spec.encode(&map));
  return map;
}

// The kernel takes its matrices, of which the last is the output, and then one number.
CUresult launch(const std::string& ptx, const char* name, const std::vector<const Matrix*>& matrices, U32 number,
                U32 blocks = 1) {
  const ScopedDevice device("sm_90a");
  std::vector<std::istringstream> boxes = notes(ptx, "swizzle mode and box:");
  std::vector<DeclaredBuffer> buffers;
  std::deque<CUtensorMap> maps;
  std::vector<void*> arguments;
  U64 unused = 0;
  buffers.reserve(matrices.size());
  for (const Matrix* matrix : matrices) {
    buffers.push_back(
        buffer_of("matrix", matrix->bytes,
                  matrix == matrices.back() ? DeclaredBuffer::Use::kScratch : DeclaredBuffer::Use::kRead));
    if (boxes.empty()) {
      arguments.push_back(&buffers.back().address);
    } else {
      maps.push_back(map_of(*matrix, boxes.at(maps.size())));
      arguments.insert(arguments.end(), {&maps.back(), &unused, &unused, &unused, &unused});
    }
  }
  arguments.insert(arguments.end(), {&number, &unused, &unused});
  int shared_bytes = 0;
  notes(ptx, "shared bytes:").at(0) >> shared_bytes;
  CUfunction function = load_function(ptx, name);
  must(driver().function_set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
  driver().declare_buffers(buffers);
  take_counters();
  const U32 threads = ptx.find("setmaxnreg") == std::string::npos ? 128 : 256;
  return driver().launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, nullptr, arguments.data(),
                                nullptr);
}

constexpr U32 kRows = 64;
constexpr U32 kDepth = 512;

// A fixture's name gives the form of A and of B: the axis along shared memory's rows, and the swizzle.
struct Product {
  std::string name;
  std::string element;
  U32 columns;

  bool has(std::string_view part) const { return name.find(part) != std::string::npos; }
};

struct Operands {
  Product product;
  Matrix a;
  Matrix b;
  Matrix c;

  Operands(const Product& form, double unit)
      : product(form),
        a(form.element, form.has("_m") ? kDepth : kRows, form.has("_m") ? kRows : kDepth, unit),
        b(form.element, form.has("_n") ? kDepth : form.columns, form.has("_n") ? form.columns : kDepth, unit),
        c("f16", kRows, form.columns, 0) {}

  CUresult multiply(const std::string& ptx) const { return launch(ptx, "product", {&a, &b, &c}, kDepth); }

  double expected(U32 row, U32 column) const {
    const bool a_transposed = product.has("_m");
    const bool b_transposed = product.has("_n");
    double sum = 0;
    for (U32 k = 0; k < kDepth; ++k) {
      sum += (a_transposed ? a.at(k, row) : a.at(row, k)) * (b_transposed ? b.at(k, column) : b.at(column, k));
    }
    return product.has("registers") ? -sum : sum;
  }
};

class SimHopperTriton : public testing::TestWithParam<Product> {};

TEST_P(SimHopperTriton, ProductIsExact) {
  const Product& product = GetParam();
  const std::string ptx = fixture(product.name);
  EXPECT_THAT(ptx, HasSubstr(formatted("wgmma.mma_async.sync.aligned.m64n{}k", product.columns)));
  const char* const by_threads = product.has("cute") ? "setmaxnreg" : "cp.async.cg";
  EXPECT_THAT(ptx, HasSubstr(product.has("tma") ? "cp.async.bulk.tensor" : by_threads));
  EXPECT_EQ(ptx.find("}, {") != std::string::npos, product.has("registers"));
  const Operands operands(product, 1);
  must(operands.multiply(ptx));
  for (U32 index = 0; index < kRows * product.columns; ++index) {
    const U32 row = index / product.columns;
    ASSERT_EQ(operands.c.at(row, index % product.columns), operands.expected(row, index % product.columns)) << index;
  }
  const Counters counters = take_counters();
  EXPECT_EQ(counters.mma_flops, 2U * kRows * product.columns * kDepth);
  EXPECT_EQ(counters.mma_blocks, 1U);
}

TEST_P(SimHopperTriton, PortableCodeGivesTheSameBits) {
  const Operands operands(GetParam(), 0.37);
  must(operands.multiply(fixture(GetParam().name)));
  const std::vector<U8> usual = operands.c.bytes;
  const ScopedVariable portable("KERNELGEN_SIM_PORTABLE", "1");
  must(operands.multiply(fixture(GetParam().name)));
  EXPECT_EQ(operands.c.bytes, usual);
}

INSTANTIATE_TEST_SUITE_P(Fixtures, SimHopperTriton,
                         testing::Values(Product{"copy_k128_k128", "bf16", 32}, Product{"copy_k64_k64", "f16", 16},
                                         Product{"copy_k32_n32", "f16", 16}, Product{"copy_m128_n64", "bf16", 32},
                                         Product{"copy_registers_n128", "bf16", 256},
                                         Product{"copy_registers_n0", "f16", 8},
                                         Product{"copy_e4m3_registers_k128", "e4m3", 32},
                                         Product{"copy_tf32_k64_k64", "f32", 16}, Product{"tma_k128_k128", "bf16", 128},
                                         Product{"tma_registers_n128", "f16", 128}, Product{"tma_k32_n64", "bf16", 32},
                                         Product{"tma_m128_n0", "f16", 8}, Product{"tma_e4m3_k64_k64", "e4m3", 16},
                                         Product{"cute_k128_width80", "f16", 80},
                                         Product{"cute_k128_width96", "f16", 96}),
                         [](const auto& each) { return each.param.name; });

std::vector<double> attend(const Matrix& q, const Matrix& k, const Matrix& v, U32 row) {
  std::vector<double> output(v.columns);
  double total = 0;
  for (U32 key = 0; key <= row; ++key) {
    double score = 0;
    for (U32 channel = 0; channel < q.columns; ++channel) score += q.at(row, channel) * k.at(key, channel);
    total += std::exp2(score);
    for (U32 channel = 0; channel < v.columns; ++channel) output[channel] += std::exp2(score) * v.at(key, channel);
  }
  for (double& value : output) value /= total;
  return output;
}

// The last tiles reach past the tensors, so loads are filled and the store is clipped.
TEST(SimHopperTritonAttention, MatchesTheReference) {
  constexpr U32 kTokens = 150;
  const Matrix q("f16", kTokens, 64, 0.25);
  const Matrix k("f16", kTokens, 64, 0.25);
  const Matrix v("f16", kTokens, 64, 0.25);
  const Matrix out("f16", kTokens, 64, 0);
  must(launch(fixture("attention"), "attention", {&q, &k, &v, &out}, kTokens, 3));
  for (U32 row = 0; row < kTokens; ++row) {
    const std::vector<double> expected = attend(q, k, v, row);
    for (U32 channel = 0; channel < 64; ++channel) ASSERT_NEAR(out.at(row, channel), expected[channel], 1e-3) << row;
  }
}

TEST(SimHopperTritonBox, OfRankFourIsWhereOrdinaryLoadsExpectIt) {
  const ScopedDevice device("sm_90a");
  const std::string ptx = fixture("box");
  EXPECT_THAT(ptx, HasSubstr("swizzle mode and box: 3 64 8 1 2\n"));
  std::vector<U16> source(std::size_t{3} * 4 * 12 * 128);
  std::iota(source.begin(), source.end(), 0);
  const std::vector<U16> out(1024);
  std::array buffers = {buffer_of("source", source, DeclaredBuffer::Use::kRead),
                        buffer_of("out", out, DeclaredBuffer::Use::kScratch)};
  CUtensorMap map;
  must(MapSpec{buffers[0].address, {128, 12, 4, 3}, {256, 3072, 12288}, {64, 8, 1, 2}, CU_TENSOR_MAP_SWIZZLE_128B}
           .encode(&map));
  U64 one = 1;
  std::vector<void*> arguments(13, &one);
  arguments[0] = &map;
  arguments[9] = &buffers[1].address;
  driver().declare_buffers(buffers);
  must(driver().launch_kernel(load_function(ptx, "box"), 1, 1, 1, 128, 1, 1, 4096, nullptr, arguments.data(), nullptr));
  for (U32 index = 0; index < out.size(); ++index) {
    ASSERT_EQ(out[index], (((1 + index / 512) * 4 + 2) * 12 + 3 + index / 64 % 8) * 128 + 64 + index % 64) << index;
  }
}

TEST(SimHopperTritonFaults, EachWaitAndFenceOfAPipelineIsNeeded) {
  struct Omission {
    Product product;
    std::string instruction;
    std::string story;
  };
  const Product by_copy{"copy_k64_k64", "f16", 16};
  const Product by_tma{"tma_k32_n64", "bf16", 32};
  for (const Omission& omission :
       std::vector<Omission>{{by_copy, "cp.async.wait_group", "the destination of a cp.async"},
                             {by_copy, "fence.proxy.async", "missing proxy fence"},
                             {by_copy, "wgmma.fence", "missing wgmma.fence"},
                             {by_tma, "mbarrier.try_wait", "a wait for the mbarrier's phase"},
                             {by_tma, "wgmma.wait_group.sync.aligned 1", "the source of an asynchronous read"},
                             {by_tma, "wgmma.wait_group.sync.aligned 0", "reads an accumulator"},
                             {by_tma, "fence.proxy.async", "missing proxy fence"},
                             {by_tma, "cp.async.bulk.wait_group", "the block ends"}}) {
    std::istringstream lines(fixture(omission.product.name));
    std::string ptx;
    for (std::string line; std::getline(lines, line);) {
      if (line.find(omission.instruction) == std::string::npos) ptx += line + "\n";
    }
    EXPECT_EQ(Operands(omission.product, 1).multiply(ptx), CUDA_ERROR_LAUNCH_FAILED) << omission.instruction;
    EXPECT_THAT(driver().describe_fault(), HasSubstr(omission.story)) << omission.instruction;
  }
}

}  // namespace
}  // namespace kernelgen::sim
