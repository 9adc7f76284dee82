#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "tests/kernels/rig.h"
#include "tests/support/helpers.h"

// The specs that several tests share, since each new one costs a set of compiles, and the planner's three routes.
namespace kernelgen {

inline std::string kda_spec(std::string_view fields, std::string_view more_fields = "") {
  return formatted(R"({{"op": "kda", {}, {}}})", fields, more_fields);
}

// Two of Kimi-Linear's heads.
inline constexpr std::string_view kKimiLayer =
    R"("num_heads": 2, "head_dim": 128, "state_layout": "vk", "conv_width": 4, "output_norm": "sigmoid")";
// Gated DeltaNet, and the other choice for most of Kimi's.
inline constexpr std::string_view kGatedDeltaLayer =
    R"("dtype": "fp16", "num_heads": 2, "num_v_heads": 4, "head_dim": 64, "v_head_dim": 128, "state_layout": "kv",
       "decay": "head", "beta": "double_sigmoid", "conv_width": 3, "output_norm": "silu", "norm_eps": 1e-6)";
// The recurrence alone, on operands that a test can set.
inline constexpr std::string_view kBareRecurrence =
    R"("num_heads": 2, "head_dim": 64, "state_layout": "kv", "qk_l2norm": false, "gate": "given", "beta": "given")";
// What needs the most registers: precise chunks and checkpoints, at head size 128.
inline constexpr std::string_view kCheckpointedLayer =
    R"("num_heads": 1, "num_v_heads": 2, "head_dim": 128, "state_layout": "kv", "conv_width": 4,
       "output_norm": "sigmoid", "beta": "double_sigmoid", "checkpoint_tokens": 64)";
inline constexpr std::string_view kSpeculative = R"("speculative": true)";

// These steer any batch of at least 100 tokens, in sequences of at least 16 on average.
struct KdaRoute {
  std::string_view first_kernel;
  int sm_count;
  harness::LengthHints hints;
  bool spreads = false;  // as if tuning had chosen to split whatever can be

  RigOptions options(std::string_view target = "sm_90a") const {
    return {.target = target, .sm_count = sm_count, .choices = spreads ? Choices{{"route", "spread"}} : Choices{}};
  }
};

inline constexpr KdaRoute kDecodeRoute{"kda_decode", 132, {.max_q_len = 1}};
inline constexpr KdaRoute kFusedRoute{"kda_fused", 1, {.max_q_len = 8}};
inline constexpr KdaRoute kMultiKernelRoute{"kda_summarise", 132, {}, true};
inline constexpr std::array kKdaRoutes = {kDecodeRoute, kFusedRoute, kMultiKernelRoute};

inline constexpr std::string_view kKdaBatch = "q=2+q=83+q=0+q=1+q=33,pad=3";

// A real GPU's SMs are not a test's to choose, so there the planner may take another route.
inline void expect_route(const harness::StagedCall& staged, const KdaRoute& route) {
  if (testing_on_gpu()) return;
  EXPECT_EQ(staged.report().launches.at(0).kernel.kernel->name, route.first_kernel);
}

// A rig whose calls all take one route.
class RoutedRig : public Rig {
 public:
  RoutedRig(std::string_view spec_json, const KdaRoute& route, std::string_view target = "sm_90a")
      : Rig(spec_json, route.options(target)), route_(route) {}

  const KdaRoute& route() const { return route_; }

  // `tensors` holds the outputs too.
  void run_in_place(harness::TensorSet& tensors) const {
    harness::StagedCall staged = stage(tensors, route_.hints);
    expect_route(staged, route_);
    staged.run();
  }

  void check_on_route(const harness::TensorSet& inputs) const {
    const Outcome outcome = check(inputs, route_.hints);
    if (testing_on_gpu()) return;
    EXPECT_EQ(outcome.kernels.at(0), route_.first_kernel);
  }

 private:
  KdaRoute route_;
};

template <class Test>
void on_every_route(std::string_view spec_json, Test test) {
  for (const KdaRoute& route : kKdaRoutes) {
    SCOPED_TRACE(route.first_kernel);
    test(RoutedRig(spec_json, route));
  }
}

inline harness::HostTensor int32_vector(const std::vector<double>& values) {
  return {DType::kInt32, {std::ssize(values)}, values};
}

}  // namespace kernelgen
