#pragma once

#include <span>

#include "runtime/sim/machine/mbarrier.h"
#include "runtime/sim/machine/tensor_map.h"

namespace kernelgen::sim {

// One thread's bulk copy: rows of one length that follow each other in shared memory and lie anywhere in global memory.
class BulkCopy {
 public:
  BulkCopy(Warp& warp, int lane, U64 global_address, U32 bytes);
  BulkCopy(Warp& warp, int lane, const TensorMap& map, std::span<const S32> corner);

  void load(U64 shared_address, Mbarrier& barrier);
  void store(U64 shared_address);

 private:
  // Of each row, the bytes from `begin` to `end` are inside the tensor.
  struct Row {
    U64 address;  // of its first byte
    U32 begin;
    U32 end;
  };

  // Where each 16 bytes of the rows lie in shared memory.
  std::vector<U32> shared_offsets(U64 address) const;
  void check_and_count(bool writes) const;

  Warp& warp_;
  int lane_;
  U32 row_bytes_;
  U32 shared_alignment_ = 16;
  U32 swizzle_bytes_ = 16;
  bool fills_with_nan_ = false;
  std::vector<Row> rows_;
};

// The map at a generic address, in the kernel's arguments or in global memory.
TensorMap read_tensor_map(Warp& warp, int lane, U64 address);

}  // namespace kernelgen::sim
