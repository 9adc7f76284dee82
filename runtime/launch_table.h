#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/tuning.h"
#include "compiler/kernel_cache.h"

namespace kernelgen {

// The launch blocks of one spec and target that are kept on disk.
class LaunchTable {
 public:
  static constexpr std::size_t kCapacity = 256;

  // Reads the table. One that is missing or damaged, or that another planner, tuning or kernel set made, is empty.
  LaunchTable(KernelCache& cache, const TunedSpec& tuned, std::span<const GeneratedKernel> kernels);

  const LaunchBlock* find(int sm_count, std::string_view shape) const;

  // Writes the table back with this block too; the oldest makes room. Of two writers at once one may lose its
  // block, which costs only a plan.
  void store(int sm_count, std::string_view shape, LaunchBlock block);

 private:
  struct Entry {
    int sm_count;
    std::string shape;
    std::uint64_t shape_hash;
    LaunchBlock block;
  };

  KernelCache& cache_;
  Digest key_;
  std::vector<Entry> entries_;
};

}  // namespace kernelgen
