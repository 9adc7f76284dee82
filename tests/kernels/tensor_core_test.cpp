// The simulator's mma and wgmma give the bits of a plain statement of the rounding rule, and of the GPU under test.

#include <bit>
#include <cmath>

#include "runtime/sim/ptx/float_format.h"
#include "tests/kernels/own_kernel.h"
#include "tests/kernels/rig.h"
#include "tests/support/helpers.h"
#include "tools/reference/random.h"

namespace kernelgen {
namespace {

using sim::FloatFormat;
using sim::U32;
using Words = std::vector<U32>;

// Each block multiplies A [64, 8 words] by B [8, 8 words], and adds C [64, 8].
constexpr std::size_t kRows = 64;
constexpr std::size_t kWidth = 8;
constexpr unsigned kBlocks = 80;

struct InputType {
  std::string_view name;
  int bits;
  FloatFormat format;  // of its top bits
  int unused_bits = 0;
};

constexpr std::array kTypes = {InputType{"bf16", 16, sim::kBfloat}, InputType{"f16", 16, sim::kHalf},
                               InputType{"e4m3", 8, sim::kE4m3}, InputType{"tf32", 32, sim::kTensorFloat, 13}};

struct Form {
  InputType type;
  bool wgmma;
  int words;  // along k: 8, or 4 for the short mma

  int depth() const { return words * 32 / type.bits; }
  std::string name() const { return formatted("{} {} k{}", wgmma ? "wgmma" : "mma", type.name, depth()); }

  std::string instruction() const {
    if (!wgmma) {
      return formatted(
          "mma.sync.aligned.m16n8k{0}.row.col.f32.{1}.{1}.f32 {{%0, %1, %2, %3}}, {2}, {{%0, %1, %2, %3}};", depth(),
          type.name, words == 8 ? "{%4, %5, %6, %7}, {%8, %9}" : "{%4, %5}, {%8}");
    }
    return formatted(
        "fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;"
        "wgmma.mma_async.sync.aligned.m64n8k{0}.f32.{1}.{1} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, %10, 1, 1, 1{2};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
        depth(), type.name, type.bits == 16 ? ", 0" : "");
  }

  KernelSource source() const {
    return {"product", "#define INSTRUCTION \"" + instruction() + "\"\n" + R"(
      extern "C" __global__ void product(const unsigned* a, const unsigned* b, float* c) {
        __shared__ __align__(128) unsigned right[64];
        const int thread = threadIdx.x, row = thread % 32 / 4, word = thread % 4;
        a += (blockIdx.x * 64 + thread / 32 * 16 + row) * 8 + word;
        b += blockIdx.x * 64;
        c += (blockIdx.x * 64 + thread / 32 * 16 + row) * 8 + 2 * word;
        if (thread < 64) right[thread / 4 % 2 * 32 + thread / 8 * 4 + word] = b[thread];
        const unsigned long long descriptor = __cvta_generic_to_shared(right) >> 4 | 8ULL << 16 | 16ULL << 32;
        asm volatile(INSTRUCTION : "+f"(c[0]), "+f"(c[1]), "+f"(c[64]), "+f"(c[65])
                     : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[row * 8 + word]), "r"(b[row * 8 + 4 + word]),
                       "l"(descriptor) : "memory");
      })"};
  }
};

std::vector<Form> forms_of(const Target& target) {
  std::vector<Form> forms;
  for (const InputType& type : kTypes) {
    if (type.bits == 8 && target.capability < 89) continue;
    for (const int words : {8, 4}) forms.push_back({type, false, words});
    if (target.has_wgmma()) forms.push_back({type, true, 8});
  }
  return forms;
}

int bias_of(const FloatFormat& format) { return (1 << (format.exponent_bits - 1)) - 1; }

// Each block has its own range of exponents: around 1, where sums underflow, or anywhere up to overflow.
class Operands {
 public:
  explicit Operands(const InputType& type) : type_(type) {
    for (unsigned block = 0; block < kBlocks; ++block) add_block(block);
  }

  U32 bits(const Words& matrix, std::size_t row, int k) const {
    const U32 word = matrix[row * kWidth + k * type_.bits / 32];
    return static_cast<U32>(word >> k * type_.bits % 32 & sim::low_bits(type_.bits));
  }
  // The k-th factors of one element of the result.
  std::array<double, 2> factors(std::size_t element, int k) const {
    const auto value = [&](U32 stored) { return type_.format.decode(stored >> type_.unused_bits); };
    return {value(bits(a, element / kWidth, k)),
            value(bits(b, element / (kRows * kWidth) * kWidth + element % kWidth, k))};
  }

  Words a;
  Words b;
  Words c;

 private:
  struct Spread {
    std::int64_t centre;
    std::int64_t reach;
    std::int64_t zeros_in_ten;
    bool not_finite;
    bool positive;
  };

  U32 draw(const FloatFormat& format, const Spread& spread) {
    const auto sign = static_cast<U32>(spread.positive ? 0 : random_.integer(0, 1) * format.sign_bit());
    if (random_.integer(0, 9) < spread.zeros_in_ten) return sign;
    if (spread.not_finite && random_.integer(0, 99) == 0)
      return sign | static_cast<U32>(random_.integer(0, 1) == 0 ? format.nan() : format.largest() + 1);
    const std::int64_t field = std::max<std::int64_t>(spread.centre + random_.integer(-spread.reach, spread.reach), 0);
    std::int64_t mantissa = random_.integer(0, (1 << format.mantissa_bits) - 1);
    if (field == 0) mantissa >>= random_.integer(0, format.mantissa_bits - 1);
    return sign | static_cast<U32>(std::min<sim::U64>(field << format.mantissa_bits | mantissa, format.largest()));
  }

  void add_rows(Words& matrix, std::size_t rows, const Spread& spread) {
    for (std::size_t index = 0; index < rows * kWidth; ++index) {
      auto word = static_cast<U32>(random_.integer(0, (1 << type_.unused_bits) - 1));
      for (int shift = type_.unused_bits; shift < 32; shift += type_.bits) word |= draw(type_.format, spread) << shift;
      matrix.push_back(word);
    }
  }

  void add_block(unsigned block) {
    const std::int64_t bias = bias_of(type_.format);
    std::int64_t left = random_.integer(0, 2 * bias);
    std::int64_t right = random_.integer(0, 2 * bias);
    if (block % 4 == 0) left = right = bias;
    if (block % 4 == 1) right = std::max<std::int64_t>(2 * bias - left - random_.integer(95, 155), 0);
    Spread spread{left, std::array{0, 1, 4, 12}[block / 4 % 4], std::array{0, 0, 3, 8, 0}[block / 16], block % 11 == 10,
                  block / 16 == 1};
    add_rows(a, kRows, spread);
    spread.centre = right;
    add_rows(b, kWidth, spread);
    spread = {left + right - 2 * bias + 127, std::array{1, 10, 30}[block % 3], 3, spread.not_finite, spread.positive};
    for (std::size_t index = 0; index < kRows * kWidth; ++index) {
      // Some accumulators cancel the first product.
      const auto [x, y] = factors(c.size(), 0);
      const bool cancels = index % 5 == 0 && std::fabs(x * y) < 0x1p127;
      c.push_back(cancels ? std::bit_cast<U32>(static_cast<float>(-x * y)) : draw(sim::kSingle, spread));
    }
  }

  InputType type_;
  harness::Random random_{5};
};

Words results_on(Device device, const Target& target, const Form& form, const Operands& operands) {
  const Driver& driver = *device.driver;
  const DeviceScope scope(device);
  CUfunction function = load_own_kernel(device, target, form.source());

  const harness::Stream stream(driver);
  harness::DeviceBuffer a(driver, operands.a.size() * sizeof(U32));
  harness::DeviceBuffer b(driver, operands.b.size() * sizeof(U32));
  harness::DeviceBuffer c(driver, operands.c.size() * sizeof(U32));
  a.upload(operands.a.data(), stream);
  b.upload(operands.b.data(), stream);
  c.upload(operands.c.data(), stream);
  std::array addresses = {a.data(), b.data(), c.data()};
  std::array<void*, 3> arguments = {&addresses[0], &addresses[1], &addresses[2]};
  driver.check(driver.launch_kernel(function, kBlocks, 1, 1, 128, 1, 1, 0, stream.get(), arguments.data(), nullptr),
               form.name());
  Words results(operands.c.size());
  c.download(results.data(), stream);
  stream.synchronize();
  return results;
}

Words simulated(const Target& target, const Form& form, const Operands& operands) {
  return results_on({&sim::driver(), sim::device_ordinal(target, 1)}, target, form, operands);
}

// The rule for one group of products, as docs/simulator.md states it.
struct Rule {
  int aligned_bits;
  int result_bits;
  int least_exponent;
  int least_input_exponent;

  float add(float start, const std::vector<std::array<double, 2>>& pairs) const {
    double plain = start;
    int exponent = start == 0 || !std::isfinite(start) ? least_exponent : std::max(std::ilogb(start), -126);
    for (const auto& [x, y] : pairs) {
      plain += x * y;
      if (x * y == 0 || !std::isfinite(plain)) continue;
      exponent = std::max(
          exponent, std::max(std::ilogb(x), least_input_exponent) + std::max(std::ilogb(y), least_input_exponent));
    }
    if (!std::isfinite(plain)) return static_cast<float>(plain);
    const auto cut = [](double value, int last_bit) {
      return std::ldexp(std::trunc(std::ldexp(value, -last_bit)), last_bit);
    };
    double sum = cut(start, exponent - aligned_bits);
    for (const auto& [x, y] : pairs) sum += cut(x * y, exponent - aligned_bits);
    if (std::fabs(sum) < std::ldexp(1.0, -126 - result_bits)) return 0;
    if (std::fabs(sum) >= 0x1p128) return sum > 0 ? INFINITY : -INFINITY;
    return static_cast<float>(cut(sum, std::max(std::ilogb(sum), -126) - result_bits));
  }
};

Words by_the_rule(const Target& target, const Form& form, const Operands& operands) {
  const bool before_hopper = target.capability < 90;
  const bool widened = form.type.bits == 8 && !form.wgmma && !before_hopper && target.capability < 120;
  Rule rule{before_hopper ? 24 : 25, 23, before_hopper ? -132 : -133, widened ? -14 : 1 - bias_of(form.type.format)};
  if (form.type.bits == 8 && (before_hopper || form.wgmma)) rule.aligned_bits = rule.result_bits = 13;
  const auto group_of = [&](int k) { return widened ? k % 4 / 2 : (before_hopper ? k * form.type.bits / 128 : 0); };
  Words results = operands.c;
  for (std::size_t element = 0; element < results.size(); ++element) {
    const auto start = std::bit_cast<float>(results[element]);
    std::vector<std::vector<std::array<double, 2>>> groups(group_of(form.depth() - 1) + 1);
    for (int k = 0; k < form.depth(); ++k) groups[group_of(k)].push_back(operands.factors(element, k));
    float sum = widened ? 0 : start;
    for (const auto& group : groups) sum = rule.add(sum, group);
    results[element] = std::bit_cast<U32>(sim::canonical(widened ? start + sum : sum));
  }
  return results;
}

void expect_same_bits(const Form& form, const Operands& operands, const Words& wanted, const Words& got) {
  constexpr int kMostShown = 3;
  int mismatches = 0;
  std::string shown;
  for (std::size_t element = 0; element < wanted.size(); ++element) {
    if (wanted[element] == got[element] || ++mismatches > kMostShown) continue;
    shown += formatted("\nwanted {:08x}, the simulator gives {:08x}, for {:a}", wanted[element], got[element],
                       std::bit_cast<float>(operands.c[element]));
    for (int k = 0; k < form.depth(); ++k) {
      const auto [x, y] = operands.factors(element, k);
      shown += x * y == 0 ? formatted(" + {:g} * {:g}", x, y) : formatted(" + {:a} * {:a}", x, y);
    }
  }
  EXPECT_EQ(mismatches, 0) << form.name() << ", of " << wanted.size() << shown;
}

class TensorCores : public testing::TestWithParam<const char*> {};

TEST_P(TensorCores, AreSimulatedByTheRule) {
  if (testing_on_gpu()) GTEST_SKIP() << "this tests the simulator alone";
  const Target& target = parse_target(GetParam());
  for (const Form& form : forms_of(target)) {
    if (target.capability != 80 && target.capability != 90 && form.type.bits != 8) continue;
    const Operands operands(form.type);
    const Words wanted = by_the_rule(target, form, operands);
    expect_same_bits(form, operands, wanted, simulated(target, form, operands));
    const ScopedVariable portable("KERNELGEN_SIM_PORTABLE", "1");
    expect_same_bits(form, operands, wanted, simulated(target, form, operands));
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, TensorCores, testing::Values("sm_80", "sm_89", "sm_90a", "sm_120"),
                         [](const auto& target) { return target.param; });

// An H100 gave +0 for each of these negative sums, where IEEE arithmetic gives -0.
TEST(TensorCoresOfAnH100, UnderflowToPositiveZero) {
  struct Record {
    bool wgmma;
    float start;
    std::vector<float> left;   // in units of 2^-110
    std::vector<float> right;  // in units of 2^-40
  };
  const std::vector<Record> records = {
      {false, 0.0F, {-0x1.758p0, 0x1.e5p0, 0x1.7c4p0, 0x1.0fcp0}, {-0x1.a4cp0, -0x1.a28p0, -0x1.47p0, 0x1.f1cp0}},
      {false, 0x1p-149F, {-0x1.198p0, 0x1.1fcp0, 0x1.a5p0, -0x1.9f8p0}, {0x1.dacp0, -0x1.7c4p0, 0x1.eap0, 0x1.908p0}},
      {true,
       -0x1p-149F,
       {-0x1.b1cp0, -0x1.b98p0, 0x1.f94p0, 0x1.f44p0, 0x1.c48p0, 0x1.714p0, -0x1.874p0, -0x1.aap0},
       {-0x1.a4cp0, -0x1.a28p0, -0x1.47p0, 0x1.f1cp0, -0x1.c1cp0, -0x1.86p0, -0x1.c5p0, 0x1.afcp0}},
  };
  Operands operands(kTypes.back());
  for (const auto& [wgmma, start, left, right] : records) {
    operands.c[0] = std::bit_cast<U32>(start);
    for (std::size_t k = 0; k < left.size(); ++k) {
      operands.a[k] = std::bit_cast<U32>(std::ldexp(left[k], -110));
      operands.b[k] = std::bit_cast<U32>(std::ldexp(right[k], -40));
    }
    const Form form{kTypes.back(), wgmma, static_cast<int>(left.size())};
    EXPECT_EQ(simulated(parse_target("sm_90a"), form, operands)[0], 0U) << form.name();
  }
}

TEST(TensorCoresOfTheGpu, GiveTheSimulatorsBits) {
  if (!testing_on_gpu()) GTEST_SKIP() << "this needs a GPU";
  const Rig rig(R"({"op": "merge_attention", "num_heads": 1, "head_dim": 8})");
  const Device gpu = rig.engine().device_for(rig.device());
  const Target& target = target_for_device(properties_of(gpu).capability);
  for (const Form& form : forms_of(target)) {
    const Operands operands(form.type);
    expect_same_bits(form, operands, results_on(gpu, target, form, operands), simulated(target, form, operands));
  }
}

}  // namespace
}  // namespace kernelgen
