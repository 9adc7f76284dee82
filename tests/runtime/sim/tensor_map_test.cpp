#include <functional>

#include "tests/runtime/sim/rig.h"

namespace kernelgen::sim {
namespace {

using testing::HasSubstr;

struct Limit {
  std::string story;
  std::function<void(MapSpec&, bool)> set;  // to the limit, or beyond it
};

TEST(SimTensorMap, HoldsEachDocumentedLimit) {
  const ScopedDevice device("sm_90a");
  const std::vector<Limit> limits = {
      {"the tensor's address", [](MapSpec& map, bool beyond) { map.address = beyond ? 8 : 16; }},
      {"the rank is 0", [](MapSpec& map, bool beyond) { map.sizes.resize(beyond ? 0 : 1); }},
      {"the rank is 6",
       [](MapSpec& map, bool beyond) {
         map = {.sizes = {8, 1, 1, 1, 1}, .strides = {16, 16, 16, 16, 16}, .box = {8, 1, 1, 1, 1, 1}};
         if (beyond) map.sizes.push_back(1);
       }},
      {"size 1 is 0", [](MapSpec& map, bool beyond) { map.sizes[1] = beyond ? 0 : 1; }},
      {"size 0 is 4294967297", [](MapSpec& map, bool beyond) { map.sizes[0] = (U64{1} << 32) + (beyond ? 1 : 0); }},
      {"multiple of 16", [](MapSpec& map, bool beyond) { map.strides[0] = beyond ? 136 : 144; }},
      {"stride of dimension 1", [](MapSpec& map, bool beyond) { map.strides[0] = (U64{1} << 40) - (beyond ? 0 : 16); }},
      {"box side 1 is 257", [](MapSpec& map, bool beyond) { map.box[1] = beyond ? 257 : 256; }},
      {"box side 1 is 0", [](MapSpec& map, bool beyond) { map.box[1] = beyond ? 0 : 1; }},
      {"inner side in bytes is 24", [](MapSpec& map, bool beyond) { map.box[0] = beyond ? 12 : 16; }},
      {"element stride 1 is 9", [](MapSpec& map, bool beyond) { map.steps[1] = beyond ? 9 : 8; }},
      {"the swizzled box",
       [](MapSpec& map, bool beyond) {
         map.swizzle = beyond ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
       }},
      {"the fill mode",
       [](MapSpec& map, bool beyond) {
         map.fill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA;
         map.type = beyond ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
       }},
  };
  for (const Limit& limit : limits) {
    for (const bool beyond : {false, true}) {
      MapSpec spec{.sizes = {64, 64}, .strides = {128}, .box = {64, 8}};
      limit.set(spec, beyond);
      CUtensorMap map;
      EXPECT_EQ(spec.encode(&map), beyond ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS) << limit.story;
    }
    EXPECT_THAT(driver().describe_fault(), HasSubstr(limit.story));
  }
}

TEST(SimTensorMap, ReplacingTheAddressEqualsEncodingWithIt) {
  const ScopedDevice device("sm_90");
  MapSpec spec{.sizes = {64}, .box = {8}};
  CUtensorMap replaced{};
  CUtensorMap direct{};
  EXPECT_EQ(driver().tensor_map_replace_address(&replaced, host_pointer(4096)), CUDA_ERROR_INVALID_VALUE);
  must(spec.encode(&replaced));
  EXPECT_EQ(driver().tensor_map_replace_address(&replaced, host_pointer(4104)), CUDA_ERROR_INVALID_VALUE);
  must(driver().tensor_map_replace_address(&replaced, host_pointer(4096)));
  spec.address = 4096;
  must(spec.encode(&direct));
  EXPECT_THAT(replaced.opaque, testing::ElementsAreArray(direct.opaque));
}

TEST(SimTensorMap, NeedsAContextOnHopperAndAnAlignedPlace) {
  const MapSpec spec{.sizes = {64}, .box = {8}};
  std::array<CUtensorMap, 2> maps{};
  EXPECT_EQ(spec.encode(maps.data()), CUDA_ERROR_INVALID_CONTEXT);
  const ScopedDevice ampere("sm_80");
  EXPECT_EQ(spec.encode(maps.data()), CUDA_ERROR_NOT_SUPPORTED);
  const ScopedDevice hopper("sm_90a");
  EXPECT_EQ(spec.encode(std::bit_cast<CUtensorMap*>(device_address(maps.data()) + 32)), CUDA_ERROR_INVALID_VALUE);
}

}  // namespace
}  // namespace kernelgen::sim
