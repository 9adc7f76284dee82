#pragma once

#include <string>

#include "support/hash.h"
#include "support/kernel_source.h"
#include "support/target.h"

namespace kernelgen {

// Read from the cubin.
struct KernelResources {
  int registers = 0;
  int spill_bytes = 0;  // a thread's local memory: spilled registers and arrays that missed the register file
  int static_shared_bytes = 0;
};

struct CompiledKernel {
  std::string name;
  Digest key;
  const Target* target = nullptr;
  std::string compiler_build;  // the exact NVRTC, such as "13.0.88"
  KernelResources resources;
  std::string cubin;
  std::string compressed_ptx;

  std::string ptx() const;
};

// Hashes the source, its headers, the compile options and the target; no path and no compiler version.
Digest kernel_key(const KernelSource& source, const Target& target);

}  // namespace kernelgen
