#pragma once

#include <kernelgen/kernelgen.h>

#include <span>
#include <vector>

#include "runtime/kv/tensors.h"
#include "specs/spec.h"

namespace kernelgen::kv {

// A call's argument that is a tensor of a pool or of a step.
struct PooledArgument {
  int position;  // in the signature
  const Origin* origin;
};

struct LayerArgument {
  int position;  // in the signature
  const View* view;
};

// Those of a layer's tensors that the operator takes.
std::vector<LayerArgument> layer_arguments(const Spec& spec, std::span<const View* const> views);

// Refuses a call whose tensors do not belong together, or whose operator or rows do not fit their layer and step.
// Their shapes would pass in all these cases.
void check_fit(const Spec& spec, const kernelgen_call& call, std::span<const PooledArgument> pooled);

}  // namespace kernelgen::kv
