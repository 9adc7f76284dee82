#include <set>

#include "codegen/implementation.h"
#include "codegen/kda/kernels.h"
#include "compiler/kernel.h"
#include "specs/shape_check.h"
#include "tests/codegen/any_size.h"
#include "tests/codegen/checked_plan.h"
#include "tests/specs/shapes.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using testing::ElementsAre;

Spec kda(std::string_view fields) { return parse_spec(formatted(R"({{"op": "kda", {}}})", fields)); }

Spec whole_layer(int heads, std::string_view more_fields = "") {
  return kda(formatted(
      R"("num_heads": {}, "head_dim": 128, "state_layout": "vk", "conv_width": 4, "output_norm": "sigmoid", {})", heads,
      more_fields));
}

// With each gate and convolution that changes the layout of shared memory.
std::vector<Spec> specs_of_every_size() {
  std::vector<Spec> specs;
  for (const int head_dim : {32, 64, 128, 256}) {
    for (const int v_head_dim : {32, 64, 128, 256}) {
      for (const char* fields : {"", R"("gate": "given")", R"("conv_width": 2, "output_norm": "silu")",
                                 R"("conv_width": 4, "output_norm": "silu", "gate": "given")", R"("beta": "given")",
                                 R"("conv_width": 4, "gate": "given", "beta": "given")"}) {
        specs.push_back(kda(formatted(R"("num_heads": 2, "head_dim": {}, "v_head_dim": {}, "state_layout": "kv", {})",
                                      head_dim, v_head_dim, fields)));
      }
    }
  }
  return specs;
}

TEST(KdaKernelSet, AreFiveAtMostAndFitForEveryPairOfHeadSizesOnEveryTarget) {
  for (const Spec& spec : specs_of_every_size()) {
    for (const Target& target : all_targets()) {
      SCOPED_TRACE(formatted("{} on {}", spec.canonical, target.name));
      const auto& layer = std::get<KdaSpec>(spec.op);
      const std::vector<GeneratedKernel> kernels = kernel_set(spec, target);
      ASSERT_THAT(kernels.size(), testing::AllOf(testing::Ge(2), testing::Le(5)));
      for (const GeneratedKernel& kernel : kernels) {
        ASSERT_LE(kernel.shared_bytes + kg::kda::head_weight_bytes(layer.head_dim, layer.v_head_dim),
                  target.max_shared_bytes);
        ASSERT_THAT(kernel.source.text, testing::Not(testing::HasSubstr(".stages = 0")));
      }
    }
  }
}

TEST(KdaKernelSet, HavePreciseChunksOnlyWhereATokenCanOvershoot) {
  const auto has_them = [](std::string_view fields) {
    const KdaKernels kernels{std::get<KdaSpec>(whole_layer(2, fields).op), default_target()};
    return kernels.fused().source.text.find("kMayOvershoot = true") != std::string::npos;
  };
  EXPECT_FALSE(has_them(""));
  for (const char* fields : {R"("beta": "given")", R"("beta": "double_sigmoid")", R"("qk_l2norm": false)"}) {
    EXPECT_TRUE(has_them(fields)) << fields;
  }
}

TEST(KdaKernelSet, EachFieldChangesTheCanonicalFormAndEveryKey) {
  std::vector<Spec> specs = {kda(R"("num_heads": 2, "head_dim": 64, "state_layout": "kv")"),
                             kda(R"("num_heads": 1, "num_v_heads": 2, "head_dim": 64, "state_layout": "vk")"),
                             kda(R"("num_heads": 2, "head_dim": 32, "v_head_dim": 64, "scale": 0.125,
                                    "state_layout": "vk")")};
  for (const char* fields : {"",
                             R"("dtype": "fp16")",
                             R"("num_v_heads": 4)",
                             R"("v_head_dim": 32)",
                             R"("state_dtype": "bf16")",
                             R"("scale": 0.12500002)",
                             R"("qk_l2norm": false)",
                             R"("gate": "given")",
                             R"("gate": "bounded")",
                             R"("gate": "bounded", "lower_bound": -4)",
                             R"("decay": "head")",
                             R"("beta": "double_sigmoid")",
                             R"("beta": "given")",
                             R"("conv_width": 2)",
                             R"("conv_width": 3)",
                             R"("output_norm": "sigmoid")",
                             R"("output_norm": "silu")",
                             R"("output_norm": "silu", "norm_eps": 1e-6)",
                             R"("speculative": true)",
                             R"("checkpoint_tokens": 64)",
                             R"("checkpoint_tokens": 128)"}) {
    specs.push_back(kda(formatted(R"("num_heads": 2, "head_dim": 64, "state_layout": "vk", {})", fields)));
  }
  std::set<std::string> forms;
  std::set<Digest> keys;
  for (const Spec& spec : specs) {
    EXPECT_TRUE(forms.insert(spec.canonical).second) << spec.canonical;
    for (const auto& kernel : kernel_set(spec, default_target())) {
      EXPECT_TRUE(keys.insert(kernel_key(kernel.source, default_target())).second) << spec.canonical;
    }
  }
}

// Returns the kernels that a call within random limits launches.
std::set<std::uint32_t> plan_random_shape(const Spec& spec, const Target& target, std::mt19937_64& random) {
  const Machine machine{target, static_cast<int>(any_size(random, 9))};
  const std::int64_t tokens = any_size(random, 18);
  const std::int64_t sequences = any_size(random, 12);
  const CallLimits limits{tokens + any_size(random, 8) - 1, sequences + any_size(random, 8) - 1, 0};
  CallShape shape = dense_shape(spec, {{"T", tokens}, {"B", sequences}, {"N", any_size(random, 20)}, {"S", 4}});
  shape.max_q_len = random() % 2 << random() % 20;
  return checked_plan(spec, machine, shape, limits);
}

TEST(KdaPlan, UsesTheWholeKernelSetAndNoMoreWithinTheWorkspaceBound) {
  std::mt19937_64 random(1);
  for (const Spec& spec : {whole_layer(12), whole_layer(16, R"("num_v_heads": 32, "decay": "head")"),
                           whole_layer(4, R"("v_head_dim": 256)"), whole_layer(32, R"("speculative": true)"),
                           kda(R"("num_heads": 1, "head_dim": 32, "state_layout": "kv")")}) {
    for (const Target& target : all_targets()) {
      SCOPED_TRACE(formatted("{} on {}", spec.canonical, target.name));
      std::set<std::uint32_t> used;
      for (int round = 0; round < 500; ++round) used.merge(plan_random_shape(spec, target, random));
      ASSERT_EQ(used.size(), kernel_set(spec, target).size());
      EXPECT_EQ(*used.rbegin(), used.size() - 1);
    }
  }
}

CallShape batch(const Spec& spec, std::int64_t tokens, std::int64_t sequences) {
  return dense_shape(spec, {{"T", tokens}, {"B", sequences}, {"N", 100}, {"S", 4}});
}

LaunchBlock plan(const Spec& spec, const CallShape& shape) { return plan_launch(spec, {default_target(), 132}, shape); }

std::vector<std::string> launched(const Spec& spec, const CallShape& shape) {
  const std::vector<GeneratedKernel> kernels = kernel_set(spec, default_target());
  std::vector<std::string> names;
  for (const KernelLaunch& launch : plan(spec, shape).launches) names.push_back(kernels.at(launch.kernel).source.name);
  return names;
}

TEST(KdaPlan, TakesOneLaunchForABatchOfPromptsOrOfDecodes) {
  const Spec spec = whole_layer(32);
  EXPECT_THAT(launched(spec, batch(spec, 2048, 8)), ElementsAre("kda_fused"));
  EXPECT_THAT(launched(spec, batch(spec, 16, 16)), ElementsAre("kda_decode"));
  EXPECT_EQ(plan(spec, batch(spec, 2048, 8)).workspace_bytes, 0);
}

TEST(KdaPlan, SplitsOnlyWhereALongSequenceCouldLeaveSmsIdle) {
  const auto splits = [](int heads, std::int64_t tokens, std::int64_t sequences, std::int64_t hint) {
    const Spec spec = whole_layer(heads);
    CallShape shape = batch(spec, tokens, sequences);
    shape.max_q_len = hint;
    std::vector<std::string> names = launched(spec, shape);
    std::erase(names, "kda_decode");
    EXPECT_THAT(names, testing::AnyOf(ElementsAre("kda_fused"), ElementsAre("kda_summarise", "kda_join", "kda_fused")));
    EXPECT_EQ(plan(spec, shape).workspace_bytes != 0, names.size() > 1);
    return names.size() > 1;
  };
  EXPECT_TRUE(splits(16, 8192, 1, 0));
  EXPECT_TRUE(splits(16, 8192 + 63, 64, 0));
  EXPECT_TRUE(splits(16, 2048, 64, 0));
  EXPECT_TRUE(splits(16, 1024 + 7, 8, 0));
  EXPECT_FALSE(splits(16, 2048, 8, 0));
  EXPECT_FALSE(splits(16, 8192 + 63, 64, 256));
  EXPECT_FALSE(splits(16, 16384, 8, 2048));
  EXPECT_FALSE(splits(16, 4096, 4, 1024));  // since DRAM would bound the parts
  EXPECT_FALSE(splits(16, 200, 1, 0));
  EXPECT_FALSE(splits(96, 8192, 1, 0));
}

TEST(KdaPlan, DecodeHasABlockForEachValueHeadAndNoWorkspace) {
  const Spec spec = whole_layer(4, R"("num_v_heads": 16, "decay": "head")");
  const LaunchBlock block = plan(spec, batch(spec, 1, 1));
  EXPECT_GE(block.launches.at(0).blocks, 16);
  EXPECT_EQ(block.workspace_bytes, 0);
}

TEST(KdaPlan, WorkspaceIsBoundedByTheSmsAtAnyLength) {
  for (const int heads : {1, 12, 32, 96}) {
    const auto implementation = implementation_for(whole_layer(heads), default_target());
    EXPECT_LE(implementation->workspace_bound({default_target(), 132}, {1 << 22, 256}), 42 << 20) << heads;
  }
}

TEST(KdaPlan, LaunchesNothingForNoTokensOrNoSequences) {
  const Spec spec = whole_layer(2);
  EXPECT_EQ(plan(spec, batch(spec, 0, 3)), LaunchBlock{});
  EXPECT_EQ(plan(spec, batch(spec, 3, 0)), LaunchBlock{});
}

TEST(KdaPlan, EveryStrideReachesTheKernels) {
  const Spec spec = whole_layer(2, R"("speculative": true)");
  for (std::size_t position = 0; position < spec.signature.size(); ++position) {
    for (std::size_t dimension = 0; dimension + 1 < spec.signature[position].extents.size(); ++dimension) {
      CallShape shape = batch(spec, 10, 3);
      shape.tensors[position].strides[dimension] <<= 30;
      EXPECT_NE(plan(spec, shape), plan(spec, batch(spec, 10, 3)))
          << spec.signature[position].name << ", dimension " << dimension;
    }
  }
}

TEST(KdaPlan, RefusesMoreBlocksThan32BitsCanCount) {
  const Spec spec = whole_layer(96);
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { plan(spec, batch(spec, 1 << 30, 1)); }),
              testing::HasSubstr("too many for one call"));
}

}  // namespace
}  // namespace kernelgen
