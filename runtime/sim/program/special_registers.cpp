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

template <U32 kValue>
U32 constant(const LaunchShape& /*shape*/, U32 /*thread*/) {
  return kValue;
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
    {"WARP_SZ", constant<kWarpSize>},
    // Each block is a cluster of its own.
    {"%clusterid.x", nullptr, block_index<0>},
    {"%clusterid.y", nullptr, block_index<1>},
    {"%clusterid.z", nullptr, block_index<2>},
    {"%nclusterid.x", grid_size<0>},
    {"%nclusterid.y", grid_size<1>},
    {"%nclusterid.z", grid_size<2>},
    {"%cluster_ctaid.x", constant<0>},
    {"%cluster_ctaid.y", constant<0>},
    {"%cluster_ctaid.z", constant<0>},
    {"%cluster_nctaid.x", constant<1>},
    {"%cluster_nctaid.y", constant<1>},
    {"%cluster_nctaid.z", constant<1>},
    {"%cluster_ctarank", constant<0>},
    {"%cluster_nctarank", constant<1>},
});

}  // namespace

const SpecialRegister* find_special_register(std::string_view name) {
  for (const SpecialRegister& special : kSpecialRegisters) {
    if (special.name == name) return &special;
  }
  return nullptr;
}

}  // namespace kernelgen::sim
