#include "codegen/kda/tiling.h"

#include <algorithm>

namespace kernelgen {
namespace {

// A team needs two warps at least: one solves while the others convolve the values.
constexpr int kMostRoundChunks = kg::kda::kChunkWarps / 2;
// Three packets in flight cover the latency of DRAM.
constexpr int kMostScanStages = 4;

}  // namespace

KdaTiling choose_tiling(const KdaSpec& spec, const Target& target) {
  const bool fp32_gates = spec.gate == KdaSpec::Gate::kGiven && !spec.decay_by_head;
  const kg::kda::ChunkLayout chunk{spec.head_dim, spec.v_head_dim, spec.conv_width ? kg::kda::kConvTaps - 1 : 0,
                                   fp32_gates};
  kg::kda::RoundLayout round{chunk, kMostRoundChunks};
  while (round.dynamic_bytes() + round.weight_bytes() > target.max_shared_bytes) round.chunks /= 2;
  return {round, std::min(kMostScanStages, target.max_shared_bytes / chunk.packet().bytes())};
}

}  // namespace kernelgen
