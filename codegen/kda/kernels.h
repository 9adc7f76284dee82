#pragma once

#include <algorithm>

#include "codegen/kernel_stub.h"
#include "specs/ops/kda.h"
#include "support/target.h"
#include "templates/kda/params.cuh"

namespace kernelgen {

// Fits KDA's kernels to a target's shared memory, and writes their sources.
struct KdaKernels {
  KdaKernels(const KdaSpec& layer, const Target& target);

  int round_bytes() const { return std::max(round.dynamic_bytes(), precise_round.dynamic_bytes()); }
  // The workspace has room for any chunk to be precise.
  int prepared_stride() const { return precise_round.chunk.prepared().bytes(); }

  GeneratedKernel decode() const;
  GeneratedKernel fused() const;
  GeneratedKernel summarise() const;
  GeneratedKernel join() const;
  GeneratedKernel finish() const;

  KdaSpec spec;
  kg::kda::RoundLayout round;
  kg::kda::RoundLayout precise_round;  // the same as `round`, unless the spec lets beta times a key's square pass 1
  int scan_stages;                     // the chunks in a scan block's shared memory, if none is precise
};

}  // namespace kernelgen
