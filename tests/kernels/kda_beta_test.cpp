// KDA with beta past 1, where rounding errors are not damped, and with beta in fp32.

#include <cmath>
#include <numeric>

#include "tests/kernels/kda_routes.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::TensorSet;

void fill(HostTensor& tensor, double value) { tensor.write(0, std::vector(tensor.element_count(), value)); }

void repeat_first_row(HostTensor& tensor) {
  std::vector<double> row(tensor.stride(0));
  tensor.read(0, row);
  for (std::int64_t token = 1; token < tensor.size(0); ++token) tensor.write(token * tensor.stride(0), row);
}

void widen_beta(TensorSet& inputs) {
  HostTensor& beta = inputs.at("beta");
  beta = HostTensor(DType::kFp32, beta.sizes(), beta.values());
}

// For a spec with no norm, no convolution and a given beta: sets each beta times its key's square.
void set_overshoot(TensorSet& inputs, double product) {
  widen_beta(inputs);
  const HostTensor& keys = inputs.at("k");
  std::vector<double> key(keys.size(2));
  for (std::int64_t index = 0; index < inputs.at("beta").element_count(); ++index) {
    keys.read(index * std::ssize(key), key);
    inputs.at("beta").set(index, product / std::inner_product(key.begin(), key.end(), key.begin(), 0.0));
  }
}

TEST(KdaBeta, MayReachTwoOnOneKeyWithNoDecay) {
  const std::string small = kda_spec(R"("num_heads": 2, "head_dim": 32, "state_layout": "vk", "conv_width": 4,
                                        "beta": "double_sigmoid", "checkpoint_tokens": 192)");
  for (const std::string& spec : {small, kda_spec(kGatedDeltaLayer)}) {
    on_every_route(spec, [&](const RoutedRig& rig) {
      // A logit of 30 gives exactly 2, and a gate of -30 no decay at all.
      for (const auto& [logit, gate] : {std::pair(8.0, -5.0), std::pair(30.0, -30.0)}) {
        SCOPED_TRACE(formatted("{} with a logit of {}", spec, logit));
        TensorSet inputs = rig.random_inputs(spec == small ? "q=2048" : "q=300");
        repeat_first_row(inputs.at("k"));
        if (logit == 8) repeat_first_row(inputs.at("v"));
        fill(inputs.at("beta"), logit);
        fill(inputs.at("g"), gate);
        rig.check_on_route(inputs);
      }
    });
  }
}

TEST(KdaBeta, MayStayAtTwoOnRandomKeys) {
  on_every_route(kda_spec(kBareRecurrence), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=1500");
    fill(inputs.at("g"), 0);
    set_overshoot(inputs, 2);
    rig.check_on_route(inputs);
  });
}

TEST(KdaBeta, UnderOneOvershootsOnLongKeys) {
  on_every_route(kda_spec(kBareRecurrence), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=500");
    HostTensor& keys = inputs.at("k");
    for (std::int64_t index = 0; index < keys.stride(0); ++index) keys.set(index, 4 * keys.get(index));
    repeat_first_row(keys);
    fill(inputs.at("g"), -1e-4);
    set_overshoot(inputs, 1.999);
    ASSERT_THAT(inputs.at("beta").values(), testing::Each(testing::Lt(1)));
    rig.check_on_route(inputs);
  });
}

TEST(KdaBeta, JustOverOneIsPreciseOnARepeatedKeyWithNewValues) {
  on_every_route(kda_spec(kBareRecurrence), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=512");
    repeat_first_row(inputs.at("k"));
    fill(inputs.at("g"), -1e-3);
    set_overshoot(inputs, 1.02);
    ASSERT_THAT(inputs.at("beta").values(), testing::Each(testing::Gt(1)));
    rig.check_on_route(inputs);
  });
}

// The largest chunks, on the least shared memory, go one to a round and have no second stage in the scan.
TEST(KdaBeta, MayPassOneAnywhereInABatch) {
  const std::string largest = kda_spec(R"("num_heads": 1, "num_v_heads": 2, "head_dim": 256, "state_layout": "vk",
                                          "gate": "given", "beta": "given", "conv_width": 4, "checkpoint_tokens": 128)");
  const auto check = [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=3+q=270+q=70,pad=1");
    for (const int token : {2, 67, 272, 273}) inputs.at("beta").set(2 * token, 3);
    inputs.at("beta").set(2 * 140 + 1, 3);
    rig.check_on_route(inputs);
  };
  on_every_route(kda_spec(kBareRecurrence), check);
  check(RoutedRig(largest, kFusedRoute, "sm_86"));
}

TEST(KdaBeta, CostsMoreOnlyInTheHeadsWhereItPassesOne) {
  if (testing_on_gpu()) GTEST_SKIP() << "only the simulator counts work";
  for (const KdaRoute& route : {kFusedRoute, kMultiKernelRoute}) {
    const RoutedRig rig(kda_spec(kBareRecurrence), route);
    TensorSet inputs = rig.random_inputs("q=256");
    const auto flops = [&] { return rig.check(inputs, route.hints).counters.value().mma_flops; };
    set_overshoot(inputs, 0.1);
    const auto least = flops();
    fill(inputs.at("beta"), 1);  // on keys that were rounded from a length of 1
    EXPECT_EQ(flops(), least);
    set_overshoot(inputs, 1.5);
    const auto most = flops();
    EXPECT_GT(most, least);
    for (int token = 0; token < 256; ++token) inputs.at("beta").set(2 * token, 0.1);
    EXPECT_EQ(2 * flops(), least + most);
  }
}

// From a state of zeros, one token with k = v = e0 leaves its beta in the state's corner.
TEST(KdaBeta, InFp32IsNotRounded) {
  const RoutedRig rig(kda_spec(kBareRecurrence), kDecodeRoute);
  TensorSet inputs = rig.random_inputs("q=1");
  widen_beta(inputs);
  for (const char* name : {"k", "v", "state", "state_indices"}) fill(inputs.at(name), 0);
  for (const char* name : {"k", "v"}) inputs.at(name).set(0, 1);
  inputs.at("beta").set(0, 0.6224593);
  EXPECT_EQ(rig.run(inputs).tensors.at("state").get(0), inputs.at("beta").get(0));
}

TEST(KdaBeta, InFp32TakesTheSameKernels) {
  on_every_route(kda_spec(kKimiLayer), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs(kKdaBatch);
    const Outcome narrow = rig.check(inputs, rig.route().hints);
    widen_beta(inputs);
    const Outcome wide = rig.run(inputs, rig.route().hints);
    EXPECT_EQ(wide.kernels, narrow.kernels);
    for (const char* name : {"out", "state"}) {
      EXPECT_TRUE(wide.tensors.at(name).bytes() == narrow.tensors.at(name).bytes()) << name;
    }
  });
}

}  // namespace
}  // namespace kernelgen
