#pragma once

#include <optional>

#include "specs/attention.h"
#include "support/target.h"
#include "templates/hopper/params.cuh"

namespace kernelgen {

struct AttentionTiling {
  kg::attention::Tiling tiling;
  int blocks_per_sm;
};

struct AttentionTilings {
  AttentionTiling prefill;
  AttentionTiling decode;  // split over the keys, with the smallest query tile
  AttentionTiling extend;  // split over the keys, with a query tile for several tokens or a large group of heads
  // Replaces the portable prefill kernel. Its warps take or skip a tile together, so `prefill` then has just one.
  std::optional<kg::hopper::Layout> hopper = {};
};

AttentionTilings choose_tilings(const AttentionSpec& spec, const Target& target);

}  // namespace kernelgen
