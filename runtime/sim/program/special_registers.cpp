#include "runtime/sim/program/special_registers.h"

namespace kernelgen::sim {
namespace {

template <int kAxis>
U32 thread_index(const LaunchShape& shape, U32 thread) {
  return coordinates(thread, shape.block)[kAxis];
}

template <int kAxis>
U32 block_size(const LaunchShape& shape, U32 /*thread*/) {
  return shape.block[kAxis];
}

template <int kAxis>
U32 grid_size(const LaunchShape& shape, U32 /*thread*/) {
  return shape.grid[kAxis];
}

template <int kAxis>
U32 block_index(const Extent& block) {
  return block[kAxis];
}

template <bool kBelow, bool kOwn, bool kAbove>
U32 lane_mask(const LaunchShape& /*shape*/, U32 thread) {
  const Mask own = kLaneBits[thread % kWarpSize];
  return (kBelow ? own - 1 : 0) | (kOwn ? own : 0) | (kAbove ? ~(own | (own - 1)) : 0);
}

constexpr auto kSpecialRegisters = std::to_array<SpecialRegister>({
    {"%tid.x", thread_index<0>},
    {"%tid.y", thread_index<1>},
    {"%tid.z", thread_index<2>},
    {"%ntid.x", block_size<0>},
    {"%ntid.y", block_size<1>},
    {"%ntid.z", block_size<2>},
    {"%ctaid.x", nullptr, block_index<0>},
    {"%ctaid.y", nullptr, block_index<1>},
    {"%ctaid.z", nullptr, block_index<2>},
    {"%nctaid.x", grid_size<0>},
    {"%nctaid.y", grid_size<1>},
    {"%nctaid.z", grid_size<2>},
    {"%laneid", [](const LaunchShape&, U32 thread) { return thread % kWarpSize; }},
    {"%warpid", [](const LaunchShape&, U32 thread) { return thread / kWarpSize; }},
    {"%lanemask_eq", lane_mask<false, true, false>},
    {"%lanemask_lt", lane_mask<true, false, false>},
    {"%lanemask_le", lane_mask<true, true, false>},
    {"%lanemask_gt", lane_mask<false, false, true>},
    {"%lanemask_ge", lane_mask<false, true, true>},
    {"%dynamic_smem_size", [](const LaunchShape& shape, U32) { return shape.dynamic_shared_bytes; }},
    {"WARP_SZ", [](const LaunchShape&, U32) { return U32{kWarpSize}; }},
});

}  // namespace

const SpecialRegister* find_special_register(std::string_view name) {
  for (const SpecialRegister& special : kSpecialRegisters) {
    if (special.name == name) return &special;
  }
  return nullptr;
}

}  // namespace kernelgen::sim
