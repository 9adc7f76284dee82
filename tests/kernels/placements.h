#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/kernels/rig.h"

// Ways to lay a call's tensors out other than densely, each in an allocation of its own.
namespace kernelgen {

// In elements, from the start of a pool.
struct Placement {
  std::string name;
  std::int64_t offset;
  harness::Sizes strides;
};

// With every dimension but the last reversed.
Placement reversed(const harness::TensorSet& tensors, const std::string& name);

// Tensors of one type that share an allocation.
using Pool = std::vector<Placement>;

// Runs the call with some of its tensors as views into pools, which hold NaN elsewhere. The test fails unless the
// outputs are right and the rest of each pool is as it was.
void check_placed(const Rig& rig, const harness::TensorSet& inputs, const std::vector<Pool>& pools,
                  harness::LengthHints hints = {});

// A tensor's bytes at the far end of a range of addresses, with no memory behind the rest.
class FarMapping {
 public:
  FarMapping(const harness::StagedCall& staged, std::uint64_t unmapped_bytes, const harness::HostTensor& tensor);
  ~FarMapping();
  FarMapping(const FarMapping&) = delete;
  FarMapping& operator=(const FarMapping&) = delete;

  // Of the range; the tensor lies `unmapped_bytes` further on.
  void* start() const { return reinterpret_cast<void*>(start_); }
  void download(harness::HostTensor& tensor, const harness::Stream& stream) const;

 private:
  const Driver& driver_;
  std::uint64_t unmapped_bytes_;
  CUdeviceptr start_ = 0;
  std::uint64_t first_mapped_ = 0;
  std::uint64_t end_ = 0;
};

// Checks a call whose block table or slots lead more than 2^32 elements into its caches.
void check_with_far_pages(const Rig& rig, std::string_view workload, std::int64_t page_elements,
                          std::int64_t page_size);

// Checks a call with every tensor reversed.
void check_reversed(const Rig& rig, std::string_view workload);

}  // namespace kernelgen
