// A ring whose buffers are shared tiles, which wgmma reads.
#pragma once

#include "primitives/mbarrier.cuh"
#include "primitives/shared_tile.cuh"
#include "primitives/warpgroup.cuh"

namespace kg {

template <class TileType, int kStages, int kStageBytes = TileType::kBytes>
class TileRing : public Ring<kStages> {
 public:
  using Tile = TileType;

  // Both are offsets in shared memory.
  TileRing(int barriers, int tiles)
      : Ring<kStages>(aligned_shared_memory() + barriers), first_tile_(aligned_shared_memory() + tiles) {}

  Tile tile() const { return {first_tile_ + this->stage() * kStageBytes}; }

  Tile wait_for_tile() const {
    this->wait_until_filled();
    return tile();
  }

  // Says that this warp has filled its share, by stores or by copies that it has waited for.
  void hand_over() const {
    publish_to_async_units();
    this->filled().arrive();
  }

 private:
  u32 first_tile_;
};

}  // namespace kg
