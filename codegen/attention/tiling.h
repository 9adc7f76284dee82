#pragma once

#include "specs/attention.h"
#include "support/target.h"
#include "templates/attention/tiling.cuh"

namespace kernelgen {

struct AttentionTiling {
  kg::attention::Tiling tiling;
  int blocks_per_sm;
};

struct AttentionTilings {
  AttentionTiling prefill;
  AttentionTiling decode;  // split over the keys, with the smallest query tile
  AttentionTiling extend;  // split over the keys, with a query tile for several tokens or a large group of heads
};

AttentionTilings choose_tilings(const AttentionSpec& spec, const Target& target);

}  // namespace kernelgen
