// The kernel for short queries, decode above all: the keys of one query tile may be split over many blocks.
#pragma once

#include "attention/results.cuh"
#include "attention/split_schedule.cuh"

namespace kg::attention {

inline void write_record(const Parts& parts, int slot, const PartRecord& record) {
  if (threadIdx.x != 0) return;
  store_global(parts.records, 2 * slot, record.split);
  store_global(parts.records, 2 * slot + 1, record.tile);
}

template <class Config>
void split(const Params& params) {
  const int block = static_cast<int>(blockIdx.x);
  for (int slot = 0; slot < kPartSlotsPerBlock; ++slot)
    write_record(params.parts, block * kPartSlotsPerBlock + slot, {});

  for (SplitSchedule<Config> schedule(params); schedule.has_work();) {
    const auto [tile, share, first_block, part_count] = schedule.next();
    WarpResult<Config> result;
    attend(params, tile, share.keys, share.tiles, result);
    merge_key_warps(result);
    if (part_count == 1) {
      write_final_rows(params, tile, result);
    } else {
      const int slot = part_slot(first_block, block - first_block);
      write_part(params.parts, slot * params.parts.rows_per_slot, tile, result);
      write_record(params.parts, slot,
                   {{part_count, first_block}, {tile.sequence.first_token, tile.kv_head, tile.rows}});
    }
    __syncthreads();
  }
}

}  // namespace kg::attention
