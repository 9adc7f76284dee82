#pragma once

#include "specs/kda.h"
#include "support/target.h"
#include "templates/kda/layout.cuh"

namespace kernelgen {

struct KdaTiling {
  kg::kda::RoundLayout round;
  int scan_stages;  // packets in a scan block's shared memory
};

KdaTiling choose_tiling(const KdaSpec& spec, const Target& target);

}  // namespace kernelgen
