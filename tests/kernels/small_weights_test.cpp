// fp16 softmax weights far below that of a sink: the first key, which takes nearly all attention and has no value.

#include "tests/kernels/attention_specs.h"
#include "tests/kernels/rig.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::TensorSet;
using testing::Contains;

// Moves the values to a mean of `size`, so that their sum is large however little each one weighs.
void enlarge(HostTensor& tensor, double size) {
  std::vector<double> values = tensor.values();
  for (double& value : values) value = size * (value + 1);
  tensor.write(0, values);
}

// Sets one channel of every vector.
void set_channel(HostTensor& tensor, std::int64_t channel, double value) {
  for (std::int64_t index = channel; index < tensor.element_count(); index += tensor.sizes().back()) {
    tensor.set(index, value);
  }
}

// Channel 0 gives the sink a logit of `gap`, and the others give each key one of about 0 +- 1.
TensorSet with_sink(const Rig& rig, std::string_view workload, double gap, double value_size) {
  constexpr int kHeadDim = 64;
  TensorSet inputs = rig.random_inputs(workload);
  HostTensor& k = inputs.at("k");
  set_channel(inputs.at("q"), 0, 8);
  set_channel(k, 0, 0);
  enlarge(inputs.at("v"), value_size);
  for (std::int64_t index = 0; index < k.stride(0); ++index) {
    k.set(index, index % kHeadDim == 0 ? gap : 0);
    inputs.at("v").set(index, 0);
  }
  return inputs;
}

TEST(SmallWeights, CountInEveryAttentionKernel) {
  for (const char* target : {"sm_80", "sm_90a"}) {
    const Rig rig(bidirectional_attention(), {.target = target, .sm_count = 1});
    for (const auto& [q_len, kernel] :
         {std::pair{1, "attention_decode"}, std::pair{17, "attention_extend"}, std::pair{70, "attention_prefill"}}) {
      for (const double gap : {16.0, 24.0}) {
        SCOPED_TRACE(formatted("{} on {} with a gap of {}", kernel, target, gap));
        const TensorSet inputs = with_sink(rig, formatted("q={},kv=2000", q_len), gap, 5000);
        EXPECT_THAT(rig.check(inputs, {0, q_len == 70 ? 1 : 0}).kernels, Contains(kernel));
      }
    }
  }
}

TEST(SmallWeights, AddUpOver128KKeys) {
  const Rig rig(bidirectional_attention(), {.sm_count = 1});
  rig.check(with_sink(rig, "q=1,kv=128k", 17.5, 1));
}

// At such logits the reference score cannot be placed exactly, and the peak's weight must not overflow.
TEST(SmallWeights, LeaveRoomForAPeakAtAnyScale) {
  const Rig rig(bidirectional_attention());
  for (const double query : {1e3, 1e4, 2e4, 4e4, 6e4}) {
    for (const double peak : {-6e4, -3e4, 2e4, 3e4, 6e4}) {
      TensorSet inputs = rig.random_inputs("q=1,kv=70");
      HostTensor& q = inputs.at("q");
      q.write(0, std::vector(q.element_count(), 0.0));
      set_channel(q, 0, query);
      set_channel(inputs.at("k"), 0, peak);
      rig.check(inputs);
    }
  }
}

// The first rotary channel gives the sink its logit. On sm_90a, 64 heads get wgmma.
TEST(SmallWeights, CountInMla) {
  constexpr int kRank = 512;
  for (const auto& [heads, target] : {std::pair(16, "sm_80"), std::pair(64, "sm_90a")}) {
    const Rig rig(
        formatted(R"({{"op": "mla", "dtype": "fp16", "num_heads": {}, "scale": 0.001, "page_size": 64}})", heads),
        {.target = target, .sm_count = 1});
    for (const int q_len : {1, 9}) {
      SCOPED_TRACE(formatted("{} tokens on {}", q_len, target));
      TensorSet inputs = rig.random_inputs(formatted("q={},kv=640", q_len));
      HostTensor& cache = inputs.at("kv_cache");
      enlarge(cache, 20);
      set_channel(cache, kRank, 0);
      set_channel(inputs.at("q"), kRank, 100);
      std::vector<double> sink(cache.size(2));
      sink[kRank] = 170;
      cache.write(inputs.at("block_table").get_integer(0) * cache.stride(0), sink);
      rig.check(inputs);
    }
  }
}

}  // namespace
}  // namespace kernelgen
