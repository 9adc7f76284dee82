// KDA on tensors as an engine lays them out, on wrong metadata and in a graph, and what its kernels cost.

#include "tests/kernels/garbage.h"
#include "tests/kernels/kda_routes.h"
#include "tests/kernels/placements.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/operators.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::StagedCall;
using harness::TensorSet;
using testing::AllOf;
using testing::Ge;
using testing::Le;

void check_views(const std::function<std::vector<Pool>(const TensorSet&)>& pools_for) {
  for (const std::string_view fields : {kKimiLayer, kGatedDeltaLayer, kBareRecurrence}) {
    SCOPED_TRACE(fields);
    on_every_route(kda_spec(fields), [&](const RoutedRig& rig) {
      const TensorSet inputs = rig.random_inputs(kKdaBatch);
      check_placed(rig, inputs, pools_for(harness::with_outputs(rig.spec(), inputs)), rig.route().hints);
    });
  }
}

// Each dimension but the last steps `gap` elements further than it needs to.
Placement with_gaps(const HostTensor& tensor, const std::string& name, std::int64_t gap) {
  harness::Sizes strides(tensor.sizes().size(), 1);
  for (std::size_t dimension = strides.size() - 1; dimension > 0; --dimension) {
    strides[dimension - 1] = strides[dimension] * tensor.sizes()[dimension] + gap;
  }
  return {name, gap, strides};
}

TEST(KdaViews, MayBeSlicesOfOneProjection) {
  check_views([](const TensorSet& tensors) {
    const std::int64_t width = 2 * tensors.at("q").stride(0) + tensors.at("v").stride(0);
    Pool projection;
    std::int64_t offset = 0;
    for (const char* name : {"q", "k", "v"}) {
      projection.push_back({name, offset, {width, tensors.at(name).stride(1), 1}});
      offset += tensors.at(name).stride(0);
    }
    return std::vector<Pool>{projection};
  });
}

TEST(KdaViews, NeedHeadVectorsAlignedAndTheRestOnlyToItsElements) {
  check_views([](const TensorSet& tensors) {
    constexpr std::array<std::string_view, 6> kHeadVectors = {"q", "k", "v", "state", "conv_state", "out"};
    std::vector<Pool> pools;
    for (const auto& [name, tensor] : tensors) {
      pools.push_back({with_gaps(tensor, name, std::ranges::count(kHeadVectors, name) > 0 ? 8 : 1)});
    }
    return pools;
  });
}

TEST(KdaViews, StridesMayBeNegative) {
  check_views([](const TensorSet& tensors) {
    std::vector<Pool> pools;
    for (const auto& entry : tensors) pools.push_back({reversed(tensors, entry.first)});
    return pools;
  });
}

TEST(KdaViews, ASlotMayLieBeyond32BitsOfElements) {
  on_every_route(kda_spec(kKimiLayer), [](const RoutedRig& rig) {
    const TensorSet inputs = rig.random_inputs(kKdaBatch);
    TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
    const std::int64_t skipped_slots = (std::int64_t{1} << 32) / inputs.at("conv_state").stride(0) + 5;
    HostTensor& indices = tensors.at("state_indices");
    for (std::int64_t i = 0; i < indices.element_count(); ++i) indices.set(i, indices.get(i) + skipped_slots);
    StagedCall staged = rig.stage(tensors, rig.route().hints);
    EditableCall far(staged.call());
    std::map<std::string, FarMapping> pools;
    for (const char* name : {"state", "conv_state"}) {
      const HostTensor& pool = inputs.at(name);
      const std::uint64_t skipped_bytes = skipped_slots * pool.stride(0) * bytes_of(pool.dtype());
      far[name].tensor.data = pools.try_emplace(name, staged, skipped_bytes, pool).first->second.start();
      far[name].sizes[0] += skipped_slots;
    }
    rig.op().launch(far.call);
    staged.finish();
    for (const auto& [name, mapping] : pools) mapping.download(tensors.at(name), staged.stream());
    rig.expect_right(inputs, tensors);
  });
}

TEST(KdaGraph, ReplaysWithTheTokensDealtOutAnew) {
  on_every_route(kda_spec(kKimiLayer), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("batch=3,q=40");
    TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
    StagedCall staged = rig.stage(tensors, rig.route().hints);
    expect_route(staged, rig.route());
    const CapturedGraph graph(staged.stream(), [&] { staged.launch(); });
    for (const auto& offsets : std::vector<std::vector<double>>{{0, 1, 119, 120}, {0, 0, 0, 120}, {0, 65, 70, 120}}) {
      inputs.at("cu_seqlens") = int32_vector(offsets);
      upload(staged, "cu_seqlens", inputs.at("cu_seqlens"));
      graph.replay();
      staged.finish();
      rig.expect_right(inputs, tensors);
      for (const char* pool : {"state", "conv_state"}) inputs.at(pool) = tensors.at(pool);
    }
  });
}

// The simulator faults on any access outside the call's tensors. Sequences that share rows or a slot race on them.
void run_kda_with_garbage(const RoutedRig& rig, std::string_view workload, const std::string& spoilt) {
  const TensorSet valid = rig.random_inputs(workload);
  harness::Random random(quick_hash(spoilt));
  for (int round = 0; round < 12; ++round) {
    TensorSet inputs = valid;
    spoil(inputs.at(spoilt), random);
    run_spoilt(rig, inputs, spoilt, "out|state|conv_state|workspace", rig.route().hints);
  }
}

TEST(KdaGarbage, MayRaceButNeverStrays) {
  for (const char* spoilt : {"cu_seqlens", "state_indices"}) {
    on_every_route(kda_spec(kKimiLayer), [&](const RoutedRig& rig) { run_kda_with_garbage(rig, kKdaBatch, spoilt); });
  }
  const RoutedRig speculative(kda_spec(kKimiLayer, kSpeculative), kDecodeRoute);
  for (const char* spoilt : {"cu_seqlens", "state_indices", "num_accepted"}) {
    run_kda_with_garbage(speculative, "q=4+q=0+q=2+q=3,pad=9", spoilt);
  }
}

TEST(KdaGarbage, IsRefusedBeforeAnyStateChangesWhenChecksAreOn) {
  const Rig rig(kda_spec(kKimiLayer), {.check_metadata = true});
  const TensorSet inputs = rig.random_inputs("batch=3,q=1");
  TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
  StagedCall staged = rig.stage(tensors);
  const std::vector<double> slots = inputs.at("state_indices").values();
  upload(staged, "state_indices", int32_vector({slots[0], slots[1], slots[1]}));
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { staged.launch(); }),
              testing::HasSubstr("sequence 1 uses that slot too"));
  staged.finish();
  for (const char* pool : {"state", "conv_state"}) EXPECT_TRUE(tensors.at(pool).bytes() == inputs.at(pool).bytes());
}

class KdaSpills : public testing::TestWithParam<const char*> {};

TEST_P(KdaSpills, NoneAtHeadSize128) {
  for (const std::string& spec :
       {kda_spec(kKimiLayer), kda_spec(kKimiLayer, kSpeculative), kda_spec(kCheckpointedLayer)}) {
    expect_no_spills(spec, GetParam());
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, KdaSpills, testing::Values("sm_80", "sm_86", "sm_90a", "sm_120"),
                         [](const auto& target) { return target.param; });

class KdaWork : public testing::Test {
 protected:
  void SetUp() override {
    if (testing_on_gpu()) GTEST_SKIP() << "only the simulator counts work";
  }

  sim::Counters work_of(std::string_view workload) const { return kimi.check(workload).counters.value(); }

  double traffic_over_minimum(const sim::Counters& work, std::string_view workload) const {
    return static_cast<double>(work.global_read_bytes + work.global_write_bytes) /
           harness::useful_work(kimi.spec(), parse_workload(workload)).bytes;
  }

  // A sixteenth of Kimi-Linear's heads, on a sixteenth of an H100.
  const Rig kimi{kda_spec(kKimiLayer), {.sm_count = 8}};
};

TEST_F(KdaWork, PrefillIsOneLaunchOnTensorCoresThatMovesEverythingAboutOnce) {
  constexpr std::string_view kPrompts = "batch=8,q=256";
  const sim::Counters work = work_of(kPrompts);
  EXPECT_EQ(work.launches, 1);
  EXPECT_GE(work.mma_flops, harness::useful_work(kimi.spec(), parse_workload(kPrompts)).flops);
  EXPECT_THAT(traffic_over_minimum(work, kPrompts), AllOf(Ge(1), Le(1.3)));
}

TEST_F(KdaWork, ValueHeadsThatShareKeysHaveABlockEachAndReadThemFromDramOnce) {
  constexpr std::string_view kPrompts = "batch=2,q=256";
  const Rig rig(kda_spec(kGatedDeltaLayer), {.sm_count = 8});
  const sim::DramCounting counting;
  const sim::Counters work = rig.check(kPrompts).counters.value();
  EXPECT_EQ(work.launches, 1);
  EXPECT_EQ(work.mma_blocks, 8);
  EXPECT_LE(work.dram_read_bytes + work.dram_write_bytes,
            1.05 * harness::useful_work(rig.spec(), parse_workload(kPrompts)).bytes);
}

TEST_F(KdaWork, DecodeIsOneLaunchThatMovesEachStateOnce) {
  const sim::Counters work = work_of("batch=16,q=1");
  EXPECT_EQ(work.launches, 1);
  EXPECT_THAT(traffic_over_minimum(work, "batch=16,q=1"), AllOf(Ge(1), Le(1.1)));
}

// The decodes have their own launch, which uses no tensor cores.
TEST_F(KdaWork, ALongPromptAmongDecodesIsSplitWithNoHint) {
  constexpr int kHeads = 2;
  constexpr int kParts = 4;
  constexpr int kJoinSlices = 4;
  const sim::Counters work = work_of("batch=11,q=1+q=800+batch=3,q=4");
  EXPECT_EQ(work.launches, 4);
  EXPECT_EQ(work.mma_blocks, kHeads * (kParts - 1 + kJoinSlices + kParts));
}

}  // namespace
}  // namespace kernelgen
