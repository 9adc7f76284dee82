// The memories that a traced block sees.
#pragma once

#include <unordered_map>

#include "tools/tracer/code.h"

namespace kernelgen::tracer {

inline constexpr U64 kSectorBytes = 32;
inline constexpr U64 kLineBytes = 128;
// Tensor n starts at (n + 1) << kTensorShift.
inline constexpr int kTensorShift = 44;

using Addresses = sim::Lanes<U64>;

struct Tensor {
  std::string name;
  std::string contents;   // zeros follow
  double dram_bytes = 0;  // the most that a launch reads from DRAM, and the most that it writes there
  bool keeps_stores = false;
};

// Stores are dropped, except to a workspace, where they may tell a later kernel what to do.
class GlobalMemory {
 public:
  explicit GlobalMemory(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {}

  const std::vector<Tensor>& tensors() const { return tensors_; }
  int tensor_at(U64 address) const;
  bool holds_only_zeros(int tensor) const {
    return tensors_[tensor].contents.empty() && !tensors_[tensor].keeps_stores;
  }
  // Whether a block that was not traced may have written it.
  bool is_unknown(U64 address) const;

  U32 load(U64 address, int bytes) const;
  void store(U64 address, U32 word);

 private:
  struct Line {
    Row words{};
    Mask written = 0;
  };

  std::vector<Tensor> tensors_;
  std::unordered_map<U64, Line> stored_;
};

// What of a warp's access passes L1, and the earlier fetch that it must wait for.
struct Footprint {
  U16 wavefronts = 0;
  U16 sectors = 0;
  U32 follows = 0;
  bool is_prefetched = false;
};

// What one block has brought into L1, and has prefetched into L2. Fetches are numbered from 1.
class Caches {
 public:
  explicit Caches(U64 l1_bytes) : l1_(std::max<U64>(l1_bytes / kSectorBytes, 1) | 1) {}

  // `fetch` is 0 for an access that bypasses L1.
  Footprint access(const Addresses& addresses, Mask lanes, int lane_bytes, U32 fetch);
  // Returns the sectors that were not yet prefetched.
  int prefetch(U64 address, U64 bytes, U32 fetch);
  U32 prefetch_of(U64 address) const;

 private:
  struct Entry {
    U64 sector = 0;
    U32 fetch = 0;
  };

  std::vector<Entry> l1_;  // direct-mapped
  std::unordered_map<U64, U32> prefetched_;
};

// With bank conflicts, as in the simulator. Lanes that read in pairs halve the wavefronts of a wide access.
int shared_wavefronts(const Row& addresses, Mask lanes, int lane_bytes, bool may_pair);

}  // namespace kernelgen::tracer
