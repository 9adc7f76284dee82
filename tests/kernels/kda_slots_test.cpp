// Where KDA's states go: write_indices, checkpoints, and slots that several sequences read. The reference insists that
// every other slot keeps its bits, and the simulator that no block writes what another reads.

#include <cstring>

#include "tests/kernels/kda_routes.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/random.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::TensorSet;

// The pools get so many slots. The first `states` hold one, and the others what ArrivalFlags could have left behind.
void renew_pools(TensorSet& inputs, std::int64_t states, std::int64_t slots) {
  static constexpr std::uint64_t kFlag = 0xFFA5'FFC3'FF9E'FFB7;
  harness::Random random(1);
  for (const char* name : {"state", "conv_state"}) {
    HostTensor& pool = inputs.at(name);
    harness::Sizes sizes = pool.sizes();
    sizes[0] = slots;
    pool = HostTensor(pool.dtype(), sizes);
    for (std::size_t byte = 0; byte < pool.bytes().size(); byte += sizeof kFlag) {
      std::memcpy(pool.data() + byte, &kFlag, sizeof kFlag);
    }
    random.fill(pool, 0, states * pool.stride(0), 0.3);
  }
}

void set_rows(TensorSet& inputs, const char* name, std::int64_t columns, const std::vector<double>& values) {
  inputs.at(name) = HostTensor(DType::kInt32, {inputs.at(name).size(0), columns}, values);
}

// Three sequences read slot 0, and one of them stores nothing. Then come one in place, an empty one and padding.
TEST(KdaSlots, FinalStatesGoToWriteIndices) {
  for (const std::string_view fields : {kKimiLayer, kGatedDeltaLayer}) {
    on_every_route(kda_spec(fields), [](const RoutedRig& rig) {
      TensorSet inputs = rig.random_inputs("q=1+q=83+q=2+q=18+q=0+q=3");
      renew_pools(inputs, 2, 6);
      inputs.at("state_indices") = int32_vector({0, 0, 0, 1, 0, -1});
      inputs.emplace("write_indices", int32_vector({2, 3, -1, 1, 4, 5}));
      harness::check_inputs(rig.spec(), inputs);
      rig.check_on_route(inputs);
    });
  }
}

TEST(KdaSlots, DraftsMayShareAStartThatNoneWrites) {
  const RoutedRig rig(kda_spec(kGatedDeltaLayer, kSpeculative), kDecodeRoute);
  TensorSet inputs = rig.random_inputs("q=2+q=1+q=2");
  renew_pools(inputs, 2, 6);
  set_rows(inputs, "state_indices", 3, {2, 3, 0, 4, -1, 0, 5, 1, -1});
  inputs.at("num_accepted") = int32_vector({3, 3, 2});
  harness::check_inputs(rig.spec(), inputs);
  rig.check_on_route(inputs);
}

// The first sequence passes more checkpoints than its row has. The second ends at one, and the third just before it.
TEST(KdaCheckpoints, AreTakenWhereAskedForAndReached) {
  on_every_route(kda_spec(kCheckpointedLayer), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=260+q=64+q=63");
    renew_pools(inputs, 2, 9);
    inputs.at("state_indices") = int32_vector({0, 1, 0});
    inputs.emplace("write_indices", int32_vector({2, 1, 3}));
    set_rows(inputs, "checkpoint_indices", 3, {4, -1, 5, 6, 7, 99, 8, 8, 0});
    // The second head of the first sequence runs again precisely, after it has passed its checkpoints.
    inputs.at("beta").write(0, std::vector(inputs.at("beta").element_count(), -0.5));
    inputs.at("beta").set(2 * 259 + 1, 3);
    harness::check_inputs(rig.spec(), inputs);
    rig.check_on_route(inputs);
  });
}

TEST(KdaCheckpoints, MayBeNoneAndChangeNoOutput) {
  on_every_route(kda_spec(kCheckpointedLayer), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=100");
    const Outcome with = rig.run(inputs, rig.route().hints);
    set_rows(inputs, "checkpoint_indices", 0, {});
    EXPECT_TRUE(rig.check(inputs, rig.route().hints).tensors.at("out").bytes() == with.tensors.at("out").bytes());
  });
}

}  // namespace
}  // namespace kernelgen
