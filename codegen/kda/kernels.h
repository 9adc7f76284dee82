#pragma once

#include "codegen/kernel_stub.h"
#include "specs/ops/kda.h"
#include "support/target.h"
#include "templates/kda/params.cuh"

namespace kernelgen {

// Fits KDA's kernels to a target's shared memory, and writes their sources.
struct KdaKernels {
  GeneratedKernel decode() const;
  GeneratedKernel fused() const;
  GeneratedKernel summarise() const;
  GeneratedKernel join() const;
  GeneratedKernel finish() const;

  int summary_columns() const;  // the value channels of a block of kda_summarise

  KdaSpec spec;
  Target target;
};

}  // namespace kernelgen
