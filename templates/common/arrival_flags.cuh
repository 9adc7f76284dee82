// Picks the last of several blocks with no workspace, by flags in memory that the last block is about to overwrite.
#pragma once

#include "common/memory.cuh"
#include "common/warp.cuh"

namespace kg {

// Each block has 8 bytes that no other block reads as data. When it is done with them it sets them to a tag, and looks
// at all the others. So they may hold anything but that tag: four NaNs in fp16 and bf16, with payloads that no
// arithmetic gives. Of two blocks that arrive together, at least one sees both tags.
class ArrivalFlags {
  static constexpr u64 kTag = 0xFFA5'FFC3'FF9E'FFB7;

 public:
  ArrivalFlags(u64 first, int stride, int blocks) : first_(first), stride_(stride), blocks_(blocks) {}

  // The whole warp calls this. Returns true in one block, once all have arrived.
  bool arrive(int block) const {
    __syncwarp();
    if (lane_index() == 0) {
      asm volatile("fence.acq_rel.gpu;" ::: "memory");
      asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(flag(block)), "l"(kTag) : "memory");
    }
    __syncwarp();
    asm volatile("fence.sc.gpu;" ::: "memory");
    bool missing = false;
#pragma unroll 1
    for (int other = lane_index(); other < blocks_; other += kWarpSize) {
      u64 found;
      asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(found) : "l"(flag(other)) : "memory");
      missing |= found != kTag;
    }
    if (any_lane(missing)) return false;
    u64 before = 0;
    if (lane_index() == 0) {
      asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %2, 0;"
                   : "=l"(before)
                   : "l"(first_), "l"(kTag)
                   : "memory");
    }
    __syncwarp();
    return any_lane(before == kTag);
  }

  // How the last block must overwrite the flags, since others may still be looking at them.
  static void overwrite(u64 address, const Vec16& vec) {
    const auto pair = __builtin_bit_cast(Halves<u64>, vec);
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(address), "l"(pair.halves[0]), "l"(pair.halves[1])
                 : "memory");
  }

 private:
  u64 flag(int block) const { return first_ + block * stride_; }

  u64 first_;
  int stride_;
  int blocks_;
};

}  // namespace kg
