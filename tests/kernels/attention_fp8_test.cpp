// Attention over an fp8 cache. Its products may be fp16 though the queries are bf16, and no result may show it.

#include <cmath>
#include <limits>

#include "tests/kernels/attention_specs.h"
#include "tests/kernels/placements.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::TensorSet;
using std::int64_t;

// Of fp8_attention().
constexpr int64_t kHead = 128;
constexpr int64_t kToken = 2 * kHead;

constexpr std::array kRoutes = {"kv=300+q=1,kv=9", "q=9,kv=100", "q=40,kv=50"};

// Replaces each element with change(value, vector, channel).
template <class Change>
void change_each(HostTensor& tensor, Change change) {
  std::vector<double> values = tensor.values();
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    values[index] = change(values[index], index / kHead, index % kHead);
  }
  tensor.write(0, values);
}

// Where a key of the first sequence starts in either cache.
int64_t start_of(const TensorSet& inputs, int64_t key) {
  return (inputs.at("block_table").get_integer(key / 16) * 16 + key % 16) * kToken;
}

// The first target converts with integer instructions, and only decode does so in registers.
class AttentionFp8 : public testing::TestWithParam<const char*> {
 protected:
  template <class Edit>
  void check_on_every_route(Edit edit) const {
    for (const char* workload : kRoutes) {
      SCOPED_TRACE(workload);
      TensorSet inputs = rig.random_inputs(workload);
      edit(inputs);
      rig.check(inputs);
    }
  }

  const Rig rig{fp8_attention(), {.target = GetParam(), .sm_count = 2}};
};

TEST_P(AttentionFp8, NoKernelSpills) { expect_no_spills(fp8_attention(), GetParam()); }

TEST_P(AttentionFp8, ALoneKeyGivesEveryValueExactly) {
  TensorSet inputs = rig.random_inputs("kv=1");
  HostTensor& values = inputs.at("v_cache");
  const int64_t start = start_of(inputs, 0);
  for (int byte = 0; byte < kToken; ++byte) values.data()[start + byte] = static_cast<std::byte>(byte);
  inputs.at("v_scale").write(0, std::array{1.0, 1.0});
  const HostTensor out = rig.check(inputs).tensors.at("out");
  for (int64_t index = 0; index < out.element_count(); ++index) {
    const int64_t kv_head = index / (4 * kHead);
    ASSERT_THAT(out.get(index), testing::NanSensitiveDoubleEq(values.get(start + kv_head * kHead + index % kHead)));
  }
}

TEST_P(AttentionFp8, NanInAKeySpoilsTheRowsThatSeeIt) {
  check_on_every_route([](TensorSet& inputs) {
    inputs.at("k_cache").set(start_of(inputs, 3) + 77, std::numeric_limits<double>::quiet_NaN());
  });
}

TEST_P(AttentionFp8, QueriesMayLieFarOutsideFp16) {
  for (const int exponent : {-110, -30, 30, 110}) {
    SCOPED_TRACE(exponent);
    check_on_every_route([&](TensorSet& inputs) {
      change_each(inputs.at("q"), [&](double value, int64_t row, int64_t) {
        return std::ldexp(value, exponent - static_cast<int>(row % 3));
      });
      inputs.at("k_scale").write(0, std::array{std::ldexp(1, -exponent), std::ldexp(1, -exponent)});
    });
  }
}

// The keys are zero in the channel where some rows are huge, so those rows' small values decide.
TEST_P(AttentionFp8, ARowMaySpanMoreThanFp16) {
  for (const int exponent : {24, 38, 120}) {
    SCOPED_TRACE(exponent);
    check_on_every_route([&](TensorSet& inputs) {
      change_each(inputs.at("k_cache"),
                  [](double value, int64_t, int64_t channel) { return channel == 70 ? 0 : value; });
      change_each(inputs.at("q"), [&](double value, int64_t row, int64_t channel) {
        return channel == 70 && row % 3 == 0 ? std::ldexp(1, exponent) : value;
      });
    });
  }
}

TEST_P(AttentionFp8, AQueryThatIsNotFiniteSpoilsItsRowAlone) {
  for (const double special : {std::numeric_limits<double>::infinity(), std::numeric_limits<double>::quiet_NaN()}) {
    TensorSet inputs = rig.random_inputs("kv=300");
    const HostTensor clean = rig.run(inputs).tensors.at("out");
    inputs.at("q").set(kHead + 5, special);
    const HostTensor out = rig.run(inputs).tensors.at("out");
    for (int64_t index = 0; index < out.element_count(); ++index) {
      ASSERT_TRUE(index / kHead == 1 ? std::isnan(out.get(index)) : out.get(index) == clean.get(index)) << index;
    }
  }
}

// The first key's logit is 18, and it has no value. The others' weights are below fp16's range unless they are raised.
TEST_P(AttentionFp8, SmallWeightsCount) {
  check_on_every_route([](TensorSet& inputs) {
    const int64_t sink = start_of(inputs, 0) / kToken;
    change_each(inputs.at("q"), [](double, int64_t, int64_t channel) { return channel == 0 ? std::sqrt(kHead) : 0; });
    change_each(inputs.at("k_cache"), [&](double, int64_t vector, int64_t) { return vector / 2 == sink ? 18 : 0; });
    change_each(inputs.at("v_cache"), [&](double, int64_t vector, int64_t) { return vector / 2 == sink ? 0 : 448; });
    inputs.at("k_scale").write(0, std::array{1.0, 1.0});
    inputs.at("v_scale").write(0, std::array{1e4, 1e4});
  });
}

TEST_P(AttentionFp8, TheScaleOfValuesMayLieAtEitherEndOfFp32) {
  for (const double scale : {1e36, 3e-40}) {
    SCOPED_TRACE(scale);
    check_on_every_route([&](TensorSet& inputs) {
      change_each(inputs.at("v_cache"), [](double value, int64_t, int64_t) { return 100 + value / 16; });
      inputs.at("v_scale").write(0, std::array{scale, scale / 2});
    });
  }
}

TEST_P(AttentionFp8, EightBytesOfAlignmentAreEnough) {
  const harness::Sizes dense = {16 * kToken, kToken, kHead, 1};
  for (const char* workload : kRoutes) {
    const TensorSet inputs = rig.random_inputs(workload);
    check_placed(rig, inputs, {{{"k_cache", 8, dense}}, {{"v_cache", 0, {16 * kToken + 8, kToken, kHead, 1}}}});
    check_placed(rig, inputs,
                 {{{"k_cache", 0, {17 * kToken, kToken + 8, kHead, 1}}},
                  {{"v_cache", 0, {17 * kToken, kToken + 16, kHead + 8, 1}}}});
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, AttentionFp8, testing::Values("sm_80", "sm_90a", "sm_100"),
                         [](const auto& target) { return target.param; });

}  // namespace
}  // namespace kernelgen
