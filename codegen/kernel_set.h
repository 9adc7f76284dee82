#pragma once

#include <string>
#include <vector>

#include "specs/spec.h"
#include "support/kernel_source.h"
#include "support/target.h"

namespace kernelgen {

struct GeneratedKernel {
  KernelSource source;
  int threads;        // of a block
  int shared_bytes;   // dynamic
  std::string tiles;  // what a block works on, in words
};

// Every kernel that the spec can launch on the target, whatever the shape.
std::vector<GeneratedKernel> kernel_set(const Spec& spec, const Target& target);

}  // namespace kernelgen
